"""Scores, with all else that a report shows of the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugfit import metrics
from snugfit.metrics import Array, Scorer

Case = dict[str, Any]
"""A row's place among those scored as `row`, what the model gave as `found`, and what else shows why it is wrong."""
MOST_CASES = 200
SUSPECT_LOSS = 1.2
"""The multiple of the usual loss from which a training row is a likely label error. Nearer to 1 is noise."""


@dataclass(frozen=True)
class Answers:
    """Each row's right answer and the model's, as in docs/how-to/evaluate.md. `probabilities` are of `labels`."""

    expected: Any
    predicted: Any
    probabilities: Array | None = None
    labels: Sequence[str] = ()


@dataclass
class Assessment:
    """`samples` has each score on each resample. `cases` are the `wrong` rows that are kept, worst first."""

    scores: dict[str, float]
    samples: dict[str, list[float]]
    wrong: int = 0
    cases: list[Case] = field(default_factory=list)
    charts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, scorer: Scorer, baseline: Scorer | None, rows: int) -> "Assessment":
        samples = metrics.resampled(scorer, rows)
        rounded = {name: values.round(6).tolist() for name, values in samples.items()}
        return cls(metrics.summary(scorer, baseline, rows, samples), rounded)

    def scores_of(self, rows: Sequence[int]) -> dict[str, float] | None:
        """Those of some of its rows, if a table of only those rows would not give them."""
        return None


def worst_rows(faults: Array, most: int = MOST_CASES) -> list[int]:
    """`faults` is above 0 for a row that is wrong."""
    return np.argsort(-faults, kind="stable")[: min(most, np.count_nonzero(faults > 0))].tolist()
