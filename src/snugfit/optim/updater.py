"""From a step's gradient to new weights, with the optimizer's state on the device or offloaded."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from snugfit.distributed.process_group import ProcessGroup
from snugfit.optim.optimizers import KINDS, Factors, Projection, parameter_groups
from snugfit.optim.overlap import Overlap
from snugfit.runtime import host
from snugfit.runtime.offload import OffloadStore


def gradient_norm(parameters: Iterable[Tensor]) -> float:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return float(squared_norm(gradients)) ** 0.5 if _on_cpu(gradients) else float(nn.utils.get_total_norm(gradients))


def squared_norm(tensors: Sequence[Tensor]) -> Tensor:
    if not _on_cpu(tensors):
        return nn.utils.get_total_norm(tensors).square()
    # This is several times faster than torch's norm, and sums more exactly.
    return sum((torch.dot(flat, flat).double() for flat in (one.reshape(-1) for one in tensors)), torch.tensor(0.0))


def _on_cpu(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and tensors[0].is_cpu and all(tensor.dtype == torch.float32 for tensor in tensors)


class Updater:
    """Each process has all the weights. An updater that `is_sharded` needs every process for every call.

    If it `stores_parts`, torch.distributed.checkpoint can write the tensors that it has cut. If its processes take
    the mean of their gradients, `loss_factor` makes that the sum.
    """

    is_sharded = False
    stores_parts = False
    loss_factor = 1

    def __init__(
        self,
        module: nn.Module,
        optimizer: str | torch.optim.Optimizer,
        weight_decay: float,
        offload_store: OffloadStore,
        projection: Projection | None = None,
        process_group: ProcessGroup | None = None,
        factors: Factors | None = None,
    ) -> None:
        self.process_group = process_group or ProcessGroup()
        self.parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        if isinstance(optimizer, str):
            groups = parameter_groups(module, weight_decay, factors)
            optimizer = KINDS[optimizer].build(groups, projection or Projection())
        self._optimizer = optimizer
        self._offload_store = offload_store
        self._offloaded_keys: dict[Tensor, set[str]] = {weight: set() for weight in self.parameters.values()}
        self._offloaded = False
        self.overlap = Overlap(self.process_group, {})

    def allocate(self, offload: bool) -> None:
        """Take all the memory that updates need now, through an update that changes nothing."""
        self._drop_state()
        self._offloaded = offload
        self._allocate_gradients()
        self.update(lr=0.0)
        for state in self._optimizer.state.values():
            if "step" in state:
                state["step"] *= 0

    def _allocate_gradients(self) -> None:
        self.clear_gradients(keep=False)
        for weight in self.parameters.values():
            weight.grad = torch.zeros_like(weight)

    def release(self) -> None:
        self._drop_state()
        self.clear_gradients(keep=False)

    def _drop_state(self) -> None:
        self._optimizer.state.clear()
        for keys in self._offloaded_keys.values():
            keys.clear()

    def clear_gradients(self, *, keep: bool) -> None:
        """Zero is not the same as absent: a weight with no gradient is not updated at all."""
        self._optimizer.zero_grad(set_to_none=not keep)

    def offload(self, offload: bool) -> None:
        if offload or self._offloaded:
            self._offloaded = True
            for weight in self.parameters.values():
                (self._stow if offload else self._fetch)(weight)
            self._offloaded = offload

    def sharing_rows(self) -> AbstractContextManager[None] | None:
        """Inside, each process can make forward passes of its own. None if all must make the same ones."""
        return nullcontext()

    def differentiate(self, loss: Tensor) -> None:
        loss.backward()

    def to_host(self, losses: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those of a step's micro-batches, once all have added their gradients."""
        return [some.cpu() for some in losses]

    def reduce(self) -> float:
        """Sum the processes' gradients, and return the norm."""
        self.overlap.finish(self.parameters.values())
        return gradient_norm(self.parameters.values())

    def latest_norm(self, reduced: float) -> float:
        """After an update, the norm of its gradient. `reduced` is what `reduce` said."""
        return reduced

    def update(self, lr: float, gradient_factor: float = 1.0) -> None:
        self._set_rate(lr)
        self._step(gradient_factor)

    def _set_rate(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["factor"]

    def _step(self, gradient_factor: float) -> None:
        if self._optimizer.defaults.get("fused") and next(iter(self.parameters.values())).is_cpu:
            # The fused update divides by this as it reads, which spares a pass over the gradients.
            vars(self._optimizer)["grad_scale"] = (
                None if gradient_factor == 1 else torch.tensor(1 / gradient_factor).float()
            )
        elif gradient_factor != 1:
            torch._foreach_mul_(self._gradients(), gradient_factor)
        groups = self._optimizer.param_groups
        if not self._offloaded:
            self._optimizer.step()
            return
        host.trim()  # The largest weight's state needs the room that the activations have left.
        try:
            for single in [{**group, "params": [weight]} for group in groups for weight in group["params"]]:
                self._optimizer.param_groups = [single]
                self._fetch(single["params"][0])
                self._optimizer.step()
                self._stow(single["params"][0])
        finally:
            self._optimizer.param_groups = groups

    def is_cut(self, tensor: Tensor) -> bool:
        return False

    def whole(self, tensor: Tensor) -> Tensor:
        """From this process's part of a weight."""
        return tensor

    def shape_of(self, target: Tensor) -> torch.Size:
        return target.shape

    def assign(self, target: Tensor, tensor: Tensor) -> None:
        """The inverse of `whole`."""
        target.detach().copy_(tensor)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """One tensor at a time, so that offloaded state is never in memory all at once. Some may be cut."""
        for name, weight in self.parameters.items():
            for key, value in self._optimizer.state[weight].items():
                yield f"{name}/{key}", torch.as_tensor(value)
            for key in sorted(self._offloaded_keys[weight]):
                yield f"{name}/{key}", self._offload_store.get((id(weight), key))

    def restore(self, name: str, tensor: Tensor) -> None:
        owner, _, key = name.rpartition("/")
        weight = self.parameters[owner]
        state = self._optimizer.state[weight]
        if key in self._offloaded_keys[weight]:
            self._offload_store.put((id(weight), key), tensor)
        elif isinstance(state[key], Tensor):
            self.assign(state[key], tensor)
        else:
            state[key] = tensor.item()

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.parameters.values() if weight.grad is not None]

    def _stow(self, weight: Tensor) -> None:
        state = self._optimizer.state[weight]
        for key in [key for key, value in state.items() if isinstance(value, Tensor) and value.dim()]:
            self._offload_store.put((id(weight), key), state[key])
            self._offloaded_keys[weight].add(key)
            del state[key]

    def _fetch(self, weight: Tensor) -> None:
        for key in sorted(self._offloaded_keys[weight]):
            self._optimizer.state[weight][key] = self._offload_store.get((id(weight), key)).to(weight.device)
            self._offloaded_keys[weight].remove(key)
