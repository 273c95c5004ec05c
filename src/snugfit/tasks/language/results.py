"""What a language model did on scored rows, and the scores that follow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from snugfit.data.words import is_spaceless
from snugfit.metrics import Array, Scorer
from snugfit.metrics import text as text_metrics
from snugfit.metrics.assessment import Answers, Assessment, worst_rows
from snugfit.tasks.language.reader import UNANSWERABLE


@dataclass
class GenerationResults:
    """`tokens` has each sequence's loss, hits and targets, and `losses` the mean loss of each row's first."""

    tokens: list[Array] = field(default_factory=list)
    losses: list[Array] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    references: list[Sequence[str]] = field(default_factory=list)

    def scores(self, kind: str | None) -> dict[str, float]:
        return {name: value for score, rows in self._scorers(kind) for name, value in score(np.ones(rows)).items()}

    def assess(self, kind: str | None) -> Assessment:
        """Rows are ranked by the words that they get wrong, or by their loss if nothing was generated."""
        found = Assessment({}, {})
        for part in (Assessment.of(score, None, rows) for score, rows in self._scorers(kind)):
            found.scores |= part.scores
            found.samples |= part.samples
        if self.outputs:
            spaceless = [is_spaceless("".join(texts)) for texts in self.references]
            faults = 1 - text_metrics.answer_scores(self._answers(), self.references, spaceless)["f1"]
            found.cases = [{"row": row, "found": self.outputs[row]} for row in worst_rows(faults)]
        else:
            faults = np.concatenate(self.losses)
            found.cases = [{"row": row, "loss": float(faults[row])} for row in worst_rows(faults)]
        found.wrong = int((faults > 0).sum())
        return found

    def spelt(self) -> Answers:
        return Answers([*map(list, self.references)], self._answers())

    def _answers(self) -> list[str]:
        has_no_answer = not all(self.references)
        return ["" if has_no_answer and text.lower() == UNANSWERABLE else text for text in self.outputs]

    def _scorers(self, kind: str | None) -> Iterator[tuple[Scorer, int]]:
        if self.outputs:
            yield text_metrics.written(str(kind), self._answers(), self.references), len(self.outputs)
        if self.tokens:
            rows = np.concatenate(self.tokens)
            yield text_metrics.tokens(*rows.T), len(rows)
