"""A model, its gradients or its optimizer state, cut up among processes. Each way is an `Updater`."""

from snugfit.config import Execution, Recipe
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError
from snugfit.models.adapters import rate_factors
from snugfit.models.source import Model
from snugfit.optim.updater import Updater
from snugfit.runtime.device import Device
from snugfit.runtime.offload import HostOffloadStore
from snugfit.sharding.stored import StoredWeights

OPTIMIZERS = ("adamw", "sgd")


def way_of(execution: Execution) -> str | None:
    return None if execution.shard == "none" else execution.shard


def shard(
    model: Model, stored: StoredWeights, recipe: Recipe, execution: Execution, device: Device,
    process_group: ProcessGroup, precision: str,
) -> Updater:  # fmt: skip
    """All but the `stored` weights are on the device. `precision` is that of the passes' autocast."""
    if str(execution.shard).startswith("zero"):
        from snugfit.sharding.zero import ZeroUpdater

        return ZeroUpdater(model, stored, recipe, execution, device, process_group)
    from snugfit.sharding import meshes

    if execution.shard == "tensor":
        mesh = meshes.by_tensor(model, stored, device, process_group)
    else:
        mesh = meshes.fully(model, stored, device, process_group, precision, bool(execution.offload))
    rates, unused = rate_factors(model, recipe), HostOffloadStore()
    updater = meshes.MeshUpdater(model, recipe.optimizer, recipe.weight_decay, unused, None, process_group, rates)
    updater.mesh = mesh
    return updater


def check(model: Model, recipe: Recipe, way: str, processes: int) -> None:
    """`model` need have no weights."""
    needs = {
        "several processes. Add --processes, or give --shard none": processes > 1,
        "--optimizer adamw or sgd, since the other optimizers cannot update part of a weight matrix": recipe.optimizer
        in OPTIMIZERS,
        "--base-precision fp32": recipe.base_precision == "fp32",
        "--precision bf16 or fp32": recipe.precision != "fp16",
        "a run without --lora. For LoRA, give --shard fsdp": not (recipe.lora and way == "tensor"),
    }
    for need in (need for need, is_met in needs.items() if not is_met):
        raise SettingsError(f"--shard {way} needs {need}.")
    if way == "tensor":
        from snugfit.sharding.meshes import tensor_plan

        tensor_plan(model, processes)
