"""All that the engine knows of what it trains."""

from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor, nn

from snugfit.batching import PLAIN, Cost, Effort, Rows
from snugfit.keys import Draw
from snugfit.runtime.program import Program


class Job(Protocol):
    module: nn.Module
    lengths: Rows
    """For each row, the length of each of its sequences."""
    weights: NDArray[Any]
    """Each row's part of its step's denominator."""
    cost: Cost
    uses_every_weight: bool
    """Whether every step reaches the same weights, so that gradients can stay allocated."""

    def forward(self, rows: Rows, draw: Draw | None = None, effort: Effort = PLAIN) -> tuple[Tensor, Tensor]:
        """Each row's summed loss, and each row's output."""


class ShapedJob(Job, Protocol):
    def program(self, rows: Rows, draw: Draw, effort: Effort) -> Program | None:
        """The same forward pass in one of a few shapes, or None if these rows have none."""
