"""The choices that snugfit makes where the training settings leave them open."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

from snugfit.batching import BatchSampler
from snugfit.config import Recipe
from snugfit.data.language import foreign_language, is_english
from snugfit.data.schema import Schema
from snugfit.data.splits import DatasetSplits
from snugfit.models.pooling import is_mean_pooled
from snugfit.models.shape import Shape
from snugfit.models.source import ModelSource
from snugfit.optim import galore
from snugfit.runtime.device import Device
from snugfit.tasks.spec import EPOCHS, MANY_LABELS, TaskSpec

log = logging.getLogger(__name__)
# A new head and its warm-up need about this many steps, however few the rows.
_ENOUGH_STEPS = 150
_SMALL_BODY = 25e6
# With more rows, a random output layer learns as well.
_MOST_FITTED_LABELS, _FITTED_ROWS_A_CLASS = 500, 100
# A higher rate undoes what the embeddings know, which few rows cannot teach again.
_AFTER_A_FITTED_HEAD = 5e-5
# Under these, a batch of 32 leaves too few steps.
_FEW_ROWS, _FEW_ROWS_FAST = 1000, 5000


def model_for(splits: DatasetSplits, device: Device, recipe: Recipe) -> str:
    """By the kind of device and never by its memory, which must not change the result."""
    spec, preset, is_earlier = splits.schema.spec, recipe.preset, recipe.data_version < 4
    is_larger = preset == "best" or (preset == "balanced" and not device.is_cpu)
    # Few rows need a sentence embedding model, which the larger defaults are not.
    is_larger &= not splits.is_few_shot
    if spec.multilingual_models and not is_earlier and (language := foreign_language(splits.data.training)):
        log.info(f"Note: the text is not English (detected: {language}), so the default model is a multilingual one.")
        return spec.multilingual_models[is_larger]
    if preset == "fast" and spec.fast_model:
        return spec.fast_model
    return (spec.earlier_models or spec.models if is_earlier else spec.models)[is_larger]


def check_language(splits: DatasetSplits, source: ModelSource) -> None:
    models = splits.schema.spec.multilingual_models
    if models and is_english(source.tokenizer) and (language := foreign_language(splits.data.training)):
        log.warning(
            f"The text is not English (detected: {language}), and {source.name} is an English model, so it will "
            f"learn less. Leave out --model, or give a multilingual one such as {models[1]}."
        )


def fit_head(recipe: Recipe, splits: DatasetSplits, source: ModelSource) -> bool:
    """Only a sentence embedding model's frozen output says much about a text, and none's about a pair."""
    schema = splits.schema
    if splits.is_few_shot or recipe.fit_head is not None or "fit_head" not in schema.spec.settings:
        return splits.is_few_shot or bool(recipe.fit_head)
    is_open = recipe.data_version > 3 and not (recipe.lr or recipe.lora)
    suits = len(schema.text_columns) == 1 and len(schema.labels) <= _MOST_FITTED_LABELS
    suits &= len(splits.train_rows) <= _FITTED_ROWS_A_CLASS * len(schema.labels)
    return is_open and suits and not source.adapter and is_mean_pooled(source.pinned)


def frozen_layers(recipe: Recipe, spec: TaskSpec, layers: int) -> int | None:
    """They need no backward pass. A generative model has an output layer that is tied to its embeddings."""
    freezes = recipe.preset == "fast" and recipe.freeze is None and not recipe.lora and spec.has_new_head
    return layers // 3 if freezes else recipe.freeze


def learning_rate(recipe: Recipe, shape: Shape, source: ModelSource, schema: Schema) -> float:
    """Larger models diverge at lower rates. T5 and adapters take higher ones."""
    if recipe.lora:
        return min(5e-4 if source.is_t5 else 3e-4, schema.spec.highest_lora_lr)
    body = shape.weights - shape.table
    lr = next(lr for most, lr in ((_SMALL_BODY, 2e-4), (60e6, 5e-5), (150e6, 3e-5), (math.inf, 1e-5)) if body < most)
    lr = (3e-4 if body < 150e6 else 1e-4) if source.is_t5 and shape.has_source else lr
    lr = min(lr, schema.spec.highest_lr)
    lr *= (2 if recipe.preset == "fast" else 1) * (0.5 if _overfits_early(recipe, shape, schema) else 1)
    lr = min(lr, _AFTER_A_FITTED_HEAD) if recipe.fit_head and not recipe.unlabelled else lr
    return galore.default_lr(lr, recipe.optimizer)


def _overfits_early(recipe: Recipe, shape: Shape, schema: Schema) -> bool:
    is_small = shape.weights - shape.table < _SMALL_BODY
    return is_small and recipe.data_version > 3 and recipe.optimizer == "adamw" and schema.spec.overfits_early(schema)


def head_factor(recipe: Recipe, shape: Shape, schema: Schema) -> float | None:
    """To tell many labels apart, the output layer needs large weights, which the body's rate is slow to grow."""
    is_open = not (recipe.lr or recipe.lora or recipe.fit_head) and "head_factor" in schema.spec.settings
    is_open &= recipe.optimizer == "adamw"
    gains = len(schema.labels) >= MANY_LABELS or _overfits_early(recipe, shape, schema)
    return recipe.head_factor or (10.0 if is_open and gains else None)


def galore_rank(recipe: Recipe, width: int) -> int | None:
    return recipe.galore_rank or (max(1, min(128, width // 4)) if recipe.optimizer == "galore" else None)


def precision(recipe: Recipe, source: ModelSource, device: Device) -> str:
    safe = device.default_precision(overflows_fp16=source.is_t5)
    if recipe.precision == "fp16" and source.is_t5:
        log.warning(f"T5's activations overflow fp16, so this run uses {safe}.")
        return safe
    return recipe.precision or safe


def base_precision(recipe: Recipe, source: ModelSource, device: Device, is_sharded: bool) -> str:
    """On a GPU the passes read the frozen weights in half precision anyway, so holding them in fp32 buys nothing."""
    if not recipe.lora or device.kind not in ("cuda", "xpu") or is_sharded or recipe.precision == "fp32":
        return "fp32"
    passes = recipe.precision or device.default_precision()
    return "fp16" if passes == "fp16" and not source.is_t5 else "bf16"


def with_length(
    recipe: Recipe,
    rows: int,
    usual_batch: int = 32,
    has_new_head: bool = True,
    usual_epochs: Mapping[str, int] = EPOCHS,
) -> Recipe:
    """Settle the batch size and the length of training."""
    is_small = rows < (_FEW_ROWS_FAST if recipe.preset == "fast" else _FEW_ROWS)
    batch_size = recipe.batch_size or (min(16, usual_batch) if is_small else usual_batch)
    enough = math.ceil(_ENOUGH_STEPS / math.ceil(rows / batch_size)) if has_new_head and not recipe.fit_head else 0
    epochs = recipe.epochs or (None if recipe.max_steps else min(20, max(usual_epochs[recipe.preset], enough)))
    return replace(recipe, batch_size=batch_size, epochs=epochs)


def total_steps(recipe: Recipe, sampler: BatchSampler) -> int:
    return recipe.max_steps or math.ceil((recipe.epochs or 0) * sampler.steps_per_epoch)
