"""The padding-free path for a script's model, if it gives the script's own loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugfit.batching import PLAIN, ForwardOptions
from snugfit.compat.answers import answer_losses, attends_plainly, packed_logits
from snugfit.compat.batches import Batch
from snugfit.compat.unpadding import Unpadded, head_of, unpadded
from snugfit.data.store.sequences import probe_of
from snugfit.models.source import Head, Model
from snugfit.runtime.device import upload
from snugfit.speedups.compiled import Compiled
from snugfit.speedups.gradients import OwnProducts
from snugfit.speedups.networks import Network, Packed, Padded
from snugfit.speedups.tuning import Target, choose_network, choose_vocabulary, probe_places
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.utils.rng import RngKey


def inner_of(model: Any) -> Any:
    """peft puts its adapters in the model that it wraps."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def readable(model: Any, batch: Batch) -> tuple[Head, Unpadded] | None:
    """None where the batch cannot be unpadded. A prompt that peft learns lies outside the model."""
    inner = inner_of(model)
    adapters = model.peft_config.values() if inner is not model else ()
    head = head_of(inner) if all(config.peft_type == "LORA" for config in adapters) else None
    # An expert-balance loss is a product of two means over the batch, so no sum over rows gives it.
    if head is not None and getattr(inner.config.get_text_config(), "output_router_logits", False):
        return None
    return (head, rows) if head is not None and (rows := unpadded(batch, inner, head)) else None


@dataclass(frozen=True)
class Path:
    model: Model
    head: Head
    network: Network
    vocabulary: Vocabulary | None
    smoothing: float

    @classmethod
    def choose(cls, model: Any, batch: Batch, target: Target, smoothing: float, training: bool) -> "Path | None":
        if not (found := readable(model, batch)):
            return None
        inner, (head, rows) = inner_of(model), found
        if head is Head.ANSWERS and not attends_plainly(inner):
            return cls(inner, head, Padded(inner, target.device), None, smoothing)
        if not head.has_vocabulary:
            real = rows.sequences.inputs.take(np.arange(len(rows.real)), rows.real)
            network = choose_network(inner, real, target, head, training=training)
            return cls(inner, head, network, None, smoothing)
        probe = probe_of(rows.sequences.take(*probe_places(rows.sequences.lengths[:, 0])))
        vocabulary = choose_vocabulary(inner, head, probe, target, speedups=True, training=training)
        return cls(inner, head, vocabulary.network, vocabulary, smoothing)

    @property
    def is_packed(self) -> bool:
        return isinstance(self.network, Packed)

    @property
    def has_cpu_kernels(self) -> bool:
        return isinstance(self.network, Compiled)

    def own_precision(self) -> AbstractContextManager[Any]:
        """The CPU kernels hold every tensor in fp32, and round to bf16 only inside their products."""
        return torch.autocast("cpu", enabled=False) if self.has_cpu_kernels else nullcontext()

    def _unrounded(self) -> "Path":
        if not isinstance(network := self.network, Compiled):
            return self
        kernels = replace(network.kernels, products=replace(network.kernels.products, half=False))
        network = replace(network, kernels=kernels)
        return replace(self, network=network, vocabulary=self.vocabulary and replace(self.vocabulary, network=network))

    def read(self, batch: Batch) -> Unpadded | None:
        return unpadded(batch, self.model, self.head)

    def two_rows(self, batch: Batch) -> Batch:
        """Its shortest and its longest, of those that have a target."""
        rows = self.read(batch)
        assert rows
        aimed = np.flatnonzero(rows.counts) if rows.counts.any() else np.arange(1)
        picked = np.unique(aimed[[rows.real[aimed].argmin(), rows.real[aimed].argmax()]])
        return {name: value[picked] for name, value in batch.items() if value is not None}

    def gives(self, loss_of: Callable[[Batch], Tensor], batch: Batch) -> bool:
        """Whether two of the batch's rows have the loss that the stock model gives them."""
        rows = self.read(batch := self.two_rows(batch))
        assert rows
        self.model.eval()
        with torch.no_grad():
            expected = float(loss_of(batch))
            found = float(self._unrounded().losses(rows, np.ones(len(rows.counts)))[0].sum()) / max(
                1, rows.counts.sum()
            )
        return bool(np.isclose(found, expected, rtol=1e-4 if self.model.dtype == torch.float32 else 3e-2, atol=1e-6))

    def losses(
        self, rows: Unpadded, shares: Any, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Any]:
        """Each row's summed loss times its share, and a classifier's logits."""
        with self.own_precision():
            return self._losses(rows, shares, rng_key, options)

    def _losses(
        self, rows: Unpadded, shares: Any, rng_key: RngKey | None, options: ForwardOptions
    ) -> tuple[Tensor, Any]:
        sequences, device = rows.sequences, self.model.device
        weights = upload(shares, device).float()
        if self.head is Head.LABELS:
            logits = self.network(sequences.inputs, rng_key, options.recompute).float()
            return weights * self._of_labels(logits, upload(rows.labels, device)), logits
        if self.head is Head.ANSWERS:
            return weights * self._of_answers(rows, rng_key, options), None
        owners = upload(np.arange(len(shares)).repeat(sequences.counts), device)
        if self.vocabulary:
            losses = self.vocabulary.losses(sequences, self.smoothing, rng_key, options, weights[owners], summed=True)[
                0
            ]
        else:
            logits = self.network.marks(sequences, rng_key, options.recompute).float()
            targets = upload(sequences.targets.ids[sequences.places], device).long()
            losses = weights[owners] * self.entropy(logits, targets)
        return losses.new_zeros(len(shares)).index_add(0, owners, losses), None

    def entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets, reduction="none", label_smoothing=self.smoothing)

    def _of_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        kind = self.model.config.problem_type
        if kind == "regression" or logits.shape[1] == 1:
            return (logits - labels.reshape(len(logits), -1)).square().mean(1)
        if labels.dim() == 1:
            return self.entropy(logits, labels)
        return functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(1)

    def _of_answers(self, rows: Unpadded, rng_key: RngKey | None, options: ForwardOptions) -> Tensor:
        tokens, device = rows.sequences.inputs, self.model.device
        if isinstance(self.network, Packed):
            logits = packed_logits(self.network, tokens, rows.real, rng_key, options.recompute)
        else:
            logits = self._padded_logits(rows, rng_key, options)
        return answer_losses(logits.float(), upload(tokens.lengths, device), upload(rows.labels, device))

    def _padded_logits(self, rows: Unpadded, rng_key: RngKey | None, options: ForwardOptions) -> Tensor:
        assert isinstance(self.network, Padded)
        tokens, device = rows.sequences.inputs, self.model.device
        inputs, columns = self.network.inputs(tokens), np.arange(tokens.lengths.max())
        inputs["attention_mask"] = upload(columns < rows.real[:, None], device).long()
        # A checkpointed layer would run again outside the mode.
        is_plain = device.type == "cpu" and not (options.recompute or torch.is_autocast_enabled("cpu"))
        with OwnProducts() if is_plain else nullcontext():
            return self.network.run(inputs, rng_key, options.recompute)
