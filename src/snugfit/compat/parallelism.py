"""Whether, and how, a script's arguments have its model sharded."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from snugfit.compat.paths import inner_of
from snugfit.config.model_parallel import model_parallel
from snugfit.config.trainer_config import document
from snugfit.errors import SettingsError
from snugfit.models.layers import own_weights

_HOSTS = ("cpu", "nvme")


def way_to_shard(
    args: Any, model: Any, processes: int, kind: str, note: Callable[[str], None]
) -> tuple[str, bool] | None:
    """The way, and whether the shards are offloaded. `kind` is the device's."""
    name, offload = _asked(args)
    mapped = model_parallel(processes, args.mp_parameters)
    if not (name or mapped):
        return None
    obstacles = {
        "there is one process. Start the script with torchrun": processes == 1,
        "XLA needs whole weights": kind == "xla",
        "the model is quantized": getattr(inner_of(model), "is_quantized", False),
        "the model has no nn.ModuleList of layers": not own_weights(model),
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        note(f"{name or 'mp_parameters'} shards nothing, since {obstacle}.")
        return None
    way = "tensor" if mapped and "tensor" in mapped.ways and _has_tensor_plan(model, processes) else "fsdp"
    if mapped:
        note(mapped.note(way))
    elif name == "deepspeed":
        note("In place of DeepSpeed's ZeRO, FSDP shards the layers' weights, gradients and optimizer state.")
    return way, offload and way == "fsdp"


def _asked(args: Any) -> tuple[str | None, bool]:
    """The argument that asks, and whether it offloads. `accelerate launch` sets the variables."""
    get, zero = os.environ.get, document(args.deepspeed, "deepspeed").get("zero_optimization", {})
    if zero.get("stage") or (
        get("ACCELERATE_USE_DEEPSPEED") == "true" and get("ACCELERATE_DEEPSPEED_ZERO_STAGE") != "0"
    ):
        places = [zero.get(f"offload_{part}", {}).get("device") for part in ("optimizer", "param")]
        places += [get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE") for part in ("OPTIMIZER", "PARAM")]
        return "deepspeed", any(place in _HOSTS for place in places)
    options = str(args.fsdp or args.sharded_ddp or "").lower()
    if (options and "no_shard" not in options) or get("ACCELERATE_USE_FSDP") == "true":
        offloads = document(args.fsdp_config, "fsdp_config").get("cpu_offload") or get("FSDP_OFFLOAD_PARAMS") == "true"
        return "fsdp", bool(offloads or "offload" in options)
    return None, False


def _has_tensor_plan(model: Any, processes: int) -> bool:
    from snugfit.sharding.meshes import tensor_plan

    with suppress(SettingsError, AttributeError):
        return inner_of(model) is model and bool(tensor_plan(model, processes))
    return False
