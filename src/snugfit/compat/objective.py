"""A step's batches, as the engine sees them: unpadded rows, or else each batch whole."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.compat.batches import Batch
from snugfit.compat.paths import Path, inner_of
from snugfit.compat.unpadding import IGNORED, Unpadded, is_causal
from snugfit.engine.objective import Objective
from snugfit.engine.splitting import untouched
from snugfit.metrics import Array
from snugfit.models.layers import checkpoint_layers, checkpointing_name
from snugfit.runtime.device import changing_shapes
from snugfit.runtime.devices import device_named
from snugfit.utils import rng as keys

# No two such fit in one micro-batch.
WHOLE = 2**40


def placed(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {name: placed(part, device) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(placed(part, device) for part in value)
    return value.to(device) if isinstance(value, Tensor) else value


@dataclass(frozen=True)
class ScriptLoss:
    """`compute` is the trainer's `compute_loss`, which before transformers 4.46 took no `num_items_in_batch`."""

    model: nn.Module
    compute: Callable[..., Any]
    device: torch.device

    def __call__(self, batch: Batch, items: int | None = None, **options: Any) -> Any:
        taken = inspect.signature(self.compute).parameters
        if "num_items_in_batch" in taken or any(one.kind is one.VAR_KEYWORD for one in taken.values()):
            options["num_items_in_batch"] = None if items is None else torch.tensor(items, device=self.device)
        return self.compute(self.model, placed(batch, self.device), **options)

    def items(self, batches: list[Batch]) -> int | None:
        labels: list[Any] = [batch.get("labels") for batch in batches]
        if not all(isinstance(some, Tensor) for some in labels):
            return None
        shifts = is_causal(inner_of(self.model))
        return sum(int((some[..., 1:] if shifts else some).ne(IGNORED).sum()) for some in labels)

    def divides_by_items(self, batch: Batch, path: Path | None) -> bool:
        """If so, a step's loss is the sum of its batches', and otherwise their mean."""
        batch = path.two_rows(batch) if path else batch
        if not (items := self.items([batch])):
            return False
        with untouched(self.model, training=False), torch.no_grad():
            once, twice = (float(self(batch, count).mean()) for count in (items, 2 * items))
        return bool(once and np.isclose(once, 2 * twice, rtol=0.2))


class StepObjective(Objective):
    """`load` gives it a step. Rows weigh the same, and their losses are scaled so that their mean is the step's."""

    differentiates_itself = False

    def __init__(self, loss: ScriptLoss, path: Path | None, cost: Cost, sums: bool, keeps_gradients: bool) -> None:
        self.module = loss.model
        self.script_loss = loss
        self.path = path
        self.sums = sums
        self.uses_every_weight = keeps_gradients
        self.cost = self._cost = cost
        self.lengths: Rows = np.zeros((0, 1), np.int64)
        self.weights: Array = np.zeros(0)
        self.rows: Unpadded | None = None
        self._batches: list[Batch] = []
        self._shares: Array = np.zeros(0)

    def load(self, batches: list[Batch]) -> None:
        parts = [part for batch in batches if self.path and (part := self.path.read(batch))]
        self._batches, self.rows = batches, Unpadded.joined(parts) if len(parts) == len(batches) else None
        if self.rows:
            self.lengths, self.cost = self.rows.sequences.lengths, self._cost
            totals = np.array([part.counts.sum() for part in parts], float).clip(1)
            divisors = np.full(len(parts), max(1, self.rows.counts.sum())) if self.sums else totals * len(parts)
            self._shares = np.repeat(len(self.lengths) / divisors, [len(part.counts) for part in parts])
        else:
            self.lengths, self.cost = np.full((len(batches), 1), WHOLE), Cost()
        self.weights = np.ones(len(self.lengths))

    def forward(
        self, rows: Rows, rng_key: keys.RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        if self.path and self.rows:
            return self.path.losses(self.rows.take(rows), self._shares[rows], rng_key, options)
        assert rng_key
        # A batch's dropout is then the same in whichever process it runs.
        seed = int(keys.mix(rng_key.seed, keys.GENERATOR, rng_key.step, rng_key.slots)[0])
        device_named(self.script_loss.device.type).seed(seed)
        inner = inner_of(self.module)
        if getattr(inner, "supports_gradient_checkpointing", False):
            checkpoint_layers(inner, {} if options.recompute else None)
        loss = self.script_loss(self._batches[rows[0]], self.script_loss.items(self._batches)).mean()
        return loss[None] * (len(self._batches) if self.sums else 1), loss[None]

    @contextmanager
    def stock_afterwards(self) -> Iterator[None]:
        """A pass may turn the checkpointing of the model's layers on or off."""
        inner = inner_of(self.module)
        before = is_checkpointing(inner)
        try:
            with changing_shapes("fp32") if self.path and self.rows and self.path.has_cpu_kernels else nullcontext():
                yield
        finally:
            if before or is_checkpointing(inner):
                checkpoint_layers(inner, {} if before else None)


def is_checkpointing(model: Any) -> bool:
    return bool(getattr(model, f"is_{checkpointing_name(model)}", False))
