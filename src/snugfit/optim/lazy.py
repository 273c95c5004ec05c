"""Updates on XLA, where a number that changes must be a tensor, or each step would compile anew."""

from importlib import import_module

import torch
from torch import Tensor, nn

from snugfit.optim.updater import Updater
from snugfit.runtime.device import Device
from snugfit.runtime.shelf import HostShelf
from snugfit.runtime.team import Team


class LazyUpdater(Updater):
    """A step is one graph for each micro-batch, one for the norm, and one that updates and clears the gradients."""

    def __init__(self, module: nn.Module, optimizer: str, weight_decay: float, device: Device, team: Team) -> None:
        super().__init__(module, optimizer, weight_decay, HostShelf(), team=team)
        self._device, self._is_clear = device, False
        for options in (self._optimizer.defaults, *self._optimizer.param_groups):
            options.update(fused=False, foreach=False, capturable=True)

    def offload(self, offload: bool) -> None:
        """Its state stays on the device."""

    def allocate(self, offload: bool) -> None:
        super().allocate(offload=False)
        self._device.flush()

    def clear_gradients(self, *, keep: bool) -> None:
        if not (keep and self._is_clear):
            super().clear_gradients(keep=keep)
        self._is_clear = False
        self._device.flush()

    def reduce(self) -> float:
        gradients = self._gradients()
        if 1 < self.team.size == import_module("torch_xla.runtime").world_size():
            import_module("torch_xla.core.xla_model").all_reduce("sum", gradients)
        elif self.team.size > 1:  # XLA's CPU back end joins no processes.
            self.team.sum(copies := [gradient.cpu() for gradient in gradients])
            for gradient, copy in zip(gradients, copies, strict=True):
                gradient.copy_(copy)
        square = torch.stack([gradient.square().sum() for gradient in gradients]).sum()
        self._device.flush()
        return float(square.cpu()) ** 0.5

    def update(self, lr: float, gradient_factor: float = 1.0) -> None:
        rate, factor = map(self._device.number, (lr, gradient_factor))
        for gradient in self._gradients():
            gradient.mul_(factor)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
            for weight in group["params"] if isinstance(self._optimizer, torch.optim.SGD) else ():
                # torch's own reads the rate back to the host.
                weight.detach().sub_(rate * (weight.grad + group["weight_decay"] * weight.detach()))
        if not isinstance(self._optimizer, torch.optim.SGD):
            self._optimizer.step()
        super().clear_gradients(keep=True)
        self._is_clear = True
        self._device.flush()

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.parameters.values() if weight.grad is not None]
