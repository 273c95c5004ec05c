"""One number, or several, for each row.

The model trains on targets scaled to mean 0 and deviation 1, so that prices learn as well as star ratings. The scale
is then folded into the output layer, and the saved model predicts in the user's own units.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit import metrics
from snugfit.config import Recipe
from snugfit.errors import DataError, SettingsError
from snugfit.metrics import Array, Scorer
from snugfit.metrics.assessment import Answers, Case
from snugfit.tasks.labels.problem import LabelProblem, constant, rescale
from snugfit.tasks.labels.spec import RegressionSpec

if TYPE_CHECKING:
    from torch import Tensor, nn


_POINTS, _CHARTS = 1500, 6


class Regression(LabelProblem):
    problem_type = "regression"
    metric_names = tuple(RegressionSpec.metrics)
    _mean: Array = np.zeros(1)
    _deviation: Array = np.ones(1)

    def prepare(self, parts: Iterable[Array], recipe: Recipe) -> None:
        targets = np.concatenate(list(parts))
        if recipe.class_weights or recipe.label_smoothing:
            raise SettingsError("Regression has no classes: leave out --class-weights and --label-smoothing.")
        if not np.ptp(targets, axis=0).all():
            raise DataError(
                f"Column {self.labels[np.ptp(targets, axis=0).argmin()]!r} has one value in every training row, "
                "so there is nothing to learn. Name another column with --label."
            )
        self._mean, self._deviation = targets.mean(0), targets.std(0)

    def take_over(self, output: nn.Linear, trained: bool) -> None:
        if output.bias is None:
            self._mean, self._deviation = np.zeros(1), np.hypot(self._mean, self._deviation)
        if trained:
            rescale(output, 1 / self._deviation, -self._mean / self._deviation)

    def hand_back(self, output: nn.Linear) -> None:
        rescale(output, self._deviation, self._mean)
        self._mean, self._deviation = np.zeros(1), np.ones(1)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        scaled = (targets - constant(self._mean, logits)) / constant(self._deviation, logits)
        return (logits - scaled).square().mean(1)

    def losses_by(self, function: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor) -> Tensor:
        """The function works in the data's own units."""
        return function(logits * constant(self._deviation, logits) + constant(self._mean, logits), targets)

    def answers(self, logits: Array) -> Array:
        return logits * self._deviation + self._mean

    def spelt(self, logits: Array, targets: Array) -> Answers:
        columns = slice(None) if len(self.labels) > 1 else 0
        return Answers(targets[:, columns], self.answers(logits)[:, columns])

    def trivial_answer(self, targets: Array) -> Array:
        return targets.mean(0)

    def scorer(self, targets: Array, answers: Array) -> Scorer:
        return metrics.regression(targets, answers, self.labels)

    def decode(self, logits: Array) -> list[dict[str, Any]]:
        rows = self.answers(logits).tolist()
        if len(self.labels) == 1:
            return [{"value": value} for (value,) in rows]
        return [{"values": dict(zip(self.labels, row, strict=True))} for row in rows]

    def faults(self, logits: Array, targets: Array) -> Array:
        return (np.abs(self.answers(logits) - targets) / np.maximum(targets.std(0), 1e-12)).max(1)

    def case(self, prediction: dict[str, Any]) -> Case:
        values = prediction["values"].values() if "values" in prediction else [prediction["value"]]
        return {"found": ", ".join(f"{value:.4g}" for value in values)}

    def charts(self, logits: Array, targets: Array) -> dict[str, Any]:
        every = 1 + len(targets) // _POINTS
        columns = zip(self.labels[:_CHARTS], targets[::every].T, self.answers(logits[::every]).T, strict=False)
        return {"residuals": {label: [true.tolist(), found.tolist()] for label, true, found in columns}}
