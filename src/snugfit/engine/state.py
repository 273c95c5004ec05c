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
    """A finished optimizer step, as a callback gets it.

    Attributes:
        step: Its number, from 1.
        steps: The number of steps planned.
        epoch: The epochs done so far, with a fraction.
        loss: The training loss of this batch.
        mean_loss: An exponential moving average of the loss.
        lr: The learning rate.
        grad_norm: The gradient norm, before clipping.
        rows: The number of rows in the batch.
        seconds: The time that the step took.
        row_ids: The batch's rows, as positions in the training data from 0. An unlabelled row has -1.
        row_losses: The loss of each of those rows.
        eval: The validation scores, if there was an evaluation after this step.
        retries: How often the step was retried after running out of memory.
        stats: In reinforcement learning, the step's rewards and more. Otherwise None.
        stop_requested: Whether a callback has called `stop`.

    Example:
        ```python
        import snugfit

        def stop_when_good(step: snugfit.Step) -> None:
            if step.eval and step.eval["accuracy"] >= 0.8:
                step.stop()

        model = "sentence-transformers/all-MiniLM-L6-v2"
        snugfit.train("support.csv", model=model, epochs=3, callbacks=[stop_when_good], out="runs/callback")
        ```
    """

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
    stats: dict[str, float] | None = None
    stop_requested: bool = field(default=False, init=False)

    def stop(self) -> None:
        """End training after this step. The run is then evaluated and saved as usual."""
        self.stop_requested = True


Callback = Callable[[Step], object]
