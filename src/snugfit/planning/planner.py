"""Choose the fastest configuration that fits the budget, and the configurations to fall back on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from snugfit.config import Execution
from snugfit.config.values import show_size
from snugfit.engine.fallback import MicrobatchConfig, OomFallback
from snugfit.errors import BudgetError
from snugfit.planning.memory import MIB, MemoryFootprint
from snugfit.runtime.device import Device
from snugfit.runtime.watchdog import MemoryWatchdog

# The process's own size differs a little from one start to the next.
_JITTER = 12 * MIB


@dataclass(frozen=True)
class _Pace:
    """In the time of so many tokens: the fixed cost of a micro-batch, and of a step's offloading."""

    best_size: int
    per_micro_batch: int
    per_offload: int


_CPU, _ACCELERATOR = _Pace(1024, 50, 300), _Pace(32_768, 4000, 25_000)
# Few of its tokens have a target, and each micro-batch reads the vocabulary's and the decoder's weights for those few.
_CPU_WRITER = _Pace(4096, 50, 300)
# In best sizes. Past this, sparing a step its second pass is not worth the memory.
_MOST_WHOLE = 10


@dataclass(frozen=True)
class MemoryPlan:
    """The first of the `microbatches` is the planned one. If nothing fits the budget, it needs the least."""

    microbatches: list[MicrobatchConfig]
    footprint: MemoryFootprint
    budget: int
    device: Device
    leeway: int = 0

    @property
    def fits(self) -> bool:
        return self.footprint.peak <= self.budget + self.leeway

    @property
    def least(self) -> int:
        return self.footprint.peak + _JITTER

    def fallback(self) -> OomFallback:
        return OomFallback(self.microbatches, self.device)

    def watchdog(self) -> MemoryWatchdog | None:
        """It lets the heap grow a little past the plan, since memory that is handed back has to be faulted in again.

        Its other lines are under the budget by what a pass may allocate between two looks: at worst, and as a rule.
        """
        if not self.device.is_cpu:
            return None
        usual = min(12 * MIB + self.footprint.activations / 16, 256 * MIB)
        return MemoryWatchdog(
            1.05 * self.footprint.peak - usual, self.budget - usual - self.footprint.burst, self.budget - usual
        )

    def refusal(self, what: str, changes: Sequence[tuple[str, "MemoryPlan"]] = ()) -> BudgetError:
        least = show_size(self.least)
        lines = [f"{what} cannot fit in {show_size(self.budget)} of memory. The least that works is --memory {least}."]
        if better := [
            (change, memory_plan) for change, memory_plan in changes if memory_plan.least < 0.99 * self.least
        ]:
            lines.append("These settings need less memory, but change the trained model:")
            lines += [
                f"  {change}: {show_size(memory_plan.least)}{', which fits' * memory_plan.fits}"
                for change, memory_plan in better
            ]
        elif changes:
            lines.append("Neither --lora, a lower --max-length nor another --optimizer would save memory here.")
        return BudgetError("\n".join([*lines, "A smaller --model needs less memory."]), self.least)


