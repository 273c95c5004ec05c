"""One label for each row."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit import metrics
from snugfit.config import Recipe
from snugfit.errors import SettingsError
from snugfit.metrics import Array, Scorer, calibration, confusions
from snugfit.metrics.assessment import Answers, Case
from snugfit.tasks.labels.problem import FOCAL, LabelProblem, by_label, constant, rescale
from snugfit.tasks.labels.spec import ClassificationSpec
from snugfit.utils.deferred import functional

if TYPE_CHECKING:
    from torch import Tensor, nn


log = logging.getLogger(__name__)
_TEMPERATURE = 2.0
# The last two are the confidence in the answer, named after their charts.
_OUTPUT = np.dtype([("answer", "i8"), ("gap", "f4"), ("calibration", "f8"), ("uncalibrated", "f8")])


class Classification(LabelProblem):
    problem_type = "single_label_classification"
    metric_names = tuple(ClassificationSpec.metrics)
    _weights: Array | None = None
    named_losses = (FOCAL,)
    _smoothing = 0.0
    _is_focal = False
    _calibrates = _needs_gain = True

    def prepare(self, parts: Iterable[Array], recipe: Recipe) -> None:
        self._smoothing, self._is_focal = recipe.label_smoothing, recipe.loss == FOCAL
        self._calibrates, self._needs_gain = recipe.calibrate, recipe.data_version > 2
        if isinstance(recipe.class_weights, dict):
            self._weights = self.given_weights(recipe.class_weights)
        elif recipe.class_weights:
            counts = np.sum([np.bincount(part, minlength=len(self.labels)) for part in parts], axis=0)
            self._weights = counts.sum() / (len(self.labels) * np.maximum(counts, 1))

    def row_weights(self, targets: Array) -> Array:
        return super().row_weights(targets) if self._weights is None else self._weights[targets]

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = None if self._weights is None else constant(self._weights, logits)
        losses = functional.cross_entropy(logits, targets, weights, reduction="none", label_smoothing=self._smoothing)
        if self._is_focal:
            losses = losses * (1 - logits.softmax(1).gather(1, targets[:, None])[:, 0]).square()
        return losses

    def losses_by(self, function: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor) -> Tensor:
        losses = function(logits, targets)
        return losses if self._weights is None else losses * constant(self._weights, logits)[targets]

    def imitation(self, logits: Tensor, taught: Tensor) -> Tensor:
        """The KL divergence at a temperature, whose square keeps the gradient's size (Hinton et al., 2015)."""
        own, wanted = ((one / _TEMPERATURE).log_softmax(1) for one in (logits, taught))
        return (wanted.exp() * (wanted - own)).sum(1) * _TEMPERATURE**2

    def reduce(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        outputs = np.empty(len(logits), _OUTPUT)
        outputs["answer"] = logits.argmax(1)
        outputs["gap"] = logits.max(1) - logits[np.arange(len(targets)), targets]
        outputs["calibration"] = calibration.confidences(logits)
        outputs["uncalibrated"] = calibration.confidences(logits, self.fitted.get("temperature", 1))
        return outputs, targets

    def answers(self, outputs: Array) -> Array:
        return outputs["answer"]

    def spelt(self, logits: Array, targets: Array) -> Answers:
        names = np.array(self.labels, object)
        return Answers(names[targets], names[logits.argmax(1)], np.exp(metrics.log_softmax(logits)), self.labels)

    def trivial_answer(self, targets: Array) -> Array:
        return np.array(np.bincount(targets).argmax())

    def scorer(self, targets: Array, answers: Array) -> Scorer:
        return metrics.classification(targets, answers, self.labels)

    def tuning_stride(self, rows: int, recipe: Recipe) -> int:
        return calibration.stride(rows, len(self.labels))

    def tune(self, logits: Array, targets: Array, *, calibrates: bool = True) -> None:
        self.fitted.pop("temperature", None)
        self.fitted.pop("cross_validation", None)
        if not calibrates or len(targets) < calibration.FEWEST_ROWS:
            return
        if self._needs_gain:
            self.fitted["cross_validation"] = asdict(found := calibration.cross_validate(logits, targets))
            if not found.shows_gain:
                return
        self.fitted["temperature"] = calibration.best_temperature(logits, targets)

    def calibrated(self, logits: Array) -> Array:
        return logits / self.fitted.get("temperature", 1)

    def settle(self, outputs: Array, targets: Array) -> None:
        right = outputs["answer"] == targets
        self.fitted["precision_curve"] = calibration.precision_curve(outputs["calibration"], right)
        if self._calibrates and "temperature" not in self.fitted:
            reason = calibration.why_not(self.fitted.get("cross_validation"))
            log.info(f"The probabilities are not calibrated: {reason}.")

    def hand_back(self, output: nn.Linear) -> None:
        """The temperature goes into the weights, so that a stock pipeline is calibrated too."""
        if "temperature" in self.fitted:
            rescale(output, np.array([1 / self.fitted["temperature"]]), np.zeros(1))

    def abstaining(self, precision: float) -> LabelProblem:
        """The same task, giving no label where it is too unsure to reach this precision."""
        curve = self.fitted.get("precision_curve")
        if not curve:
            raise SettingsError(
                "--min-precision needs the confidence scores of validation rows, and this model has none stored. "
                "Train it with snugfit, with validation data."
            )
        if not (reached := [point for point in curve if point[1] >= precision]):
            raise SettingsError(
                f"No threshold reached a precision of {precision:g} on the validation rows. "
                f"Give --min-precision {math.floor(100 * max(found for _, found, _ in curve)) / 100:g} or less."
            )
        threshold, found, share = reached[0]
        if threshold:
            log.info(
                f"Predictions with a score under {threshold:.3f} get no label. On the validation data, {share:.1%} of "
                f"rows kept their label, and {found:.1%} of those were correct."
            )
        else:
            log.warning(
                f"--min-precision {precision:g} withholds nothing, since validation precision is already {found:.1%}. "
                "So every row gets a label, even one that is unlike all the training rows. To withhold such rows, "
                "give --min-score, or train with --out-of-scope."
            )
        return self.with_threshold(threshold)

    def with_threshold(self, score: float) -> Classification:
        """The same task, giving no label under this score, or under a higher threshold that it has."""
        return Classification(self.labels, self.fitted | {"threshold": max(score, self.fitted.get("threshold", 0))})

    def decode(self, logits: Array) -> list[dict[str, Any]]:
        rows, threshold = np.exp(metrics.log_softmax(logits)).tolist(), self.fitted.get("threshold", 0)
        return [
            {
                "label": None if row[best] < threshold else self.labels[best],
                "score": row[best],
                "probabilities": dict(zip(self.labels, row, strict=True)),
            }
            for row, best in zip(rows, logits.argmax(1), strict=True)
        ]

    def faults(self, outputs: Array, targets: Array) -> Array:
        return (outputs["gap"] + 1e-6) * (outputs["answer"] != targets)

    def kept_rows(self, faults: Array, outputs: Array, targets: Array) -> list[int]:
        return confusions.kept_rows(faults, targets, outputs["answer"], len(self.labels))

    def predictions(self, outputs: Array) -> list[dict[str, Any]]:
        return [{"label": self.labels[row["answer"]], "score": float(row["calibration"])} for row in outputs]

    def case(self, prediction: dict[str, Any]) -> Case:
        return {"found": prediction["label"], "confidence": prediction["score"]}

    def charts(self, outputs: Array, targets: Array) -> dict[str, Any]:
        answers, size = outputs["answer"], len(self.labels)
        right = answers == targets
        curves = ["calibration", *["uncalibrated"] * ("temperature" in self.fitted)]
        return {
            "confusion": confusions.counted(targets, answers, size).tolist(),
            "by_label": by_label(
                self.labels, *(np.bincount(part, None, size) for part in (targets[right], targets, answers))
            ),
            **{name: calibration.reliability(outputs[name], right) for name in curves},
            "cross_validation": self.fitted.get("cross_validation"),
        }
