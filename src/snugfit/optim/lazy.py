"""Updates on XLA, where a number that changes must be a tensor, or each step would compile anew."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.distributed.process_group import ProcessGroup
from snugfit.optim.optimizers import Factors
from snugfit.optim.updater import Updater
from snugfit.runtime.device import Device
from snugfit.runtime.offload import HostOffloadStore


class LazyUpdater(Updater):
    """A step is one graph for each micro-batch, one for the norm, and one that updates and clears the gradients."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: str,
        weight_decay: float,
        device: Device,
        process_group: ProcessGroup,
        factors: Factors,
    ) -> None:
        super().__init__(
            module, optimizer, weight_decay, HostOffloadStore(), process_group=process_group, factors=factors
        )
        self._device, self._is_adam, self._is_clear = device, optimizer == "adamw", False

    def offload(self, offload: bool) -> None:
        """Its state stays on the device."""

    def allocate(self, offload: bool) -> None:
        """Zeros that come from the host need no graph."""
        for weight in self.parameters.values():
            weight.grad = self._zeros(weight)
            if self._is_adam:
                moments = {"exp_avg": self._zeros(weight), "exp_avg_sq": self._zeros(weight)}
                self._optimizer.state[weight] = {"step": torch.zeros(()), **moments}
        self._is_clear = True

    def _zeros(self, weight: Tensor) -> Tensor:
        return torch.zeros(weight.shape, dtype=weight.dtype).to(weight.device)

    def clear_gradients(self, *, keep: bool) -> None:
        if not (keep and self._is_clear):
            super().clear_gradients(keep=keep)
        self._is_clear = False
        self._device.flush()

    def reduce(self) -> float:
        gradients = self._gradients()
        if 1 < self.process_group.size == import_module("torch_xla.runtime").world_size():
            import_module("torch_xla.core.xla_model").all_reduce("sum", gradients)
        elif self.process_group.size > 1:  # XLA's CPU back end joins no processes.
            self.process_group.sum(copies := [gradient.cpu() for gradient in gradients])
            for gradient, copy in zip(gradients, copies, strict=True):
                gradient.copy_(copy)
        square = torch.stack([gradient.square().sum() for gradient in gradients]).sum()
        self._device.flush()
        return float(square.cpu()) ** 0.5

    @torch.no_grad()
    def update(self, lr: float, gradient_factor: float = 1.0) -> None:
        """torch's optimizers read the rate back to the host, or divide by it. The state is laid out as theirs is."""
        number, is_adam = cache(self._device.number), self._is_adam
        factor = self._device.number(gradient_factor)
        for group in self._optimizer.param_groups:
            rate = self._device.number(lr * group["factor"])
            for weight in group["params"]:
                direction = self._adam(weight, weight.grad * factor, group, number) if is_adam else weight.grad * factor
                weight.sub_(rate * (direction + group["weight_decay"] * weight))
        super().clear_gradients(keep=True)
        self._is_clear = True
        self._device.flush()

    def _adam(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], number: Callable[[float], Any]) -> Tensor:
        state, (first, second) = self._optimizer.state[weight], group["betas"]
        step = int(state["step"].add_(1))
        mean = state["exp_avg"].mul_(first).add_(gradient * (1 - first)) / number(1 - first**step)
        square = state["exp_avg_sq"].mul_(second).add_(gradient.square() * (1 - second)) / number(1 - second**step)
        return mean / (square.sqrt() + group["eps"])
