"""Updates on CUDA, where each launch and each wait for the device counts."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from snugfit.optim.updater import Updater
from snugfit.runtime import graphs
from snugfit.runtime.device import is_out_of_memory

log = logging.getLogger(__name__)
# In numbers: each gradient starts where a tensor of its own would.
_ALIGNMENT = 64
_TRIAL_RATE, _TOLERANCE = 1e-2, 1e-3


class FlatUpdater(Updater):
    """The gradients are views of one buffer, which one launch clears, measures or sums among processes.

    It is for fp32 weights that all get a gradient in every step. If it `records`, AdamW's update is a CUDA graph.
    """

    records = False
    _flat: Tensor | None = None
    _norm: float | None = None
    _graph: tuple[graphs.GraphInputs, Callable[[], None]] | None = None

    def allocate(self, offload: bool) -> None:
        """What is there already stays in its place, where graphs look for it."""
        if not self._graph or offload:
            super().allocate(offload)
            if self.records and not offload and self._is_fused_adamw:
                self._record()
        if self._graph:
            self._forget()

    def _drop_state(self) -> None:
        self._graph = None
        super()._drop_state()

    def _allocate_gradients(self) -> None:
        if self._flat is None:
            weights = list(self.parameters.values())
            sizes = [-(-weight.numel() // _ALIGNMENT) * _ALIGNMENT for weight in weights]
            self._flat = weights[0].new_zeros(sum(sizes))
            for weight, part in zip(weights, self._flat.split(sizes), strict=True):
                weight.grad = part[: weight.numel()].view_as(weight)
        self._flat.zero_()

    def clear_gradients(self, *, keep: bool) -> None:
        self._norm = None
        if keep and self._flat is not None:
            self._flat.zero_()
        else:
            self._flat = self._graph = None
            super().clear_gradients(keep=keep)

    def offload(self, offload: bool) -> None:
        if offload:
            self._graph = None
        super().offload(offload)

    def to_host(self, losses: Sequence[Tensor]) -> Sequence[Tensor]:
        """A process that is alone has the whole gradient by now, so the norm comes along in the same copy."""
        if self._flat is None or self.process_group.size > 1:
            return super().to_host(losses)
        joined = torch.cat([*losses, torch.linalg.vector_norm(self._flat)[None]]).cpu()
        self._norm = float(joined[-1])
        return joined[:-1].split([len(some) for some in losses])

    def reduce(self) -> float:
        if self._flat is None:
            return super().reduce()
        norm, self._norm = self._norm, None
        if self.overlap.has_sent:
            self.overlap.finish(self.parameters.values())
        else:
            self.process_group.sum([self._flat])
        return float(torch.linalg.vector_norm(self._flat)) if norm is None else norm

    def update(self, lr: float, gradient_factor: float = 1.0) -> None:
        if not self._graph:
            super().update(lr, gradient_factor)
            return
        numbers, replay = self._graph
        numbers.write(self._numbers(lr, gradient_factor))
        replay()

    @property
    def _is_fused_adamw(self) -> bool:
        return type(self._optimizer) is torch.optim.AdamW and bool(self._optimizer.defaults["fused"])

    def _numbers(self, lr: float, gradient_factor: float) -> dict[str, Any]:
        rates = {str(place): lr * group["factor"] for place, group in enumerate(self._optimizer.param_groups)}
        return {name: np.array(value, np.float32) for name, value in {**rates, "scale": 1 / gradient_factor}.items()}

    def _forget(self) -> None:
        torch._foreach_zero_([tensor for state in self._optimizer.state.values() for tensor in state.values()])
        self.clear_gradients(keep=True)

    def _record(self) -> None:
        assert self._flat is not None
        device = self._flat.device
        try:
            numbers = graphs.GraphInputs(self._numbers(0.0, 1.0), device)
            with graphs.recording_stream(device):
                self._adamw(numbers.tensors)
            self._graph = numbers, graphs.record(lambda: self._adamw(numbers.tensors), device)
            problem = None if (found := self._difference()) <= _TOLERANCE else f"it is off by {found:.1e}"
        except Exception as error:  # A device that this release has not met may fail in any way.
            self._graph = None
            if is_out_of_memory(error):
                raise
            problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        self._forget()
        if problem:
            self._graph, self.records = None, False
            log.warning(
                f"The optimizer step does not run as a CUDA graph ({problem}). The result is the same, only slower."
            )

    @torch.no_grad()
    def _adamw(self, numbers: dict[str, Tensor]) -> None:
        """The optimizer's own step, with the numbers that change as tensors."""
        for place, group in enumerate(self._optimizer.param_groups):
            weights, (first, second) = group["params"], group["betas"]
            means, squares, steps = (
                [self._optimizer.state[weight][key] for weight in weights] for key in ("exp_avg", "exp_avg_sq", "step")
            )
            adamw(
                weights, [weight.grad for weight in weights], means, squares, [], steps, capturable=True, fused=True,
                grad_scale=numbers["scale"], amsgrad=False, beta1=first, beta2=second, lr=numbers[str(place)],
                weight_decay=group["weight_decay"], eps=group["eps"], maximize=False,
            )  # fmt: skip

    @torch.no_grad()
    def _difference(self) -> float:
        """Between replays and AdamW's first step. The weights serve as the gradient, which keeps them meanwhile."""
        groups = [(weight, group) for group in self._optimizer.param_groups for weight in group["params"]]
        weights: list[Tensor] = list(self.parameters.values())
        gradients, errors = self._gradients(), []
        self._forget()
        torch._foreach_copy_(gradients, weights)
        try:
            self.update(_TRIAL_RATE)
            for weight, group in groups:
                was, rate = weight.grad, _TRIAL_RATE * group["factor"]
                step = was.abs().add_(group["eps"]).reciprocal_().add_(group["weight_decay"]).mul_(was).mul_(rate)
                size = step.norm() + 1e-3 * was.norm()  # A small step is lost in the weight's rounding.
                errors.append(step.add_(weight).sub_(was).norm() / size.clamp(min=1e-12))
        finally:
            torch._foreach_copy_(weights, gradients)
        self._forget()
        torch._foreach_copy_(gradients, weights)
        self.update(0.0, 0.5)
        for weight, group in groups:
            mean = self._optimizer.state[weight]["exp_avg"] / (0.5 * (1 - group["betas"][0]))
            errors.append(mean.sub_(weight).norm() / weight.norm().clamp(min=1e-12))
        return float(torch.stack(errors).max())
