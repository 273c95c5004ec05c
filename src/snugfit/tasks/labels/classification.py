"""One label for each row."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit import metrics
from snugfit.config import Recipe
from snugfit.errors import SettingsError
from snugfit.metrics import Array, Scorer, calibration
from snugfit.metrics.assessment import Answers, Case
from snugfit.tasks.labels.problem import LabelProblem, by_label, constant, rescale
from snugfit.tasks.labels.spec import ClassificationSpec

log = logging.getLogger(__name__)


class Classification(LabelProblem):
    problem_type = "single_label_classification"
    metric_names = tuple(ClassificationSpec.metrics)
    _weights: Array | None = None
    _smoothing = 0.0

    def prepare(self, parts: Iterable[Array], recipe: Recipe) -> None:
        self._smoothing = recipe.label_smoothing
        if isinstance(recipe.class_weights, dict):
            self._weights = self.given_weights(recipe.class_weights)
        elif recipe.class_weights:
            counts = np.sum([np.bincount(part, minlength=len(self.labels)) for part in parts], axis=0)
            self._weights = counts.sum() / (len(self.labels) * np.maximum(counts, 1))

    def row_weights(self, targets: Array) -> Array:
        return super().row_weights(targets) if self._weights is None else self._weights[targets]

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = None if self._weights is None else constant(self._weights, logits)
        return functional.cross_entropy(logits, targets, weights, reduction="none", label_smoothing=self._smoothing)

    def answers(self, logits: Array) -> Array:
        return logits.argmax(1)

    def spelt(self, logits: Array, targets: Array) -> Answers:
        names = np.array(self.labels, object)
        return Answers(names[targets], names[self.answers(logits)], np.exp(metrics.log_softmax(logits)), self.labels)

    def trivial_answer(self, targets: Array) -> Array:
        return np.array(np.bincount(targets).argmax())

    def scorer(self, targets: Array, answers: Array) -> Scorer:
        return metrics.classification(targets, answers, self.labels)

    def calibrate(self, logits: Array, targets: Array, rescales: bool) -> None:
        if rescales and len(targets) >= calibration.FEWEST_ROWS:
            self.fitted["temperature"] = calibration.best_temperature(logits, targets)
            logits /= self.fitted["temperature"]
        right = self.answers(logits) == targets
        self.fitted["precision_curve"] = calibration.precision_curve(calibration.confidences(logits), right)

    def hand_back(self, output: nn.Linear) -> None:
        """The temperature goes into the weights, so that a stock pipeline is calibrated too."""
        if "temperature" in self.fitted:
            rescale(output, np.array([1 / self.fitted["temperature"]]), np.zeros(1))

    def abstaining(self, precision: float) -> LabelProblem:
        """The same task, giving no label where it is too unsure to reach this precision."""
        curve = self.fitted.get("precision_curve")
        if not curve:
            raise SettingsError("--min-precision needs a run that kept its evaluation's confidences. Train it again.")
        if not (reached := [point for point in curve if point[1] >= precision]):
            raise SettingsError(
                f"No threshold reached a precision of {precision:g} on the validation rows. "
                f"Give --min-precision {math.floor(100 * max(found for _, found, _ in curve)) / 100:g} or less."
            )
        threshold, found, share = reached[0]
        log.info(
            f"No label under a score of {threshold:.3f}. In evaluation, {share:.0%} of rows got one, {found:.1%} right."
        )
        return Classification(self.labels, self.fitted | {"threshold": threshold})

    def decode(self, logits: Array) -> list[dict[str, Any]]:
        rows, threshold = torch.from_numpy(logits).double().softmax(1).tolist(), self.fitted.get("threshold", 0)
        return [
            {
                "label": None if row[best] < threshold else self.labels[best],
                "score": row[best],
                "probabilities": dict(zip(self.labels, row, strict=True)),
            }
            for row, best in zip(rows, self.answers(logits), strict=True)
        ]

    def faults(self, logits: Array, targets: Array) -> Array:
        gaps = logits.max(1) - logits[np.arange(len(targets)), targets]
        return (gaps + 1e-6) * (self.answers(logits) != targets)

    def case(self, prediction: dict[str, Any]) -> Case:
        return {"found": prediction["label"], "confidence": prediction["score"]}

    def charts(self, logits: Array, targets: Array) -> dict[str, Any]:
        answers, size = self.answers(logits), len(self.labels)
        right = answers == targets
        pairs, counts = np.unique(targets * size + answers, return_counts=True)
        scales = {"calibration": 1} | (
            {"uncalibrated": self.fitted["temperature"]} if "temperature" in self.fitted else {}
        )
        return {
            "confusion": np.column_stack([*np.divmod(pairs, size), counts]).tolist(),
            "by_label": by_label(
                self.labels, *(np.bincount(part, None, size) for part in (targets[right], targets, answers))
            ),
            **{
                name: calibration.reliability(calibration.confidences(logits, by), right) for name, by in scales.items()
            },
        }
