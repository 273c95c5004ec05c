"""One label for each row."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugfit import metrics
from snugfit.config import Recipe
from snugfit.metrics import Array, Scorer
from snugfit.tasks.base import Task


class Classification(Task):
    problem_type = "single_label_classification"
    metric_names = ("macro_f1", "accuracy", "mcc")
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
        weights = None if self._weights is None else logits.new_tensor(self._weights)
        return functional.cross_entropy(logits, targets, weights, reduction="none", label_smoothing=self._smoothing)

    def answers(self, logits: Array) -> Array:
        return logits.argmax(1)

    def trivial_answer(self, targets: Array) -> Array:
        return np.array(np.bincount(targets).argmax())

    def scorer(self, targets: Array, answers: Array) -> Scorer:
        return metrics.classification(targets, answers, self.labels)

    def decode(self, logits: Array) -> list[dict[str, Any]]:
        rows = torch.from_numpy(logits).double().softmax(1).tolist()
        return [
            {"label": self.labels[best], "score": row[best], "probabilities": dict(zip(self.labels, row, strict=True))}
            for row, best in zip(rows, self.answers(logits), strict=True)
        ]
