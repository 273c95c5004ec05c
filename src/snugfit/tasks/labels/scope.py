"""How unlike the training rows a text is: the Mahalanobis distance of its embedding from the nearest class.

The embedding is what the output layer reads. Only the classes' means and their pooled covariance are stored.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from snugfit.batching import ForwardOptions, Rows
from snugfit.errors import ModelError
from snugfit.metrics import Array
from snugfit.models.source import SCOPE, output_layer

if TYPE_CHECKING:
    from snugfit.engine.fallback import MicrobatchConfig
    from snugfit.engine.step_runner import StepRunner

# Of the mean variance, added in every direction. Few rows leave directions with none, where rounding would decide.
_RIDGE = 0.01
_QUANTILES = np.linspace(0, 1, 201)


def with_embeddings(step_runner: StepRunner, rows: Rows) -> tuple[Array, Array]:
    """Each row's logits, and its embedding."""
    objective, seen = step_runner.objective, list[Any]()

    def work(places: Rows, microbatch: MicrobatchConfig) -> Iterable[tuple[Array, Array]]:
        logits = objective.forward(rows[places], None, ForwardOptions(chunk=microbatch.chunk))[1].float().cpu()
        inputs, outputs = (tensor.float().cpu()[: len(places)] for tensor in seen[-1])
        if inputs.dim() == 3:  # A stock decoder has logits at every token, and then picks one token's.
            inputs = inputs[range(len(inputs)), (outputs - logits[:, None]).abs().sum(2).argmin(1)]
        seen.clear()
        return zip(logits.numpy(), inputs.numpy(), strict=True)

    with output_layer(objective.module).register_forward_hook(lambda _, given, found: seen.append((given[0], found))):
        logits, embeddings = zip(*step_runner.each(objective.lengths[rows], objective.cost, work), strict=True)
    return np.array(logits), np.array(embeddings)


@dataclass(frozen=True)
class Scope:
    """`means` are whitened. `usual` has the quantiles of the distances of rows that are in scope."""

    whitening: Array
    means: Array
    usual: Array

    @classmethod
    def of(cls, parts: Iterable[tuple[Array, Array]], classes: int) -> Scope:
        """From blocks of embeddings with their classes. `beside` must follow."""
        counts, sums, products = np.zeros(classes), np.zeros((classes, 1)), np.zeros((1, 1))
        for embeddings, targets in parts:
            wide, own = embeddings.astype(np.float64), np.zeros((classes, embeddings.shape[1]))
            np.add.at(own, targets, wide)
            counts, sums, products = counts + np.bincount(targets, None, classes), sums + own, products + wide.T @ wide
        means = sums[counts > 0] / counts[counts > 0, None]
        variances, directions = np.linalg.eigh((products - means.T @ sums[counts > 0]) / counts.sum())
        whitening = directions / np.sqrt(variances.clip(0) + _RIDGE * variances.mean().clip(0) + 1e-12)
        return cls(whitening.astype(np.float32), (means @ whitening).astype(np.float32), np.zeros(0))

    def beside(self, distances: Array) -> Scope:
        return replace(self, usual=np.quantile(distances, _QUANTILES))

    def distances(self, embeddings: Array) -> Array:
        white, means = (embeddings @ self.whitening).astype(np.float64), self.means.astype(np.float64)
        squares = (white**2).sum(1) + ((means**2).sum(1) - 2 * white @ means.T).min(1)
        return np.sqrt(squares.clip(0))

    def scores(self, embeddings: Array) -> Array:
        """The share of the rows in scope that lie nearer."""
        return np.interp(self.distances(embeddings), self.usual, _QUANTILES)

    def write(self, folder: Path) -> None:
        np.savez(folder / SCOPE, **asdict(self))

    @classmethod
    def read(cls, folder: Path) -> Scope:
        try:
            with np.load(folder / SCOPE) as stored:
                return cls(stored["whitening"], stored["means"], stored["usual"])
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise ModelError(f"{folder / SCOPE} is missing or damaged ({error}). Copy the whole model again.") from None
