"""A config file in the words of transformers.Trainer, as snugfit's settings."""

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from snugfit.config.trainer_arguments import FATES, HONOURED, RENAMED, devices_of, notes_on
from snugfit.errors import SettingsError

log = logging.getLogger(__name__)
# From `model_name_or_path` on, they are what training scripts call their own arguments.
SAME = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "max_grad_norm": "clip_norm",
    "output_dir": "out",
    "label_smoothing_factor": "label_smoothing",
    "gradient_checkpointing": "recompute",
    "load_best_model_at_end": "keep_best",
    "save_total_limit": "keep_checkpoints",
    "eval_steps": "eval_every",
    "save_steps": "checkpoint_every",
    "warmup_steps": "warmup",
    "warmup_ratio": "warmup",
    "model_name_or_path": "model",
    "max_len": "max_length",
    "max_seq_length": "max_length",
    "max_source_length": "max_length",
    "target_max_len": "max_target_length",
}
_DEFAULTS = {"lr": 5e-5, "epochs": 3, "warmup": 0, "weight_decay": 0, "keep_best": False}
_CHOICES = {
    "lr_scheduler_type": ("schedule", {"linear": "linear", "cosine": "cosine", "constant": "constant"}
                          | {"constant_with_warmup": "constant"}),
    "optim": ("optimizer", dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_hf"], "adamw")
              | dict.fromkeys(["galore_adamw", "galore_adamw_layerwise"], "galore")
              | dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit"], "adamw-8bit")
              | {"adafactor": "adafactor", "sgd": "sgd"}),
}  # fmt: skip
_SWITCHES = {"fp16": ("precision", "fp16"), "bf16": ("precision", "bf16"), "use_cpu": ("device", "cpu")}
_SWITCHES |= {"adafactor": ("optimizer", "adafactor")}
# These change the result, and `snugfit train` has only these values for them.
_FIXED = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8, "dataloader_drop_last": False}
_FIXED_TOO = ("lr_scheduler_kwargs", "optim_args", "resume_from_checkpoint", "data_seed")
_OF_SCRIPTS = {"tokenizer_name", "cache_dir", "train_file_path", "valid_file_path"}


def is_trainers(stored: dict[str, Any], own: Collection[str]) -> bool:
    return any(name not in own and name in {*FATES, *SAME, *_OF_SCRIPTS} for name in stored)


def translated(stored: dict[str, Any], own: Collection[str], processes: int) -> dict[str, Any]:
    """The Trainer's defaults fill what the file leaves out. Any of snugfit's `own` names in it stay."""
    left = {name if name in own else RENAMED.get(name, name): value for name, value in stored.items()}
    left = {name: value for name, value in left.items() if value is not None and (name, value) != ("max_steps", -1)}
    _refuse_what_differs(left)
    found = _DEFAULTS | {"batch_size": _batch_size(left, processes)} | _sharding(left, processes) | _choices(left)
    for name in [name for name in left if name in SAME]:
        value = left.pop(name)
        if value or name == "max_grad_norm":
            found[SAME[name]] = value
    if any(value == "constant" for name, value in stored.items() if name == "lr_scheduler_type"):
        found["warmup"] = 0
    _note({name: left.pop(name) for name in list(left) if name not in own and name in {*FATES, *_OF_SCRIPTS}})
    return found | left


def _refuse_what_differs(left: dict[str, Any]) -> None:
    for name in (*_FIXED, *_FIXED_TOO):
        if (value := left.pop(name, None)) and str(value) != str(_FIXED.get(name)):
            raise SettingsError(
                f"snugfit train does not support {name}={value!r}. Leave it out, or use snugfit.compat."
            )
    if left.pop("tokenizer_name", None) not in (None, left.get("model_name_or_path")):
        raise SettingsError(
            "The tokenizer comes with the model. Save both in one folder, and leave out tokenizer_name."
        )


def _batch_size(left: dict[str, Any], processes: int) -> int:
    accelerator = document(left.pop("accelerator_config", None), "accelerator_config")
    split = left.pop("split_batches", accelerator.get("split_batches"))
    sizes = [left.pop("per_device_train_batch_size", 8), left.pop("gradient_accumulation_steps", 1)]
    sizes.append(devices_of(left.pop("tpu_num_cores", None), split, processes))
    if not all(type(size) is int and size > 0 for size in sizes):
        raise SettingsError(f"Batch sizes, accumulation steps and cores cannot be {sizes}. Give whole numbers from 1.")
    return sizes[0] * sizes[1] * sizes[2]


def _sharding(left: dict[str, Any], processes: int) -> dict[str, Any]:
    if processes == 1:
        if asked := [name for name in ("fsdp", "fsdp_config", "deepspeed") if left.pop(name, None)]:
            log.warning(f"Not needed: {', '.join(asked)}. One process has nothing to shard: add --processes.")
        return {}
    fsdp, zero = left.pop("fsdp", None), document(left.pop("deepspeed", None), "deepspeed").get("zero_optimization", {})
    left.pop("fsdp_config", None)
    if zero.get("stage"):
        return {"shard": f"zero{zero['stage']}", "offload": zero.get("offload_optimizer", {}).get("device") == "cpu"}
    return {"shard": "fsdp", "offload": "offload" in str(fsdp)} if fsdp else {}


def _choices(left: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = dict(pair for name, pair in _SWITCHES.items() if left.pop(name, False))
    for name, (setting, options) in _CHOICES.items():
        if (value := left.pop(name, None)) is None:
            continue
        if str(value) not in options:
            raise SettingsError(f"snugfit train does not support {name}={value!r}. Give one of {', '.join(options)}.")
        found[setting] = options[value]
    if metric := left.pop("metric_for_best_model", None):
        found["metric"] = str(metric).removeprefix("eval_")
    trackers = left.pop("report_to", "none")
    return found | ({} if trackers in ("none", ["none"], []) else {"track": trackers})


def _note(rest: dict[str, Any]) -> None:
    rest = {name: value for name, value in rest.items() if value is not False and name != "do_train"}
    unused = [name for name in rest if name not in FATES or FATES[name].kind == HONOURED]
    notes = notes_on({name: value for name, value in rest.items() if name not in unused})
    if unused:
        notes.append(f"Not used: {', '.join(unused)}. Use the command's own flags instead, such as --overwrite.")
    for note in notes:
        log.warning(note)


def document(given: Any, name: str) -> dict[str, Any]:
    """An argument that is a dict, JSON, or the path of a JSON file."""
    if not isinstance(given, str | Path):
        return dict(given.to_dict() if hasattr(given, "to_dict") else given or {})
    try:
        return dict(json.loads(str(given) if str(given).startswith("{") else Path(given).read_text("utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(f"Cannot read {name}: {error}. Give a dict, or a JSON file.") from None
