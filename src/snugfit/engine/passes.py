"""One step's gradient, and outputs for many rows: both in micro-batches, both redone when memory runs out."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit import keys
from snugfit.batching import Cost, Effort, Rows, cut
from snugfit.engine.job import Job
from snugfit.engine.ladder import Ladder, Rung
from snugfit.optim.updater import Updater, gradient_norm
from snugfit.runtime.device import Device
from snugfit.runtime.guard import Guard, watching
from snugfit.runtime.stopper import Stopper

Array = NDArray[Any]
Output = TypeVar("Output")
_ROWS_AT_ONCE = 2**14


@dataclass
class LossScale:
    """fp16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far."""

    value: float = 1.0
    clean_steps: int = 0

    @classmethod
    def first(cls, precision: str) -> "LossScale":
        return cls(2.0**16 if precision == "fp16" else 1.0)

    def lower(self) -> bool:
        """Return whether there was a lower scale to try."""
        self.value, self.clean_steps = self.value / 2, 0
        return self.value >= 2**-8

    def use(self) -> float:
        """Return the scale of the gradient in hand. After many clean steps, the next one tries a higher scale."""
        used = self.value
        self.clean_steps += 1
        if self.clean_steps % 2000 == 0:
            self.value *= 2
        return used


@dataclass(frozen=True)
class Passes:
    job: Job
    device: Device
    precision: str
    ladder: Ladder
    guard: Guard | None = None
    stopper: Stopper = field(default_factory=Stopper)

    def allocate(self, updater: Updater) -> None:
        self.ladder.attempt(lambda rung: updater.allocate(rung.offload))

    def gradient(self, rows: Rows, seed: int, step: int, updater: Updater, scale: LossScale) -> tuple[Array, float]:
        """Leave the gradient of the step's mean loss, times the scale, in the weights.

        Return each row's loss and the true gradient's norm.
        """
        while True:
            losses = self.ladder.attempt(lambda rung: self._accumulate(rows, seed, step, updater, scale.value, rung))
            norm = gradient_norm(updater.parameters.values()) / scale.value
            overflowed = self.precision == "fp16" and np.isfinite(losses).all() and not math.isfinite(norm)
            if not (overflowed and scale.lower()):
                return losses, norm

    def _accumulate(self, rows: Rows, seed: int, step: int, updater: Updater, scale: float, rung: Rung) -> Array:
        updater.offload(rung.offload)
        updater.clear_gradients(keep=self.job.uses_every_weight)
        if not self.job.module.training:
            self.job.module.train()
        # Randomness that cannot be keyed is at least the same after a resume.
        torch.manual_seed(int(keys.mix(seed, keys.GENERATOR, step)[0]))
        factor = scale / float(self.job.weights[rows].sum())
        parts = cut(self.job.lengths[rows], self.job.cost, rung.tokens)
        found = [self.backward(rows[part], keys.Draw(seed, step, part), rung, factor) for part in parts]
        losses = np.empty(len(rows))
        losses[np.concatenate(parts)] = torch.cat(found).cpu().numpy()
        return losses

    def backward(self, rows: Rows, draw: keys.Draw, rung: Rung, factor: float) -> torch.Tensor:
        """Add one micro-batch's gradient to the weights', and return its rows' losses."""
        self.stopper.check()
        with watching(self.guard):
            with self.device.autocast(self.precision):
                losses = self.job.forward(rows, draw, Effort(rung.recompute, rung.chunk, factor))[0].float()
            (losses.sum() * factor).backward()
        return losses.detach()

    def outputs(self, rows: Rows) -> tuple[Array, Array]:
        """Each row's loss and output, in the order given, without dropout."""
        # Until they are joined, a row's results take a few hundred bytes.
        first = self._outputs(rows[:_ROWS_AT_ONCE])
        losses, outputs = (np.empty((len(rows), *part.shape[1:]), part.dtype) for part in first)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            places = slice(start, start + _ROWS_AT_ONCE)
            losses[places], outputs[places] = self._outputs(rows[places]) if start else first
        return losses, outputs

    def _outputs(self, rows: Rows) -> tuple[Array, Array]:
        def work(places: Rows, rung: Rung) -> Iterable[tuple[Any, Any]]:
            found = self.job.forward(rows[places], None, Effort(chunk=rung.chunk))
            return zip(*(tensor.float().cpu().numpy() for tensor in found), strict=True)

        losses, outputs = zip(*self.each(self.job.lengths[rows], self.job.cost, work), strict=True)
        return np.array(losses), np.array(outputs)

    def each(self, lengths: Rows, cost: Cost, work: Callable[[Rows, Rung], Iterable[Output]]) -> list[Output]:
        """What `work` gives for each row, in order. It gets them from long to short, with no gradient or dropout."""
        self.job.module.eval()
        results: list[Any] = [None] * len(lengths)
        left = np.ones(len(lengths), bool)

        def attempt(rung: Rung) -> None:
            waiting = np.flatnonzero(left)
            for part in cut(lengths[waiting], cost, rung.forward_tokens):
                self.stopper.check()
                with torch.no_grad(), watching(self.guard), self.device.autocast(self.precision):
                    for place, result in zip(waiting[part], work(waiting[part], rung), strict=True):
                        results[place] = result
                left[waiting[part]] = False

        self.ladder.attempt(attempt)
        return results
