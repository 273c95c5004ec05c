"""Any number of labels for each row, each with a threshold tuned on the validation rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit import metrics
from snugfit.config import Recipe
from snugfit.metrics import Array, Scorer, calibration, sparse
from snugfit.metrics.assessment import Answers, Case
from snugfit.tasks.labels.problem import FOCAL, LabelProblem, by_label, constant
from snugfit.tasks.labels.spec import MultiLabelSpec
from snugfit.utils.deferred import functional, torch

if TYPE_CHECKING:
    from torch import Tensor, nn


# With fewer validation rows than this, a label's own threshold would be noise, so it takes the common one.
_ROWS_FOR_OWN_THRESHOLD = 30
# A model that has learnt nothing gets its best F1 by giving each row every label: rows times labels to keep.
_MANY_LABELS, _MOST_FOR_EACH_TRUE = 500, 10


class MultiLabel(LabelProblem):
    problem_type = "multi_label_classification"
    metric_names = tuple(MultiLabelSpec.metrics)
    _weights: Array | None = None
    named_losses = (FOCAL,)
    _smoothing = 0.0
    _is_focal = False
    _shares: Array
    _most_for_each_true = math.inf

    def prepare(self, parts: Iterable[Array], recipe: Recipe) -> None:
        self._smoothing, self._is_focal = recipe.label_smoothing, recipe.loss == FOCAL
        if len(self.labels) > _MANY_LABELS and recipe.data_version > 1:
            self._most_for_each_true = _MOST_FOR_EACH_TRUE
        counts, sizes = zip(*((part.sum(0), len(part)) for part in parts), strict=True)
        self._shares = (np.sum(counts, axis=0) + 1) / (sum(sizes) + 2)
        if isinstance(recipe.class_weights, dict):
            self._weights = self.given_weights(recipe.class_weights)
        elif recipe.class_weights:
            self._weights = (1 - self._shares) / self._shares

    @property
    def bytes_a_row(self) -> float:
        return super().bytes_a_row + 40 * (1 + _MOST_FOR_EACH_TRUE) * self._shares.sum()

    def take_over(self, output: nn.Linear, trained: bool) -> None:
        """Start each label at its own frequency, so that the first steps are not spent learning that."""
        if not trained and output.bias is not None:
            odds = self._shares / (1 - self._shares) * (1 if self._weights is None else self._weights)
            output.bias.data.copy_(torch.from_numpy(np.log(odds)))

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothed = targets * (1 - self._smoothing) + self._smoothing / 2
        weights = None if self._weights is None else constant(self._weights, logits)
        losses = functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none", pos_weight=weights)
        return (losses * (logits.sigmoid() - targets).square() if self._is_focal else losses).mean(1)

    def losses_by(self, function: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor) -> Tensor:
        if self._weights is not None:
            raise ValueError("--class-weights cannot weigh the labels within a row's loss, so leave that out")
        return function(logits, targets)

    def imitation(self, logits: Tensor, taught: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, taught.sigmoid(), reduction="none").mean(1)

    def with_labels(self, labels: Sequence[str]) -> LabelProblem:
        thresholds = self.fitted.get("thresholds", [])
        return MultiLabel(labels, self.fitted | {"thresholds": thresholds + [0.5] * (len(labels) - len(thresholds))})

    def tuning_stride(self, rows: int, recipe: Recipe) -> int:
        """A run of the first version tuned on all."""
        return 1 if recipe.data_version == 1 else calibration.stride(rows, len(self.labels))

    def tune(self, logits: Array, targets: Array, *, calibrates: bool = True) -> None:
        chances, most = _sigmoid(logits), self._most_for_each_true
        common = _best_threshold(chances.ravel(), targets.ravel(), most)
        self.fitted["thresholds"] = [
            _best_threshold(column, truth, most) if truth.sum() >= _ROWS_FOR_OWN_THRESHOLD else common
            for column, truth in zip(chances.T, targets.T, strict=True)
        ]

    def chosen(self, logits: Array) -> Array:
        return _sigmoid(logits) >= self.fitted.get("thresholds", 0.5)

    def reduce(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        outputs, chosen = np.empty(len(logits), [("answer", object), ("fault", "f8")]), self.chosen(logits)
        outputs["answer"] = sparse.marked(chosen)
        outputs["fault"] = (np.abs(_sigmoid(logits) - targets) * (chosen != targets)).sum(1)
        return outputs, sparse.marked(targets)

    def answers(self, outputs: Array) -> Array:
        return outputs["answer"]

    def spelt(self, logits: Array, targets: Array) -> Answers:
        return Answers(targets, self.chosen(logits), _sigmoid(logits), self.labels)

    def trivial_answer(self, targets: Array) -> Array:
        return sparse.pack([[int(np.bincount(sparse.unpack(targets)[1], minlength=1).argmax())]])

    def scorer(self, targets: Array, answers: Array) -> Scorer:
        return metrics.multi_label(targets, answers, self.labels)

    def decode(self, logits: Array) -> list[dict[str, Any]]:
        return [
            {"labels": list(compress(self.labels, chosen)), "probabilities": dict(zip(self.labels, row, strict=True))}
            for row, chosen in zip(_sigmoid(logits).tolist(), self.chosen(logits), strict=True)
        ]

    def faults(self, outputs: Array, targets: Array) -> Array:
        return outputs["fault"]

    def predictions(self, outputs: Array) -> list[dict[str, Any]]:
        return [{"labels": [self.labels[n] for n in sparse.unpack(row)[1]]} for row in outputs["answer"][:, None]]

    def mistaken(self, outputs: Array, targets: Array) -> Case:
        wrong = np.setxor1d(sparse.unpack(outputs["answer"])[1], sparse.unpack(targets)[1])
        return {"wrong_labels": [self.labels[n] for n in wrong.tolist()]}

    def case(self, prediction: dict[str, Any]) -> Case:
        return {"found": ", ".join(prediction["labels"])}

    def charts(self, outputs: Array, targets: Array) -> dict[str, Any]:
        kinds = metrics.label_counts(targets, outputs["answer"], size := len(self.labels))
        return {"by_label": by_label(self.labels, *(np.bincount(cells, None, size) for _, cells in kinds))}


def _sigmoid(logits: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits.astype(np.float64)))


def _best_threshold(chances: Array, truth: Array, most: float) -> float:
    """The one with the highest F1, half-way between two rows so that rounding moves neither across it.

    It lets through at `most` so many times as many as are true.
    """
    if not truth.any():
        return 0.5
    order = np.argsort(-chances)
    ranked, below = chances[order], np.append(chances[order][1:], 0.0)
    f1 = truth[order].cumsum() / (np.arange(1, len(order) + 1) + truth.sum())
    best = np.where((ranked > below) & (np.arange(len(f1)) < most * truth.sum()), f1, 0).argmax()
    return float(ranked[best] + below[best]) / 2
