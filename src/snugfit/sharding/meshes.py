"""FSDP2 and tensor parallelism. Both make the layers' weights DTensors, and leave the embeddings and the head whole."""

from collections.abc import Collection
from fnmatch import fnmatch
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from snugfit.config import Execution, Recipe
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError
from snugfit.models.adapters import rate_factors
from snugfit.models.layers import stacks
from snugfit.models.source import Model
from snugfit.optim.updater import Updater
from snugfit.runtime.device import Device
from snugfit.runtime.offload import HostOffloadStore

_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
# Such a module is whole in each process, but sees only that process's heads.
_PARTIAL = "replicated_with_grad_allreduce"


class MeshUpdater(Updater):
    """The gradients of the `whole` weights are summed here. Then each gradient is multiplied by its `factors` entry."""

    is_sharded = True
    stores_parts = True

    def __init__(self, model: Model, recipe: Recipe, process_group: ProcessGroup, factors: dict[Tensor, float]) -> None:
        rates = rate_factors(model, recipe)
        super().__init__(
            model, recipe.optimizer, recipe.weight_decay, HostOffloadStore(), process_group=process_group, factors=rates
        )
        self._factors = factors
        # Kernels for many tensors at once do not take a mixture of DTensors and plain ones.
        for options in (self._optimizer.defaults, *self._optimizer.param_groups):
            options.update(fused=False, foreach=False)

    def offload(self, offload: bool) -> None:
        """That is settled when the model is sharded."""

    def allocate(self, offload: bool) -> None:
        super().allocate(offload=False)

    def reduce(self) -> float:
        gradients = {weight: weight.grad for weight in self.parameters.values() if weight.grad is not None}
        self.process_group.sum([gradient for gradient in gradients.values() if not isinstance(gradient, DTensor)])
        for weight in gradients.keys() & self._factors.keys():
            gradients[weight].mul_(self._factors[weight])
        parts = [gradient.to_local() for gradient in gradients.values() if self.is_cut(gradient)]  # type: ignore[attr-defined]
        others = [self.whole(gradient) for gradient in gradients.values() if not self.is_cut(gradient)]
        squares = [sum(float(gradient.norm()) ** 2 for gradient in some) for some in (parts, others)]
        return (sum(self.process_group.gather(squares[0])) + self.process_group.tell(squares[1])) ** 0.5

    def update(self, lr: float, gradient_factor: float = 1.0) -> None:
        for gradient in self._gradients() if gradient_factor != 1 else ():
            gradient.mul_(gradient_factor)
        super().update(lr)

    def is_cut(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor) and tensor.placements[0].is_shard()

    def whole(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            part: Any = tensor.detach().to(tensor.device_mesh.device_type)
            return part.full_tensor()
        return tensor

    def assign(self, target: Tensor, tensor: Tensor) -> None:
        if isinstance(target, DTensor):
            tensor = distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
        super().assign(target, tensor)


def fully(model: Model, recipe: Recipe, execution: Execution, device: Device, process_group: ProcessGroup) -> Updater:
    """The whole weights let an encoder run without its decoder, as it does before generation."""
    layers = [layer for stack in stacks(model) for layer in stack]
    whole = set(model.parameters()) - {weight for layer in layers for weight in layer.parameters()}
    _move(whole, device)
    policy = CPUOffloadPolicy(pin_memory=not device.is_cpu) if execution.offload else OffloadPolicy()
    options: dict[str, Any] = {"mesh": init_device_mesh(device.kind, (process_group.size,)), "offload_policy": policy}
    for layer in layers:
        fully_shard(layer, **options)
    fully_shard(model, ignored_params=whole, **options)
    # FSDP takes the mean over the processes.
    return MeshUpdater(model, recipe, process_group, dict.fromkeys(set(model.parameters()) - whole, process_group.size))


def by_tensor(
    model: Model, recipe: Recipe, execution: Execution, device: Device, process_group: ProcessGroup
) -> Updater:
    plan, mesh, summed = (
        tensor_plan(model, process_group.size),
        init_device_mesh(device.kind, (process_group.size,)),
        set[Tensor](),
    )
    for module, style in plan.items():
        if style == _PARTIAL:
            summed.update(module.parameters())
        else:
            parallelize_module(module, mesh, _STYLES[style](), src_data_rank=None)
    whole = {weight for weight in model.parameters() if not isinstance(weight, DTensor)}
    _move([*whole, *model.buffers()], device)
    # Each process has the gradient of a whole weight already. Their mean keeps the copies from drifting apart.
    return MeshUpdater(model, recipe, process_group, dict.fromkeys(whole - summed, 1 / process_group.size))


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


def _move(tensors: Collection[Tensor], device: Device) -> None:
    for tensor in tensors:
        tensor.data = tensor.data.to(device.torch, copy=True)
