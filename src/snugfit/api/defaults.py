"""The choices that snugfit makes where a Recipe leaves them open."""

import math
from dataclasses import replace

from snugfit.batching import Order
from snugfit.config import Recipe
from snugfit.models.shape import Shape
from snugfit.runtime.device import Device

# A new head and its warm-up need about this many steps, however few the rows.
_ENOUGH_STEPS = 150


def model_for(device: Device) -> str:
    """By the kind of device and never by its memory, which must not change the result."""
    return "distilbert/distilbert-base-uncased" if device.is_cpu else "FacebookAI/roberta-base"


def learning_rate(shape: Shape) -> float:
    """Larger models diverge at lower rates."""
    body = shape.weights - shape.table
    return next(lr for most, lr in ((25e6, 1e-4), (60e6, 5e-5), (150e6, 3e-5), (math.inf, 1e-5)) if body < most)


def with_length(recipe: Recipe, rows: int) -> Recipe:
    """Settle the batch size and the length of training."""
    batch_size = recipe.batch_size or (16 if rows < 1000 else 32)
    enough = math.ceil(_ENOUGH_STEPS / math.ceil(rows / batch_size))
    epochs = recipe.epochs or (None if recipe.max_steps else min(20, max(3, enough)))
    return replace(recipe, batch_size=batch_size, epochs=epochs)


def total_steps(recipe: Recipe, order: Order) -> int:
    return recipe.max_steps or math.ceil((recipe.epochs or 0) * order.steps_per_epoch)
