"""A run's labels and confusions, and the kept rows that each leads to.

The page's script finds rows by the numbers of labels, and never by their names.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from snugfit.metrics import confusions, slices
from snugfit.metrics.assessment import Case
from snugfit.reporting import spans
from snugfit.reporting.stored import StoredRun

_MOST_IN_A_MATRIX = 150


@dataclass
class Mistakes:
    """`by_label` has the worst of the `scored` labels, each with its number and its scores. Each of the `cases` has the
    `keys` that it is found by, as attributes of its element. `counts` are a classifier's."""

    labels: list[str]
    by_label: list[tuple[int, dict[str, float]]]
    scored: int
    cases: list[Case]
    counts: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.cells = {(true, found): rows for true, found, rows in self.counts}
        self.pairs, self.taken_for = confusions.commonest(self.counts), confusions.taken_for(self.counts)
        self.totals: Counter[int] = Counter()
        for true, _, rows in self.counts:
            self.totals[true] += rows

    @classmethod
    def of(cls, run: StoredRun) -> "Mistakes":
        drawn, scores = run.scored.get("charts", {}), _scores_by_label(run)
        labels = list((run.record.schema or {})["labels"] if "confusion" in drawn else scores)
        numbers = {label: number for number, label in enumerate(labels)}
        ranked = sorted(scores.items(), key=lambda item: item[1].get("f1", 0))[: confusions.MOST_LABELS]
        cases = [case | {"keys": _keys(case, numbers, drawn)} for case in run.scored.get("cases", ())]
        return cls(labels, [(numbers[n], own) for n, own in ranked], len(scores), cases, drawn.get("confusion", []))

    @property
    def has_matrix(self) -> bool:
        return bool(self.counts) and len(self.labels) <= _MOST_IN_A_MATRIX

    @property
    def is_filtered(self) -> bool:
        """Whether a label leads to rows."""
        return any(case["keys"] for case in self.cases)


def _scores_by_label(run: StoredRun) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for name, value in run.scores.items():
        if "/" in name and not slices.is_slice(name):
            found.setdefault(name.partition("/")[2], {})[name.partition("/")[0]] = value
    for label, more in run.scored.get("charts", {}).get("by_label", {}).items():
        found.get(label, {}).update(more)
    return found


def _keys(case: Case, numbers: dict[str, int], drawn: dict[str, Any]) -> dict[str, Any]:
    if "confusion" in drawn:
        return {"data-true": numbers.get(case["expected"]), "data-found": numbers.get(case["found"])}
    wrong = spans.wrong_types(case) if "found_spans" in case else case.get("wrong_labels", ())
    known = sorted(numbers[label] for label in wrong if label in numbers)
    return {"data-wrong": " ".join(map(str, known))} if known else {}
