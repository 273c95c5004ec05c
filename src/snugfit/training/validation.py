"""Settings that do not go together, or cannot work on this device."""

from dataclasses import fields, replace

from snugfit.config import Recipe, flag
from snugfit.errors import SettingsError
from snugfit.runtime.device import Device
from snugfit.tasks.registry import spec_of
from snugfit.utils.deferred import torch

# The settings that only some tasks take, and what each needs.
_TASK_SETTINGS = {
    "class_weights": "a classification or multi-label task, not {task}",
    "label_names": "a task with labels, not {task}",
    "keep_labels": "a classification or multi-label task, not {task}",
    "weight": "a classification, multi-label or regression task, not {task}",
    "loss": "a classification, multi-label, regression or reranking task, not {task}",
    "hard_negatives": "the embedding or the reranking task, not {task}",
    "matryoshka": "the embedding task, not {task}",
    "query_prompt": "the embedding task, not {task}",
    "document_prompt": "the embedding task, not {task}",
    "out_of_scope": "the classification task, not {task}",
    "few_shot": "the classification task, not {task}",
    "fit_head": "the classification task, not {task}",
    "teacher": "a task with labels, chat or causal-lm, not {task}",
    "head_factor": "a task with labels or spans, not {task}",
    "stride": "a task that splits long texts into windows (tagging or extractive-qa), not {task}",
    "keep": "a task with labels or seq2seq, not {task}",
    "prompt": "a generative model, not {task}",
    "max_target_length": "the seq2seq or the grpo task, not {task}, where --max-length covers the whole row",
    "source_language": "the seq2seq or the speech-recognition task, not {task}",
    "target_language": "the seq2seq task, not {task}",
    "method": "the preference task, not {task}",
    "beta": "the preference or the grpo task, not {task}",
    **dict.fromkeys(["reward", "reward_weights", "group_size", "sample_temperature"], "the grpo task, not {task}"),
    "augment": "a task with labels for images, not {task}",
    "image_size": "the image-chat task, not {task}",
    "mask_share": "the masked-lm task, not {task}",
}


def check_recipe(recipe: Recipe, task: str) -> None:
    """A setting that would have no effect is refused, not ignored."""
    spec = spec_of(task)
    recipe = replace(recipe, lora=True) if spec.needs_lora else recipe
    lora, galore = ("LoRA", "add --lora"), ("GaLore", "add --optimizer galore")
    needs = {
        **dict.fromkeys(["lora_rank", "lora_alpha", "lora_targets", "lora_variant"], (recipe.lora, *lora)),
        "base_precision": (recipe.lora or recipe.base_precision == "fp32", *lora),
        **dict.fromkeys(["galore_rank", "galore_every"], (recipe.optimizer == "galore", *galore)),
        "unlabelled": (recipe.teacher, "a teacher to label its texts", "add --teacher"),
        # Before format 8, a run recorded this share beside its fold.
        "eval_size": (
            not recipe.fold or recipe.eval_size == 0.25,
            "a run with no cross-validation folds",
            "do not use folds",
        ),
        **{
            name: (name in spec.settings, need.format(task=task), "choose another --task")
            for name, need in _TASK_SETTINGS.items()
        },
    }
    for setting in fields(recipe):
        applies, need, fix = needs.get(setting.name, (True, "", ""))
        is_off = setting.name in ("few_shot", "fit_head") and not getattr(recipe, setting.name)
        if not (applies or is_off) and getattr(recipe, setting.name) != setting.default:
            name = flag(setting.name)
            raise SettingsError(f"{name} needs {need}. Leave out {name}, or {fix}.")
    spec.check_recipe(recipe)
    if recipe.unlabelled and not spec.has_array_targets:
        raise SettingsError(f"--unlabelled needs a task with labels, not {task}. Leave it out.")
    if recipe.keep == "all" and not spec.has_array_targets:
        raise SettingsError(f"--keep all needs a task with labels, not {task}. Give --keep head-tail.")
    if recipe.lora_variant == "dora" and recipe.base_precision == "4bit":
        raise SettingsError("DoRA needs the base weights unquantized. Give --base-precision bf16, or use plain LoRA.")
    if recipe.lora and recipe.optimizer == "galore":
        raise SettingsError(
            "GaLore trains whole weight matrices, and LoRA freezes them. Give --lora or --optimizer galore, not both."
        )


def check_device(recipe: Recipe, device: Device) -> None:
    if recipe.base_precision == "4bit" and device.kind not in ("cuda", "cpu"):
        raise SettingsError(
            f"--base-precision 4bit needs a CUDA GPU or a CPU, not {device.name}. Use --base-precision bf16 instead."
        )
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
            f"{wanted} needs bitsandbytes, which does not run on this {device.name} ({error}). Install a recent "
            "version with: pip install --upgrade bitsandbytes. Or save memory with --optimizer adafactor or "
            "--base-precision bf16."
        ) from None
