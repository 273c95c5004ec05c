"""One step's gradient, and outputs for many rows: both in micro-batches, both redone when memory runs out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from snugfit.batching import Cost, ForwardOptions, Rows, cut, share
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.fallback import MicrobatchConfig, OomFallback
from snugfit.engine.objective import Objective
from snugfit.runtime.device import Device
from snugfit.runtime.stopper import Stopper
from snugfit.runtime.watchdog import MemoryWatchdog, watching
from snugfit.utils import rng as keys
from snugfit.utils.deferred import torch

if TYPE_CHECKING:
    from snugfit.engine.replay import Replay
    from snugfit.optim.updater import Updater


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
    def first(cls, precision: str) -> LossScale:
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
class StepRunner:
    """The `process_group` shares the rows. The passes of a model with a `shard` need every process at once: so all run
    equally many, and none can be redone or stopped alone. `sharing_rows` is that of its updater."""

    objective: Objective
    device: Device
    precision: str
    fallback: OomFallback
    watchdog: MemoryWatchdog | None = None
    stopper: Stopper = field(default_factory=Stopper)
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    shard: str | None = None
    replay: Replay | None = None
    sharing_rows: Callable[[], AbstractContextManager[None] | None] = nullcontext

    def allocate(self, updater: Updater) -> None:
        if self.shard:
            self.backward(_FILLER, keys.RngKey(0, 0, _FILLER), self.fallback.microbatch, 0.0, updater.differentiate)
        self.together(lambda microbatch: updater.allocate(microbatch.offload))

    def gradient(self, rows: Rows, seed: int, step: int, updater: Updater, scale: LossScale) -> tuple[Array, float]:
        """Leave the gradient of the step's mean loss, times the scale, in the weights.

        Return each row's loss and the true gradient's norm.
        """
        from snugfit.engine.two_pass import TwoPassStep

        self.objective.prepare(rows, rng_key := keys.RngKey(seed, step, np.arange(len(rows))))
        if rolled_out := self.objective.roll_out(self, rows, rng_key):
            runner, owners = rolled_out
            losses, norm = runner.gradient(np.arange(len(owners)), seed, step, updater, scale)
            ratio = self.objective.weights[rows].sum() / runner.objective.weights.sum()
            return np.bincount(owners, losses, len(rows)) * ratio, norm
        while True:
            losses = np.empty(len(rows))
            if self.objective.couples_rows:
                losses[:] = TwoPassStep(self, rows, seed, step, updater, scale.value).run()
            else:
                for slots, found in self._accumulate_all(rows, seed, step, updater, scale.value):
                    losses[slots] = found
            norm = updater.reduce() / scale.value
            overflowed = self.precision == "fp16" and np.isfinite(losses).all() and not math.isfinite(norm)
            if not (overflowed and scale.lower()):
                return losses, norm

    def read_ahead(self, rows: Rows, seed: int, step: int) -> None:
        own = self.objective.share(rows, self.process_group.size)[self.process_group.rank]
        self.objective.read_ahead(rows[own], keys.RngKey(seed, step, own))

    def together(
        self, work: Callable[[MicrobatchConfig], Output],
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> list[Output]:  # fmt: skip
        """Each process's result. No process waits for another inside `work`, so each can retry as it needs."""
        if self.shard:
            with around():
                result = work(self.fallback.microbatch)
            return self.process_group.gather(result)
        before = self.fallback.retries

        def own() -> tuple[Output, int]:
            with around():
                return self.attempt(work), self.fallback.retries - before

        results, retries = zip(*self.process_group.agree(own), strict=True)
        self.fallback.retries = before + sum(retries)
        return list(results)

    def attempt(self, work: Callable[[MicrobatchConfig], Output]) -> Output:
        """Running out of memory also frees the graphs, whose pool no other work can use."""

        def freeing(microbatch: MicrobatchConfig) -> Output:
            try:
                return work(microbatch)
            except (RuntimeError, MemoryError):
                self.release()
                raise

        return self.fallback.attempt(freeing)

    def release(self) -> None:
        if self.replay:
            self.replay.release()

    def prepare(self, updater: Updater, microbatch: MicrobatchConfig) -> None:
        """Get ready for backward passes on this configuration."""
        updater.offload(microbatch.offload)
        if self.replay and microbatch.graphs:
            self.replay.prepare(updater, microbatch.options(0.0))
        updater.clear_gradients(keep=self.objective.uses_every_weight)
        if not self.objective.module.training:
            self.objective.module.train()

    @property
    def data_rank(self) -> int:
        """Among the processes that share a step's rows."""
        return 0 if self.shard == "tensor" else self.process_group.rank

    def seed(self, seed: int, step: int) -> None:
        """Randomness that cannot be keyed is at least the same after a resume."""
        rank = [self.data_rank] if self.data_rank else []
        self.device.seed(int(keys.mix(seed, keys.GENERATOR, step, *rank)[0]))

    def _accumulate_all(
        self, rows: Rows, seed: int, step: int, updater: Updater, scale: float
    ) -> list[tuple[Rows, Array]]:
        """A process that runs out of memory once its sums have begun has spoilt them. All then redo the step, and sum
        only at its end."""
        overlap, accumulate = updater.overlap, partial(self._accumulate, rows, seed, step, updater, scale)

        def overlapping(microbatch: MicrobatchConfig) -> tuple[Rows, Array] | None:
            return None if overlap.has_sent else accumulate(microbatch, overlap.sending)

        found = self.together(overlapping, overlap.complete)
        if all(found):
            return [*filter(None, found)]
        overlap.wait()
        return self.together(accumulate)

    def _accumulate(
        self, rows: Rows, seed: int, step: int, updater: Updater, scale: float, microbatch: MicrobatchConfig,
        last: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> tuple[Rows, Array]:  # fmt: skip
        """This process's slots in the step, and their losses. Its `last` pass runs inside that."""
        self.prepare(updater, microbatch)
        self.seed(seed, step)
        factor = updater.loss_factor * scale / float(self.objective.weights[rows].sum())
        (parts, idle), found = self.parts(rows, microbatch), []
        for number, (part, weight) in enumerate([*((part, factor) for part in parts), *[(_FILLER, 0.0)] * idle], 1):
            with last() if number == len(parts) and not microbatch.graphs else nullcontext():
                rng_key = keys.RngKey(seed, step, part)
                found.append(self.backward(rows[part], rng_key, microbatch, weight, updater.differentiate))
        # Only now does the host wait for the device. A fixed shape has further rows, as filler.
        losses = [some.numpy()[: len(part)] for some, part in zip(updater.to_host(found), parts, strict=False)]
        return np.concatenate([rows[:0], *parts]), np.concatenate([np.empty(0), *losses])

    def parts(self, rows: Rows, microbatch: MicrobatchConfig) -> tuple[list[Rows], int]:
        """This process's micro-batches, and how many more it must run to keep in step."""
        objective, count = self.objective, 1 if self.shard == "tensor" else self.process_group.size
        shares = objective.share(rows, count)
        own = shares[self.process_group.rank % count]
        parts = [own[part] for part in objective.cut(rows[own], microbatch.tokens)]
        most = max(len(objective.cut(rows[other], microbatch.tokens)) for other in shares) if self.shard else len(parts)
        return parts, most - len(parts)

    def backward(
        self, rows: Rows, rng_key: keys.RngKey, microbatch: MicrobatchConfig, factor: float,
        differentiate: Callable[[torch.Tensor], None] = lambda loss: loss.backward(),
    ) -> torch.Tensor:  # fmt: skip
        """Add one micro-batch's gradient to the weights', and return its rows' losses."""
        options = microbatch.options(factor)
        with self.watched():
            if (
                self.replay
                and microbatch.graphs
                and (losses := self.replay.backward(rows, rng_key, options)) is not None
            ):
                return losses
            with self.device.autocast(self.precision):
                losses = self.objective.forward(rows, rng_key, options)[0].float()
            differentiate(losses.sum() * self.device.number(factor))
        losses = losses.detach()
        self.device.flush()
        return losses

    def watched(self) -> AbstractContextManager[Any]:
        if self.shard:  # It can only hand freed memory back.
            return watching(self.watchdog and replace(self.watchdog, limit=math.inf))
        self.stopper.check()
        return watching(self.watchdog)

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
        def work(places: Rows, microbatch: MicrobatchConfig) -> Iterable[tuple[Any, Any]]:
            found = self.objective.forward(rows[places], None, ForwardOptions(chunk=microbatch.chunk))
            return zip(*(tensor.float().cpu().numpy() for tensor in found), strict=True)

        losses, outputs = zip(*self.each(self.objective.lengths[rows], self.objective.cost, work), strict=True)
        return np.array(losses), np.array(outputs)

    def each(
        self, lengths: Rows, cost: Cost, work: Callable[[Rows, MicrobatchConfig], Iterable[Output]]
    ) -> list[Output]:
        """What `work` gives for each row, in order. It gets them from long to short, with no gradient or dropout."""

        def in_parts(waiting: Rows, microbatch: MicrobatchConfig, results: dict[int, Output]) -> None:
            for part in cut(lengths[waiting], cost, microbatch.forward_tokens):
                with self.inferring():
                    results.update(zip(waiting[part].tolist(), work(waiting[part], microbatch), strict=True))

        return self.fill_in(lengths, cost, in_parts)

    def fill_in(
        self, lengths: Rows, cost: Cost, work: Callable[[Rows, MicrobatchConfig, dict[int, Output]], None]
    ) -> list[Output]:
        """`work` gets those of this process's rows that have no result yet, and adds each one's as it has it."""
        self._stop_training()
        sharing = self.sharing_rows()
        count, results = self.process_group.size if sharing else 1, dict[int, Output]()
        own = share(lengths, cost, count)[self.process_group.rank % count]

        def attempt(microbatch: MicrobatchConfig) -> dict[int, Output]:
            work(own[~np.isin(own, list(results))], microbatch, results)
            return results

        everyones = self.together(attempt, lambda: sharing or nullcontext())
        joined = {place: result for found in everyones for place, result in found.items()}
        return [joined[place] for place in range(len(lengths))]

    def _stop_training(self) -> None:
        self.objective.module.eval()

    @contextmanager
    def inferring(self) -> Iterator[None]:
        with torch.no_grad(), self.watched(), self.device.autocast(self.precision):
            yield
