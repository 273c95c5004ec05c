"""A script's rows in a few fixed shapes, for a device that compiles each shape that it meets."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import PLAIN, Cost, ForwardOptions, Shapes, buckets
from snugfit.compat.answers import answer_losses
from snugfit.compat.batches import Batch
from snugfit.compat.paths import Path
from snugfit.compat.unpadding import IGNORED, Unpadded
from snugfit.data.store.tokens import Tokens
from snugfit.metrics import Array
from snugfit.models.source import Head
from snugfit.runtime.device import Device, upload
from snugfit.runtime.program import Program
from snugfit.speedups.fixed import Fixed, summed_cross_entropy
from snugfit.utils.rng import RngKey

_BUCKETS = 3


class _Filled(Fixed):
    def _arrays(self, tokens: Tokens, length: int) -> dict[str, Array]:
        """A script's decoder may name no padding token."""
        real = np.arange(length) < tokens.lengths[:, None]
        ids, types = np.full(real.shape, self.model.config.pad_token_id or 0), np.zeros(real.shape, np.int64)
        ids[real], types[real] = tokens.ids, tokens.types
        segments = {"token_type_ids": types} if getattr(self.model.config, "type_vocab_size", 0) > 1 else {}
        return {"input_ids": ids, "attention_mask": real.astype(np.int64)} | segments


@dataclass(frozen=True)
class FixedPath(Path):
    shapes: Shapes

    @classmethod
    def of(cls, model: Any, head: Head, rows: Unpadded, batch: Batch, smoothing: float, most: int) -> "FixedPath":
        """The longest shape is as wide as the collator's batch, so a script that pads to one length has no others.

        A shape has at `most` so many rows.
        """
        first, *others = rows.sequences.lengths.T
        lengths = [buckets(np.append(first, batch["input_ids"].shape[1]), _BUCKETS)]
        lengths += [(batch["labels"].shape[1] if "labels" in batch else int(other.max()),) for other in others]
        positions = getattr(model.config, "max_position_embeddings", None) or 2**31
        shapes = Shapes(tuple(lengths), positions, 2**31, most)
        return cls(
            model, head, _Filled.of(model, Device("cpu"), Cost(shapes=replace(shapes, rows=1))), None, smoothing, shapes
        )

    def within(self, cost: Cost) -> "FixedPath":
        """With the shapes of this cost, on the device where the model now is."""
        return replace(self, network=_Filled(self.model, self.model.device, cost))

    def losses(
        self, rows: Unpadded, shares: Any, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Any]:
        """In training the filler rows' losses follow, as zeros."""
        assert isinstance(self.network, Fixed)
        program = self._program(self.network, rows, rng_key, options)
        losses, logits = self.network.results(program, rng_key)
        weights = upload(np.pad(shares, (0, len(losses) - len(shares))), losses.device).float()
        return losses * weights, logits if self.head is Head.LABELS else None

    def _program(self, network: Fixed, rows: Unpadded, rng_key: RngKey | None, options: ForwardOptions) -> Program:
        tokens = rows.sequences.inputs
        if self.head is Head.LABELS:
            return network.by_row(tokens, rows.labels, self._by_label, rng_key, options)
        if self.head is not Head.ANSWERS:
            return network.by_token(rows.sequences, partial(_by_target, self.smoothing), rng_key, options)
        program = network.by_row(tokens, np.column_stack([tokens.lengths, rows.labels]), _by_answer, rng_key, options)
        mask = program.arrays["attention_mask"]
        mask[: len(rows.real)] = np.arange(mask.shape[1]) < rows.real[:, None]
        return program

    def _by_label(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self._of_labels(logits, labels), logits

    def entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return summed_cross_entropy(
            logits[:, None], torch.where(targets == IGNORED, -1, targets)[:, None], self.smoothing
        )


def _by_target(smoothing: float, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return (losses := summed_cross_entropy(logits, targets, smoothing)), losses.detach()


def _by_answer(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return (losses := answer_losses(logits, targets[:, 0], targets[:, 1:])), losses.detach()
