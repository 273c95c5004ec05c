"""The parts of a DeepSpeed config that change the result."""

from typing import Any

from snugfit.config.trainer_config import document
from snugfit.errors import SettingsError

_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_ARGUMENTS = {
    "gradient_clipping": "max_grad_norm",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "lr": "learning_rate",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "warmup_num_steps": "warmup_steps",
}


def apply(args: Any) -> None:
    """Each value that is not `auto` replaces its argument."""
    config = document(args.deepspeed, "deepspeed")
    optimizer, schedule = config.get("optimizer", {}), config.get("scheduler", {})
    if optimizer.get("type", "AdamW").lower() not in ("adam", "adamw") or schedule.get("type") not in (
        None,
        *_SCHEDULES,
    ):
        raise SettingsError(
            f"A deepspeed config may name only the optimizer AdamW and the schedulers {', '.join(_SCHEDULES)}. Set "
            "any other in TrainingArguments, with optim or lr_scheduler_type."
        )
    given = config | optimizer.get("params", {}) | schedule.get("params", {})
    values = {argument: given[name] for name, argument in _ARGUMENTS.items() if name in given}
    values |= {half: config[half].get("enabled", "auto") for half in ("fp16", "bf16") if half in config}
    if isinstance(given.get("betas"), list):
        values["adam_beta1"], values["adam_beta2"] = given["betas"]
    if schedule:
        values["lr_scheduler_type"] = _SCHEDULES[schedule["type"]]
    vars(args).update({name: value for name, value in values.items() if value != "auto"})
