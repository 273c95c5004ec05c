"""Multinomial logistic regression, for an output layer on frozen embeddings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
_ITERATIONS, _HISTORY, _TOLERANCE = 500, 10, 1e-6


@dataclass(frozen=True)
class LinearHead:
    weight: Array
    bias: Array

    def logits(self, embeddings: Array) -> Array:
        return embeddings @ self.weight.T + self.bias


def fit_logistic(embeddings: Array, targets: Array, weights: Array, classes: int, strength: float) -> LinearHead:
    """`strength` is scikit-learn's C, for embeddings that are centred and scaled to a mean squared length of 1.

    The bias is penalised too, so a class with no rows has a finite one. With one optimum, the result depends on the
    embeddings' rounding no more than they do.
    """
    mean = embeddings.mean(0, np.float64)
    scale = max(1e-12, float(np.sqrt(np.square(embeddings - mean).sum(1).mean())))
    inputs = torch.from_numpy(np.column_stack([(embeddings - mean) / scale, np.ones(len(embeddings))]))
    shares, places = torch.from_numpy(weights / max(1e-12, weights.sum())), (np.arange(len(targets)), targets)
    penalty, matrix = 1 / (strength * len(targets)), inputs.new_zeros(classes, inputs.shape[1])

    def loss() -> torch.Tensor:
        logs = (inputs @ matrix.T).log_softmax(1)
        errors = logs.exp()
        errors[places] -= 1
        matrix.grad = (errors * shares[:, None]).T @ inputs + penalty * matrix
        return penalty * matrix.square().sum() / 2 - logs[places] @ shares

    options: dict[str, Any] = {"tolerance_grad": _TOLERANCE * penalty**0.5, "tolerance_change": 0}
    torch.optim.LBFGS([matrix], 1, _ITERATIONS, history_size=_HISTORY, line_search_fn="strong_wolfe", **options).step(
        loss
    )
    weight = matrix[:, :-1].numpy() / scale
    return LinearHead(weight.astype(np.float32), (matrix[:, -1].numpy() - weight @ mean).astype(np.float32))
