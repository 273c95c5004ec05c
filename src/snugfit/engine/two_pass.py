"""The whole batch's gradient for rows whose losses depend on each other, in the memory of one micro-batch.

A first pass gives every row's output, with no gradient. The loss over them all gives each output's gradient. A second
pass runs each micro-batch again and sends that gradient back. Dropout is keyed, so both passes draw the same masks.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.batching import Rows, cut
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.optim.updater import Updater
from snugfit.runtime.device import upload
from snugfit.utils.rng import RngKey

if TYPE_CHECKING:
    from snugfit.engine.step_runner import StepRunner

_CPU_TOKENS = 1024


@dataclass(frozen=True)
class TwoPassStep:
    """It leaves this process's part of the gradient of the step's mean loss, times `scale`, in the weights."""

    runner: "StepRunner"
    rows: Rows
    seed: int
    step: int
    updater: Updater
    scale: float

    def run(self) -> NDArray[Any]:
        """Return each row's loss."""
        runner = self.runner
        if runner.process_group.size == 1 and (losses := runner.together(self._in_one_pass)[0]) is not None:
            return losses
        found = {slot: output for outputs in runner.together(self._outputs) for slot, output in outputs.items()}
        outputs = torch.from_numpy(np.stack([found[slot] for slot in range(len(self.rows))]))
        return runner.together(partial(self._backward, outputs))[0]

    def _in_one_pass(self, microbatch: MicrobatchConfig) -> NDArray[Any] | None:
        """None unless the step fits whole."""
        if len(self.runner.parts(self.rows, microbatch)[0]) > 1:
            return None
        self.runner.prepare(self.updater, microbatch)
        self.runner.seed(self.seed, self.step)
        with self.runner.watched():
            losses = self.runner.objective.loss(self.rows, self._whole_forward(microbatch))
            self.updater.differentiate(self._scaled(losses))
        return losses.detach().cpu().numpy()

    def _whole_forward(self, microbatch: MicrobatchConfig) -> Tensor:
        """A CPU is faster on rows of like length that fit its cache, though all their activations are kept."""
        objective, is_cut = self.runner.objective, self.runner.device.is_cpu and not self.runner.shard
        parts = cut(objective.lengths[self.rows], objective.cost, _CPU_TOKENS if is_cut else microbatch.tokens)
        outputs = torch.cat([self._forward(slots, microbatch) for slots in parts])
        return outputs[upload(np.concatenate(parts).argsort(), outputs.device)]

    def _outputs(self, microbatch: MicrobatchConfig) -> dict[int, NDArray[Any]]:
        """Of this process's rows, by slot."""
        self.runner.objective.module.train()
        outputs: dict[int, NDArray[Any]] = {}
        for slots, is_real in self._microbatches(microbatch):
            with torch.no_grad(), self.runner.watched():
                found = self._forward(slots, microbatch).cpu().numpy()
            if is_real:
                outputs.update(zip(slots.tolist(), found, strict=True))
        return outputs

    def _backward(self, outputs: Tensor, microbatch: MicrobatchConfig) -> NDArray[Any]:
        runner = self.runner
        runner.prepare(self.updater, microbatch)
        outputs = outputs.to(runner.device.torch, copy=True).requires_grad_()
        losses = runner.objective.loss(self.rows, outputs)
        # The processes' gradients are summed, so only one of them may reach the loss's own weights.
        self._scaled(losses).backward(inputs=[outputs] if runner.data_rank else None)
        assert outputs.grad is not None
        for slots, is_real in self._microbatches(microbatch):
            gradient = outputs.grad[upload(slots, outputs.device)] * float(is_real)
            with runner.watched():
                self.updater.differentiate((self._forward(slots, microbatch) * gradient).sum())
            runner.device.flush()
        return losses.detach().cpu().numpy()

    def _microbatches(self, microbatch: MicrobatchConfig) -> list[tuple[Rows, bool]]:
        """Those that are not real keep a sharded model's processes in step."""
        self.runner.seed(self.seed, self.step)
        parts, idle = self.runner.parts(self.rows, microbatch)
        return [(slots, True) for slots in parts] + [(np.zeros(1, np.int64), False)] * idle

    def _forward(self, slots: Rows, microbatch: MicrobatchConfig) -> Tensor:
        rng_key, options = RngKey(self.seed, self.step, slots), microbatch.options(0.0)
        with self.runner.device.autocast(self.runner.precision):
            return self.runner.objective.forward(self.rows[slots], rng_key, options)[1][: len(slots)].float()

    def _scaled(self, losses: Tensor) -> Tensor:
        return losses.sum() * self.runner.device.number(
            self.updater.loss_factor * self.scale / float(self.runner.objective.weights[self.rows].sum())
        )
