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

_VARIANTS = ("amsgrad", "maximize", "momentum")


def is_spelt_out(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `LazySteps` has its arithmetic. Any other takes its own steps."""
    varies = any(group.get(name) for group in optimizer.param_groups for name in _VARIANTS)
    return type(optimizer) in (torch.optim.AdamW, torch.optim.SGD) and not varies


def _joins_cores(device: Device, size: int) -> bool:
    """XLA's CPU back end cannot add up the tensors of its processes, nor of its threads."""
    runtime = import_module("torch_xla.runtime") if device.kind == "xla" else None
    return bool(runtime and runtime.device_type() != "CPU" and runtime.world_size() == size)


class LazySteps(Updater):
    """A step is one graph for each micro-batch, one for the norm, and one that updates and clears the gradients."""

    device: Device
    _is_clear = False

    def offload(self, offload: bool) -> None:
        """Its state stays on the device."""

    def allocate(self, offload: bool) -> None:
        """Zeros that come from the host need no graph."""
        for weight in self.parameters.values():
            weight.grad = _zeros(weight)
            if isinstance(self._optimizer, torch.optim.AdamW):
                self._optimizer.state[weight] = _moments(weight)
        self._is_clear = True

    def clear_gradients(self, *, keep: bool) -> None:
        if not (keep and self._is_clear):
            super().clear_gradients(keep=keep)
        self._is_clear = False
        self.device.flush()

    def reduce(self) -> float:
        gradients = self._gradients()
        if self.process_group.size > 1 and _joins_cores(self.device, self.process_group.size):
            import_module("torch_xla.core.xla_model").all_reduce("sum", gradients)
        elif self.process_group.size > 1:
            self.process_group.sum(copies := [gradient.cpu() for gradient in gradients])
            for gradient, copy in zip(gradients, copies, strict=True):
                gradient.copy_(copy)
        square = torch.stack([gradient.square().sum() for gradient in gradients]).sum()
        self.device.flush()
        return float(square.cpu()) ** 0.5

    def _step(self, gradient_factor: float) -> None:
        if is_spelt_out(self._optimizer):
            self._spelt_out(self.device.number(gradient_factor))
        else:
            super()._step(gradient_factor)
        super().clear_gradients(keep=True)
        self._is_clear = True
        self.device.flush()

    @torch.no_grad()
    def _spelt_out(self, factor: Any) -> None:
        """torch's optimizers read the rate back to the host, or divide by it. The state is laid out as theirs is."""
        number, is_adam = cache(self.device.number), isinstance(self._optimizer, torch.optim.AdamW)
        for group in self._optimizer.param_groups:
            rate = self.device.number(float(group["lr"]))
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                direction = self._adam(weight, weight.grad * factor, group, number) if is_adam else weight.grad * factor
                weight.sub_(rate * (direction + group["weight_decay"] * weight))
        vars(self._optimizer)["_opt_called"] = True  # Or a scheduler would warn that it has not been.

    def _adam(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], number: Callable[[float], Any]) -> Tensor:
        state, (first, second) = self._optimizer.state[weight], group["betas"]
        state.update({} if state else _moments(weight))
        step = int(state["step"].add_(1))
        mean = state["exp_avg"].mul_(first).add_(gradient * (1 - first)) / number(1 - first**step)
        square = state["exp_avg_sq"].mul_(second).add_(gradient.square() * (1 - second)) / number(1 - second**step)
        return mean / (square.sqrt() + group["eps"])


def _zeros(weight: Tensor) -> Tensor:
    return torch.zeros(weight.shape, dtype=weight.dtype).to(weight.device)


def _moments(weight: Tensor) -> dict[str, Tensor]:
    return {"step": torch.zeros(()), "exp_avg": _zeros(weight), "exp_avg_sq": _zeros(weight)}


class LazyUpdater(LazySteps):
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
        self.device = device
