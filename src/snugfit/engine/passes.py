"""One step's gradient, and outputs for many rows: both in micro-batches, both redone when memory runs out."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit import keys
from snugfit.batching import Cost, Effort, Rows, cut, share
from snugfit.engine.job import Job
from snugfit.engine.ladder import Ladder, Rung
from snugfit.engine.replay import Replay
from snugfit.optim.updater import Updater
from snugfit.runtime.device import Device
from snugfit.runtime.guard import Guard, watching
from snugfit.runtime.stopper import Stopper
from snugfit.runtime.team import Team

Array = NDArray[Any]
Output = TypeVar("Output")
_ROWS_AT_ONCE = 2**14
# A row that runs with no weight.
_FILLER = np.zeros(1, np.int64)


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
    """The `team` shares the rows. If the model is cut up in some `shard` way, its passes need every process at once:
    so all run equally many, none can be redone or stopped alone, and each works out every output."""

    job: Job
    device: Device
    precision: str
    ladder: Ladder
    guard: Guard | None = None
    stopper: Stopper = field(default_factory=Stopper)
    team: Team = field(default_factory=Team)
    shard: str | None = None
    replay: Replay | None = None

    def allocate(self, updater: Updater) -> None:
        if self.shard:
            self.backward(_FILLER, keys.Draw(0, 0, _FILLER), self.ladder.rung, 0.0, updater.differentiate)
        self._together(lambda rung: updater.allocate(rung.offload))

    def gradient(self, rows: Rows, seed: int, step: int, updater: Updater, scale: LossScale) -> tuple[Array, float]:
        """Leave the gradient of the step's mean loss, times the scale, in the weights.

        Return each row's loss and the true gradient's norm.
        """
        while True:
            losses = np.empty(len(rows))
            for slots, found in self._together(partial(self._accumulate, rows, seed, step, updater, scale.value)):
                losses[slots] = found
            norm = updater.reduce() / scale.value
            overflowed = self.precision == "fp16" and np.isfinite(losses).all() and not math.isfinite(norm)
            if not (overflowed and scale.lower()):
                return losses, norm

    def _together(self, work: Callable[[Rung], Output]) -> list[Output]:
        """Each process's result. No process waits for another inside `work`, so each can retry as it needs."""
        if self.shard:
            return self.team.gather(work(self.ladder.rung))
        before = self.ladder.retries
        results, retries = zip(
            *self.team.agree(lambda: (self.attempt(work), self.ladder.retries - before)), strict=True
        )
        self.ladder.retries = before + sum(retries)
        return list(results)

    def attempt(self, work: Callable[[Rung], Output]) -> Output:
        """Running out of memory also frees the graphs, whose pool no other work can use."""

        def freeing(rung: Rung) -> Output:
            try:
                return work(rung)
            except (RuntimeError, MemoryError):
                self.release()
                raise

        return self.ladder.attempt(freeing)

    def release(self) -> None:
        if self.replay:
            self.replay.release()

    def prepare(self, updater: Updater, rung: Rung) -> None:
        """Get ready for backward passes on this rung."""
        updater.offload(rung.offload)
        if self.replay and rung.graphs:
            self.replay.prepare(updater, rung.effort(0.0))
        updater.clear_gradients(keep=self.job.uses_every_weight)
        if not self.job.module.training:
            self.job.module.train()

    def _accumulate(
        self, rows: Rows, seed: int, step: int, updater: Updater, scale: float, rung: Rung
    ) -> tuple[Rows, Array]:
        """This process's slots in the step, and their losses."""
        self.prepare(updater, rung)
        # Randomness that cannot be keyed is at least the same after a resume.
        rank = 0 if self.shard == "tensor" else self.team.rank
        self.device.seed(int(keys.mix(seed, keys.GENERATOR, step, *[rank] * bool(rank))[0]))
        factor, (parts, idle) = scale / float(self.job.weights[rows].sum()), self._parts(rows, rung)
        found = [
            self.backward(rows[part], keys.Draw(seed, step, part), rung, weight, updater.differentiate)
            for part, weight in [*((part, factor) for part in parts), *[(_FILLER, 0.0)] * idle]
        ]
        # Only now does the host wait for the device. A fixed shape has further rows, as filler.
        losses = [some.numpy()[: len(part)] for some, part in zip(updater.to_host(found), parts, strict=False)]
        return np.concatenate([rows[:0], *parts]), np.concatenate([np.empty(0), *losses])

    def _parts(self, rows: Rows, rung: Rung) -> tuple[list[Rows], int]:
        """This process's micro-batches, and how many more it must run to keep in step."""
        lengths, cost = self.job.lengths[rows], self.job.cost.in_training
        count = 1 if self.shard == "tensor" else self.team.size
        shares = share(lengths, cost, count)
        own = shares[self.team.rank % count]
        parts = [own[part] for part in cut(lengths[own], cost, rung.tokens)]
        most = max(len(cut(lengths[other], cost, rung.tokens)) for other in shares) if self.shard else len(parts)
        return parts, most - len(parts)

    def backward(
        self, rows: Rows, draw: keys.Draw, rung: Rung, factor: float,
        differentiate: Callable[[torch.Tensor], None] = torch.Tensor.backward,
    ) -> torch.Tensor:  # fmt: skip
        """Add one micro-batch's gradient to the weights', and return its rows' losses."""
        effort = rung.effort(factor)
        with self._watched():
            if self.replay and rung.graphs and (losses := self.replay.backward(rows, draw, effort)) is not None:
                return losses
            with self.device.autocast(self.precision):
                losses = self.job.forward(rows, draw, effort)[0].float()
            differentiate(losses.sum() * self.device.number(factor))
        losses = losses.detach()
        self.device.flush()
        return losses

    def _watched(self) -> AbstractContextManager[Any]:
        if self.shard:
            return nullcontext()
        self.stopper.check()
        return watching(self.guard)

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
        count, results = 1 if self.shard else self.team.size, dict[int, Output]()
        left = np.zeros(len(lengths), bool)
        left[share(lengths, cost, count)[self.team.rank % count]] = True

        def attempt(rung: Rung) -> dict[int, Output]:
            waiting = np.flatnonzero(left)
            for part in cut(lengths[waiting], cost, rung.forward_tokens):
                with torch.no_grad(), self._watched(), self.device.autocast(self.precision):
                    results.update(zip(waiting[part].tolist(), work(waiting[part], rung), strict=True))
                left[waiting[part]] = False
            return results

        joined = {place: result for found in self._together(attempt) for place, result in found.items()}
        return [joined[place] for place in range(len(lengths))]
