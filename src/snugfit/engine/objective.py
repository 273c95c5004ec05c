"""All that the engine knows of what it trains."""

from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor, nn

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.runtime.program import Program
from snugfit.utils.rng import RngKey


class Objective(Protocol):
    module: nn.Module
    lengths: Rows
    """For each row, the length of each of its sequences."""
    weights: NDArray[Any]
    """Each row's part of its step's denominator."""
    cost: Cost
    uses_every_weight: bool
    """Whether every step reaches the same weights, so that gradients can stay allocated."""

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        """Each row's summed loss, and each row's output."""


class ShapedObjective(Objective, Protocol):
    def program(self, rows: Rows, rng_key: RngKey, options: ForwardOptions) -> Program | None:
        """The same forward pass in one of a few shapes, or None if these rows have none."""
