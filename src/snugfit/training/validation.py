"""Settings that do not go together, or cannot work on this device."""

from dataclasses import fields

import torch

from snugfit.config import Recipe, flag
from snugfit.errors import SettingsError
from snugfit.runtime.device import Device
from snugfit.tasks.registry import spec_of

# The settings that only some tasks take, and what each needs.
_TASK_SETTINGS = {
    "class_weights": "a task with labels for whole rows, not {task}",
    "label_names": "a task with labels, not {task}",
    "head_factor": "a task with labels or spans, not {task}",
    "stride": "a task that reads in windows, not {task}",
    "keep": "a task with labels or seq2seq, not {task}",
    "prompt": "a generative model, not {task}",
    "max_target_length": "--task seq2seq; elsewhere --max-length covers the whole row",
    "source_language": "--task seq2seq",
    "target_language": "--task seq2seq",
    "mask_share": "--task masked-lm",
}


def check_recipe(recipe: Recipe, task: str) -> None:
    """A setting that would have no effect is refused, not ignored."""
    spec = spec_of(task)
    needs = {
        **dict.fromkeys(["lora_rank", "lora_alpha", "lora_targets"], (recipe.lora, "--lora")),
        "base_precision": (recipe.lora or recipe.base_precision == "fp32", "--lora"),
        **dict.fromkeys(["galore_rank", "galore_every"], (recipe.optimizer == "galore", "--optimizer galore")),
        "eval_size": (not recipe.fold, "a run with no folds"),
        **{name: (name in spec.settings, need.format(task=task)) for name, need in _TASK_SETTINGS.items()},
    }
    for setting in fields(recipe):
        applies, need = needs.get(setting.name, (True, ""))
        if not applies and getattr(recipe, setting.name) != setting.default:
            raise SettingsError(f"{flag(setting.name)} needs {need}. Give that too, or leave it out.")
    spec.check_recipe(recipe)
    if recipe.lora and recipe.optimizer == "galore":
        raise SettingsError("GaLore trains whole matrices, and LoRA freezes them. Give one of the two.")


def check_device(recipe: Recipe, device: Device) -> None:
    if recipe.base_precision == "4bit" and device.kind != "cuda":
        raise SettingsError(f"--base-precision 4bit needs a CUDA GPU, not {device.name}. Give bf16.")
    if device.kind == "xla" and (recipe.optimizer not in ("adamw", "sgd") or recipe.precision == "fp16"):
        raise SettingsError("On XLA, --optimizer must be adamw or sgd, and --precision bf16 or fp32.")
    if not device.present or not (recipe.base_precision == "4bit" or recipe.optimizer == "adamw-8bit"):
        return
    wanted = "--base-precision 4bit" if recipe.base_precision == "4bit" else "--optimizer adamw-8bit"
    try:
        from bitsandbytes.optim import AdamW8bit

        weight = torch.zeros(4096, device=device.torch, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        AdamW8bit([weight]).step()
    except Exception as error:  # Its native library fails in many ways.
        raise SettingsError(
            f"{wanted} needs bitsandbytes, which does not run on this {device.name} ({error}). Install a recent one "
            "with: pip install --upgrade bitsandbytes. "
            "Or save memory with --optimizer adafactor or --base-precision bf16."
        ) from None
