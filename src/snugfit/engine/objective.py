"""All that the engine knows of what it trains."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows, cut, share
from snugfit.utils.rng import RngKey

if TYPE_CHECKING:
    from torch import Tensor, nn

    from snugfit.engine.step_runner import StepRunner
    from snugfit.runtime.program import Program


class Objective(ABC):
    """A step is `prepare`, then `forward` in micro-batches, then for coupled rows `loss`, and the backward pass."""

    module: nn.Module
    lengths: Rows
    """For each row, the length of each of its sequences."""
    weights: NDArray[Any]
    """Each row's part of its step's denominator."""
    cost: Cost
    uses_every_weight: bool
    """Whether every step reaches the same weights, so that gradients can stay allocated."""
    couples_rows = False
    """Whether a row's loss depends on the other rows of its step, as with in-batch negatives."""
    reads_ahead = False
    """Whether its rows are files to decode."""
    stats: dict[str, float] | None = None
    """What to log of the latest step, where its loss says little."""

    def prepare(self, rows: Rows, rng_key: RngKey) -> None:  # noqa: B027
        """Before a step's passes: sample, or look up what they need. Each process is given all the step's rows."""

    def read_ahead(self, rows: Rows, rng_key: RngKey) -> None:  # noqa: B027
        """Start to read these rows in the background. They are this process's share of a step that is still to come."""

    def roll_out(self, step_runner: StepRunner, rows: Rows, rng_key: RngKey) -> tuple[StepRunner, Rows] | None:
        """Run the model before the step's passes, in every process.

        To train on other rows, such as samples, return a runner whose objective has those, and each one's slot.
        """
        return None

    def share(self, rows: Rows, count: int) -> list[Rows]:
        """The places among a step's rows that each of so many processes trains on."""
        return share(self.lengths[rows], self.cost.in_training, count)

    def cut(self, rows: Rows, limit: float) -> list[Rows]:
        """The places among these rows of each micro-batch."""
        return cut(self.lengths[rows], self.cost.in_training, limit)

    @abstractmethod
    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        """Each row's summed loss, and each row's output. In training, coupled rows' losses come from `loss` instead."""

    def loss(self, rows: Rows, outputs: Tensor) -> Tensor:
        """For coupled rows: each one's loss, from the outputs of the whole step. It may have weights of its own."""
        raise NotImplementedError(
            f"{type(self).__name__} has rows whose losses depend on each other, so it must define a loss over all "
            "their outputs."
        )

    def program(self, rows: Rows, rng_key: RngKey, options: ForwardOptions) -> Program | None:
        """The same forward pass in one of a few shapes, or None if these rows have none."""
        return None
