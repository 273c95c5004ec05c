"""The `*_layerwise` optimizers: a weight is updated during the backward pass, and its gradient is freed at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.compat.optimizers import ScriptUpdater
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import TrainingError
from snugfit.optim.layerwise import backward_by_weight
from snugfit.optim.updater import Updater, gradient_norm
from snugfit.planning.memory import MemoryFootprint
from snugfit.planning.planner import MemoryPlan
from snugfit.runtime.device import is_out_of_memory


@dataclass(frozen=True)
class OnePass(MicrobatchConfig):
    """A step that is not split. It holds as many logits at once as a micro-batch of `forward_tokens` would."""

    @property
    def chunk(self) -> int:
        return MicrobatchConfig(self.forward_tokens, 0).chunk

    def __str__(self) -> str:
        return "one pass" + ", with gradient checkpointing" * self.recompute


def in_one_pass(
    split: MemoryPlan,
    footprint: Callable[[MicrobatchConfig], MemoryFootprint],
    cost: float,
    held: float,
    recompute: bool,
) -> MemoryPlan | None:
    """For steps of this cost, with `held` bytes of gradients at a time, if that fits. It falls back on `split`."""
    usual = split.microbatches[0].tokens
    for recomputes in [True] if recompute else [False, True]:
        whole = footprint(OnePass(math.ceil(cost), usual, recomputes))
        whole = replace(whole, gradients=min(held, whole.gradients))
        if whole.peak <= split.budget:
            passes = [OnePass(2**31, usual, one) for one in sorted({recomputes, True})]
            return replace(split, microbatches=[*passes, *split.microbatches], footprint=whole)
    return None


class LayerwiseUpdater(ScriptUpdater):
    """It never clips. So where a step is split, and it must wait for whole gradients, the weights are the same."""

    during_backward = False
    _keeps = False
    _norms: dict[Tensor, Any]

    def clear_gradients(self, *, keep: bool) -> None:
        """With no gradient to add to, the kernels leave each one to autograd, which knows when it is complete."""
        self._keeps, self._norms = keep, {}
        super().clear_gradients(keep=keep and not self.during_backward)

    def differentiate(self, loss: Tensor) -> None:
        if not self.during_backward:
            super().differentiate(loss)
            return
        groups = {weight: group for group in self._optimizer.param_groups for weight in group["params"]}
        try:
            backward_by_weight(loss, groups, lambda weight: self._update_one(weight, groups[weight]))
            for weight in [weight for weight in groups if weight.requires_grad and weight not in self._norms]:
                if self._keeps and weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
                self._update_one(weight, groups[weight])
        except (RuntimeError, MemoryError) as error:
            if not (self._norms and is_out_of_memory(error)):
                raise
            raise TrainingError(
                "Out of memory after some layers were updated, so the step cannot be tried again. Resume from a "
                "checkpoint with gradient_checkpointing=True, or with an optim whose name has no _layerwise."
            ) from None

    def _update_one(self, weight: Tensor, group: dict[str, Any]) -> None:
        if weight.grad is None:
            return
        self._norms[weight] = gradient_norm([weight]) if weight.is_cpu else weight.grad.norm()
        groups, self._optimizer.param_groups = self._optimizer.param_groups, [group | {"params": [weight]}]
        try:
            with torch.autocast(weight.device.type, enabled=False):
                self._optimizer.step()
        finally:
            self._optimizer.param_groups, weight.grad = groups, None

    def reduce(self) -> float:
        if not self.during_backward:
            return super().reduce()
        return float(np.linalg.norm([*map(float, self._norms.values()), gradient_norm(self.parameters.values())]))

    def _step(self, gradient_factor: float) -> None:
        if not self.during_backward:
            super()._step(1.0)


class LayerwiseRunner(StepRunner):
    def prepare(self, updater: Updater, microbatch: MicrobatchConfig) -> None:
        assert isinstance(updater, LayerwiseUpdater)
        parts = self.parts(np.arange(len(self.objective.lengths)), microbatch)[0]
        updater.during_backward = len(parts) == 1 and not microbatch.offload
        super().prepare(updater, microbatch)
