"""What a language model did on scored rows, and the scores that follow."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from snugfit import metrics, text_metrics
from snugfit.data.pairs import UNANSWERABLE
from snugfit.metrics import Array, Scorer


@dataclass
class Findings:
    """`tokens` has each sequence's loss, hits and targets."""

    tokens: list[Array] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    references: list[Sequence[str]] = field(default_factory=list)

    def scores(self, kind: str | None, *, intervals: bool = True) -> dict[str, float]:
        scorers: list[tuple[Scorer, int]] = []
        if self.outputs:
            has_no_answer = not all(self.references)
            outputs = ["" if has_no_answer and text.lower() == UNANSWERABLE else text for text in self.outputs]
            scorers.append((text_metrics.written(str(kind), outputs, self.references), len(outputs)))
        if self.tokens:
            rows = np.concatenate(self.tokens)
            scorers.append((text_metrics.tokens(*rows.T), len(rows)))
        found = [metrics.summary(score, None, rows) if intervals else score(np.ones(rows)) for score, rows in scorers]
        return {name: value for scores in found for name, value in scores.items()}
