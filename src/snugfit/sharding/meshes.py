"""FSDP2 and tensor parallelism. Both make the layers' matrices DTensors, and leave all other weights whole."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError
from snugfit.models.layers import own_weights, through_hooks
from snugfit.models.source import Model
from snugfit.optim.updater import Updater, squared_norm
from snugfit.runtime.device import DTYPES, Device
from snugfit.sharding.stored import StoredWeights
from snugfit.sharding.turns import taking_turns

_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
# Such a module is whole in each process, but sees only that process's heads.
_PARTIAL = "replicated_with_grad_allreduce"


@dataclass(frozen=True)
class Mesh:
    """FSDP gathers the `layers`. Every process has the whole gradient of a `repeated` weight, and not a term of it."""

    layers: Sequence[nn.Module] = ()
    repeated: Collection[Tensor] = field(default_factory=set)

    def sharing_rows(self, process_group: ProcessGroup) -> AbstractContextManager[None] | None:
        return taking_turns(self.layers, process_group) if self.layers else None


class MeshUpdater(Updater):
    """The gradients of the whole weights are summed here."""

    is_sharded = True
    stores_parts = True
    mesh = Mesh()

    def offload(self, offload: bool) -> None:
        """That is settled when the model is sharded."""

    def allocate(self, offload: bool) -> None:
        super().allocate(offload=False)

    def sharing_rows(self) -> AbstractContextManager[None] | None:
        return self.mesh.sharing_rows(self.process_group)

    def clear_gradients(self, *, keep: bool) -> None:
        """A reduce-scatter's output becomes the gradient of a shard that has none, with no addition."""
        for weight in self.parameters.values():
            is_kept = keep and weight.requires_grad and not isinstance(weight, DTensor)
            if is_kept and weight.grad is not None:
                weight.grad.zero_()
            else:
                weight.grad = torch.zeros_like(weight) if is_kept else None

    def reduce(self) -> float:
        """The shards' squared norms travel with the whole gradients, and the host waits once."""
        gradients = self._gradients()
        plain = [gradient for gradient in gradients if not isinstance(gradient, DTensor)]
        copied = [self.whole(one) for one in gradients if isinstance(one, DTensor) and not self.is_cut(one)]
        device = plain[0].device if plain else gradients[0].device_mesh.device_type  # type: ignore[attr-defined]
        cut = squared_norm([local(gradient) for gradient in gradients if self.is_cut(gradient)]).to(device).float()
        self.process_group.sum([*plain, cut])
        # Their mean keeps the copies from drifting apart.
        if repeated := [weight.grad for weight in self.mesh.repeated if weight.grad is not None]:
            torch._foreach_div_(repeated, self.process_group.size)
        return float(cut + squared_norm(plain + copied).to(cut)) ** 0.5

    def _step(self, gradient_factor: float) -> None:
        """A kernel for many tensors at once does not take a mixture of DTensors and plain ones."""
        if gradient_factor != 1:
            torch._foreach_mul_([*map(local, self._gradients())], gradient_factor)
        groups = self._optimizer.param_groups
        self._optimizer.param_groups = [
            group | {"params": weights}
            for group in groups
            for is_cut in (True, False)
            if (weights := [weight for weight in group["params"] if isinstance(weight, DTensor) == is_cut])
        ]
        try:
            self._optimizer.step()
        finally:
            self._optimizer.param_groups = groups

    def is_cut(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor) and tensor.placements[0].is_shard()

    def whole(self, tensor: Tensor) -> Tensor:
        return whole(tensor)

    def assign(self, target: Tensor, tensor: Tensor) -> None:
        super().assign(target, like(target, tensor))


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """Every process must ask."""
    if isinstance(tensor, DTensor):
        part: Any = tensor.detach().to(tensor.device_mesh.device_type)
        return part.full_tensor()
    return tensor


def like(target: Tensor, tensor: Tensor) -> Tensor:
    """This process's part of a whole tensor, cut as `target` is."""
    if isinstance(target, DTensor):
        return distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
    return tensor


def fully(
    model: Model, stored: StoredWeights, device: Device, process_group: ProcessGroup, precision: str, offload: bool
) -> Mesh:
    """The matrices are gathered in the `precision` of the passes, and their gradients summed in fp32.

    The whole weights let a fused layer end with the next one's norm, and an encoder run without its decoder.
    """
    layers, half = own_weights(model), None if precision == "fp32" else DTYPES[precision]
    others = set(model.parameters()) - {weight for weights in layers.values() for weight in weights}
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.kind, (process_group.size,)),
        "offload_policy": CPUOffloadPolicy(pin_memory=not device.is_cpu) if offload else OffloadPolicy(),
        "mp_policy": MixedPrecisionPolicy(half, torch.float32, cast_forward_inputs=False),
        "ignored_params": others,
    }
    for layer, weights in layers.items():
        for weight in weights:
            stored.put_back(weight, process_group.rank, process_group.size)
        sharded: Any = fully_shard(layer, **options)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        for weight in weights:
            weight.data = weight.new_zeros(()).expand(weight.shape)  # FSDP has made new parameters.
    fully_shard(model, **options)
    through_hooks(model, lambda: None)  # FSDP takes the first module that is called as its root.
    return Mesh(list(layers))


def by_tensor(model: Model, stored: StoredWeights, device: Device, process_group: ProcessGroup) -> Mesh:
    mesh, summed = init_device_mesh(device.kind, (process_group.size,)), set[Tensor]()
    for module, style in tensor_plan(model, process_group.size).items():
        if style == _PARTIAL:
            summed.update(module.parameters())
            continue
        for weight in module.parameters():
            stored.put_back(weight)
        parallelize_module(module, mesh, _STYLES[style](), src_data_rank=None)
    others = {weight for weight in model.parameters() if not isinstance(weight, DTensor)}
    for weight in others:
        stored.put_back(weight)
        weight.data = weight.data.to(device.torch)
    return Mesh(repeated=others - summed)


def tensor_plan(model: Model, processes: int) -> dict[nn.Module, str]:
    """The part of the model's own plan that is about its layers."""
    config = model.config.get_text_config()
    plan = {pattern: style for pattern, style in (config.base_model_tp_plan or {}).items() if "*" in pattern}
    if not plan or set(plan.values()) - {*_STYLES, _PARTIAL}:
        raise SettingsError(
            f"{config.model_type} has no plan for tensor parallelism with only row-wise and column-wise layers. Give "
            "--shard fsdp."
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % processes:
        raise SettingsError(
            f"The model's {heads} key/value heads cannot be split evenly among {processes} processes. Give --shard "
            "fsdp."
        )
    modules = model.base_model.named_modules()
    return {module: style for name, module in modules for pattern, style in plan.items() if fnmatch(name, pattern)}