@dataclass(frozen=True)
class Planner:
    """`step_cost` is that of the largest step, uncut. A step that cannot be split is never cut.

    An objective whose cost is not in tokens is a module of the user's, with no layers that snugfit could checkpoint.
    A model that `gains_from_size` takes larger micro-batches on a CPU.
    Micro-batches of `graphs_up_to` so many tokens are replayed as CUDA graphs, if there is room for their pool.
    A step that `gains_from_whole` has rows that depend on each other, so cutting it costs a second forward pass.
    Each micro-batch computes a prefix of `shared` tokens anew, so it pays to make it larger.
    """

    footprint: Callable[[MicrobatchConfig], MemoryFootprint]
    step_cost: float
    device: Device
    budget: int
    splittable: bool = True
    counts_tokens: bool = True
    gains_from_size: bool = False
    graphs_up_to: float = 0
    gains_from_whole: bool = False
    shared: float = 0

    def memory_plan(self, execution: Execution) -> MemoryPlan:
        """What `execution` sets is kept for the planned configuration. Those under it may use anything."""
        candidates = sorted(self._candidates(execution.micro_tokens), key=self._time)
        allowed = [
            microbatch
            for microbatch in candidates
            if (execution.micro_tokens in (None, microbatch.tokens) or not self.splittable)
            and execution.recompute in (None, microbatch.recompute)
            and execution.offload in (None, microbatch.offload)
        ]
        least = min(allowed, key=lambda microbatch: self.footprint(microbatch).peak)
        microbatches = [
            next((microbatch for microbatch in allowed if self.footprint(microbatch).peak <= self.budget), least)
        ]
        for microbatch in candidates:
            if self._saves_enough(microbatches[-1], microbatch):
                microbatches.append(microbatch)
        if microbatches[-1] != candidates[-1]:
            microbatches.append(candidates[-1])
        recorded = replace(microbatches[0], graphs=True)
        if recorded.tokens <= self.graphs_up_to and self.footprint(recorded).peak <= self.budget:
            microbatches.insert(0, recorded)
        return MemoryPlan(microbatches, self.footprint(microbatches[0]), self.budget, self.device)

    def resume(self, execution: Execution, lower: bool) -> MemoryPlan | None:
        """The stored configuration, or the one under it. None if this machine has no room for it."""
        microbatches = self.memory_plan(execution).microbatches
        microbatches = (microbatches[1 + microbatches[0].graphs :] or microbatches) if lower else microbatches
        memory_plan = MemoryPlan(
            microbatches, self.footprint(microbatches[0]), self.budget, self.device, leeway=_JITTER
        )
        return memory_plan if memory_plan.fits else None

    def _saves_enough(self, above: MicrobatchConfig, microbatch: MicrobatchConfig) -> bool:
        before = self.footprint(above)
        return before.working - self.footprint(microbatch).working > 0.2 * before.activations

    @property
    def _pace(self) -> _Pace:
        pace = (_CPU_WRITER if self.gains_from_size else _CPU) if self.device.is_cpu else _ACCELERATOR
        return _Pace(pace.best_size + int(2 * self.shared), pace.per_micro_batch + int(self.shared), pace.per_offload)

    def _candidates(self, largest: int | None) -> list[MicrobatchConfig]:
        whole = math.ceil(self.step_cost)
        # A step just over the best size stays whole, or a few rows would pay for a pass of their own.
        stays_whole = whole <= 1.5 * self._pace.best_size or not self.counts_tokens
        sizes = [largest or (whole if stays_whole else self._pace.best_size)]
        while sizes[-1] > 1:
            sizes.append(sizes[-1] * 3 // 4 if sizes[-1] > 32 else sizes[-1] // 4 or 1)
        # A later epoch's steps may be a little larger.
        if self.gains_from_whole and not largest and sizes[0] < whole <= _MOST_WHOLE * self._pace.best_size:
            sizes.insert(0, math.ceil(1.1 * whole))
        largest_forward = int(1.5 * self._pace.best_size) if self.gains_from_whole else math.inf
        # With no backward pass a token takes far less memory, which only an accelerator turns into speed.
        stretch = 1 if self.device.is_cpu or not self.counts_tokens else 3
        return [
            MicrobatchConfig(size, int(min(size, largest_forward)) * (1 if recompute else stretch), recompute, offload)
            for size, recompute, offload in product(
                sizes if self.splittable else [whole], [False, True][: 1 + self.counts_tokens], [False, True]
            )
        ]

    def _time(self, microbatch: MicrobatchConfig) -> float:
        passes = (1 + self._pace.per_micro_batch / microbatch.tokens) * (4 / 3 if microbatch.recompute else 1)
        if self.gains_from_whole:  # Just under what recomputing costs, which takes more memory.
            passes *= 1.25 if microbatch.tokens < self.step_cost else 1
        return passes + microbatch.offload * self._pace.per_offload / self.step_cost


def fit_inference(
    footprint: Callable[[float], MemoryFootprint], device: Device, budget: int, tokens: int | None, stretch: int = 1
) -> MemoryPlan:
    """`footprint` takes a micro-batch's cost."""
    top = tokens or (_CPU if device.is_cpu else _ACCELERATOR).best_size * stretch
    while top > 1 and footprint(top).peak > budget:
        top = top * 3 // 4
    microbatches = halvings(top)
    return MemoryPlan(microbatches, footprint(microbatches[0].tokens), budget, device)


def halvings(top: int) -> list[MicrobatchConfig]:
    return [MicrobatchConfig(top >> times, top >> times) for times in range(top.bit_length())]
