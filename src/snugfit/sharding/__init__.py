"""A model, its gradients or its optimizer state, cut up among processes. Each way is an `Updater`."""

from snugfit.config import Execution, Recipe
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError
from snugfit.models.source import Model
from snugfit.optim.updater import Updater
from snugfit.runtime.device import Device


def way_of(execution: Execution) -> str | None:
    return None if execution.shard == "none" else execution.shard


def shard(model: Model, recipe: Recipe, execution: Execution, device: Device, process_group: ProcessGroup) -> Updater:
    """The model comes on the CPU, and each process moves only its own part to its device."""
    if str(execution.shard).startswith("zero"):
        from snugfit.sharding.zero import ZeroUpdater

        return ZeroUpdater(model, recipe, execution, device, process_group)
    from snugfit.sharding import meshes

    return (meshes.by_tensor if execution.shard == "tensor" else meshes.fully)(
        model, recipe, execution, device, process_group
    )


def check(model: Model, recipe: Recipe, way: str, processes: int) -> None:
    """`model` need have no weights."""
    needs = {
        "several processes. Add --processes, or give --shard none": processes > 1,
        "--optimizer adamw or sgd, since the other optimizers cannot update part of a weight matrix": recipe.optimizer
        in ("adamw", "sgd"),
        "--base-precision fp32": recipe.base_precision == "fp32",
        "--precision bf16 or fp32": recipe.precision != "fp16",
        "a run without --lora. For LoRA, give --shard fsdp": not (recipe.lora and way == "tensor"),
    }
    for need in (need for need, is_met in needs.items() if not is_met):
        raise SettingsError(f"--shard {way} needs {need}.")
    if way == "tensor":
        from snugfit.sharding.meshes import tensor_plan

        tensor_plan(model, processes)
