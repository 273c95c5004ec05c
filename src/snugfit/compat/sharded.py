"""A script's model, sharded while it takes steps and whole whenever the script may look at it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.tensor import DTensor

from snugfit.compat.optimizers import ScriptUpdater
from snugfit.compat.paths import Path, inner_of
from snugfit.distributed.process_group import ProcessGroup
from snugfit.models.layers import own_weights
from snugfit.runtime.device import Device
from snugfit.sharding import meshes
from snugfit.sharding.stored import StoredWeights
from snugfit.speedups.fused import Fused

# A model that takes less of a device's budget is whole there between steps. A larger one waits on the host.
_SHARE_OF_BUDGET = 0.4
_ELEMENT_WISE = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop)


class ShardedScriptUpdater(meshes.MeshUpdater, ScriptUpdater):
    def replace(self, others: Mapping[Tensor, Tensor]) -> None:
        """Give each of these weights' places, and its state, to the other. State that is sharded stays so."""
        self.parameters = {name: others.get(weight, weight) for name, weight in self.parameters.items()}  # type: ignore[misc]
        self._offloaded_keys = {weight: set() for weight in self.parameters.values()}
        for group in self._optimizer.param_groups:
            group["params"][:] = [others.get(weight, weight) for weight in group["params"]]
        for old, new in others.items():
            if state := self._optimizer.state.pop(old, None):
                self._optimizer.state[new] = {key: self._beside(new, value) for key, value in state.items()}

    def _beside(self, weight: Tensor, value: Any) -> Any:
        if not isinstance(weight, DTensor) or type(value) is not Tensor:
            return value
        is_placed = value.dim() or self._optimizer.defaults.get("fused")
        value = meshes.like(weight, value) if value.dim() else value
        return value.to(meshes.local(weight).device) if is_placed else value

    @contextmanager
    def state_gathered(self) -> Iterator[None]:
        """Inside, the leader's optimizer has whole tensors, on the host."""
        states = [state for weight in self.parameters.values() if (state := self._optimizer.state.get(weight))]
        shards = [(state, key, value) for state in states for key, value in state.items() if isinstance(value, DTensor)]
        for state, key, value in shards:
            gathered = meshes.whole(value)
            state[key] = gathered.cpu() if self.process_group.leads else value
        try:
            yield
        finally:
            for state, key, value in shards:
                state[key] = value


@dataclass(frozen=True)
class _Unsharded:
    """What sharding changes in a module. torch has no way to undo that."""

    module: nn.Module
    kind: type
    attributes: set[str]
    hooks: set[int]
    weights: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module) -> "_Unsharded":
        hooks = {key for some in _hooks_of(module) for key in some}
        return cls(module, type(module), set(vars(module)), hooks, dict(module._parameters))

    def restore(self) -> None:
        module = self.module
        module.__class__ = self.kind
        for name in vars(module).keys() - self.attributes:
            if name.startswith(("__composable_api", "_is_fsdp", "_fsdp", "_distribute_module")):
                del vars(module)[name]
        for hooks in _hooks_of(module):
            for key in hooks.keys() - self.hooks:
                if getattr(getattr(hooks[key], "hook", hooks[key]), "__module__", "").startswith("torch.distributed."):
                    del hooks[key]
        module._parameters.update(self.weights)
        _composable_state._module_state_mapping.pop(module, None)


def _hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [hooks for name, hooks in vars(module).items() if name.endswith("_hooks") and isinstance(hooks, dict)]


class ScriptSharding:
    """`way` is fsdp or tensor. Every process must make each call."""

    def __init__(
        self, model: Any, way: str, offload: bool, device: Device, process_group: ProcessGroup, budget: int
    ) -> None:
        self.model, self.way, self.offload, self.device, self.process_group = model, way, offload, device, process_group
        self.fits = all(process_group.gather(_fits(model, device, budget)))
        self.updater: ShardedScriptUpdater | None = None
        self.mesh: meshes.Mesh | None = None
        self._unsharded: list[_Unsharded] = []
        self._originals: dict[Tensor, Tensor] = {}

    def place(self) -> None:
        if self.fits:
            self.model.to(self.device.torch)
        else:
            self._matrices().move_the_rest(self.model, self.device.torch)

    def _matrices(self) -> StoredWeights:
        return StoredWeights(weight for weights in own_weights(self.model).values() for weight in weights)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """For trial passes in each process alone, with the memory of one layer if the model does not fit."""
        self.unshard()
        with (StoredWeights() if self.fits else self._matrices()).standing_in(self.model, self.device.torch):
            yield

    def updater_for(self, model: nn.Module, optimizer: torch.optim.Optimizer, *rest: Any) -> ScriptUpdater | None:
        """None unless the optimizer updates each number by itself."""
        self.updater = ShardedScriptUpdater(model, optimizer, *rest) if type(optimizer) in _ELEMENT_WISE else None
        return self.updater

    def shard(self, path: Path | None, precision: str) -> None:
        """The CPU kernels round their own products, and read fp32 weights."""
        if self.mesh:
            return
        if path and isinstance(path.network, Fused):
            path.network.copies.forget()
        precision = "fp32" if path and path.has_cpu_kernels else precision
        model, given = self.model, (StoredWeights(), self.device, self.process_group)
        self._unsharded, before = [*map(_Unsharded.of, model.modules())], dict(model.named_parameters())
        if self.way == "tensor":
            self.mesh = meshes.by_tensor(inner_of(model), *given)
        else:
            self.mesh = meshes.fully(inner_of(model), *given, precision, self.offload)
            # Else `generate` would wait for the other processes, which have other rows.
            vars(inner_of(model)).pop("_is_fsdp_managed_module", None)
        self._originals = {new: before[name] for name, new in model.named_parameters() if new is not before[name]}
        for original in self._originals.values():
            original.data, original.grad = original.new_zeros(()).expand(original.shape), None
        if self.updater:
            self.updater.mesh = self.mesh
            self.updater.replace({original: new for new, original in self._originals.items()})
        self.device.release()

    def unshard(self) -> None:
        """The script gets its own modules and parameters back."""
        if not self.mesh:
            return
        for shard, original in self._originals.items():
            shard.grad = None
            original.data = meshes.whole(shard).to(self.device.torch if self.fits else "cpu")
            original.requires_grad_(shard.requires_grad)
        for unsharded in self._unsharded:
            unsharded.restore()
        if self.updater:
            self.updater.replace(self._originals)
            self.updater.mesh = meshes.Mesh()
        self.mesh, self._unsharded, self._originals = None, [], {}
        self.device.release()


def _fits(model: nn.Module, device: Device, budget: int) -> bool:
    return device.is_cpu or sum(weight.nbytes for weight in model.parameters()) <= _SHARE_OF_BUDGET * budget
