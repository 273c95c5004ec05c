"""Where a run stands, and what callbacks are told."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from snugfit.engine.step_runner import LossScale


@dataclass
class State:
    """With the weights and the optimizer's state, all that a resume needs of the loop.

    `unlogged` is the latest step from its update until its evaluation is over and its line is in the log.
    """

    step: int = 0
    mean_loss: float | None = None
    scale: LossScale = field(default_factory=LossScale)
    best_step: int | None = None
    best_score: float | None = None
    stale_evaluations: int = 0
    stopped_early: bool = False
    retries: int = 0
    unlogged: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "State":
        return cls(**{**stored, "scale": LossScale(**stored["scale"])})


@dataclass
class Step:
    """A finished step, as a callback gets it. `row_ids` count the training data's rows from 0."""

    step: int
    steps: int
    epoch: float
    loss: float
    mean_loss: float
    lr: float
    grad_norm: float
    rows: int
    seconds: float
    row_ids: list[int]
    row_losses: list[float]
    eval: dict[str, float] | None = None
    retries: int = 0
    stop_requested: bool = field(default=False, init=False)

    def stop(self) -> None:
        """End training after this step. The run is then evaluated and saved as usual."""
        self.stop_requested = True


Callback = Callable[[Step], object]
