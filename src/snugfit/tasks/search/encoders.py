"""What a search model reads, and what it gives for each sequence: an embedding, or a pair's logit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.data.store.literals import Literals
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.store.tokens import Tokens, tokenize
from snugfit.inference.runtimes import OnnxModel
from snugfit.metrics import Array
from snugfit.models.sentence_model import SentenceModel
from snugfit.runtime.device import upload
from snugfit.utils.rng import RngKey

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.speedups.networks import Network


@dataclass(frozen=True)
class SequenceEncoder(ABC):
    tokenizer: Any
    literals: Literals
    max_length: int

    def tokenize(self, rows: Sequence[tuple[str, ...]]) -> tuple[Tokens, int]:
        """Also how many were truncated."""
        return tokenize(self.tokenizer, self.literals.escape_rows(rows), self.max_length)

    @abstractmethod
    def outputs(self, network: Network, tokens: Tokens, rng_key: RngKey | None, recompute: bool) -> Tensor:
        """A vector for each sequence, in fp32."""

    @abstractmethod
    def exported_outputs(self, model: OnnxModel, tokens: Tokens) -> Array: ...


@dataclass(frozen=True)
class BiEncoder(SequenceEncoder):
    """Its outputs are pooled, and not normalised."""

    settings: SentenceModel

    def _pooled(self, tokens: Tokens) -> Sequences:
        """The tokens that are pooled have a target, so the last layer computes no others."""
        marks = np.full(len(tokens.ids), 0 if self.settings.pooling == "mean" else NO_TARGET, np.int32)
        marks[tokens.starts + (tokens.lengths - 1) * (self.settings.pooling == "lasttoken")] = 0
        return Sequences(tokens, tokens.with_ids(marks))

    def outputs(self, network: Network, tokens: Tokens, rng_key: RngKey | None, recompute: bool) -> Tensor:
        states = network.marks(self._pooled(tokens), rng_key, recompute).float()
        if self.settings.pooling != "mean":
            return states
        owners = upload(np.arange(len(tokens.lengths)).repeat(tokens.lengths), states.device)
        sums = states.new_zeros(len(tokens.lengths), states.shape[1]).index_add(0, owners, states)
        return sums / upload(tokens.lengths[:, None], states.device)

    def exported_outputs(self, model: OnnxModel, tokens: Tokens) -> Array:
        counts = (batch := self._pooled(tokens)).counts
        return np.add.reduceat(model.at_targets(batch), counts.cumsum() - counts) / counts[:, None].astype(np.float32)


@dataclass(frozen=True)
class PairEncoder(SequenceEncoder):
    """A cross-encoder. Its output has one number."""

    def outputs(self, network: Network, tokens: Tokens, rng_key: RngKey | None, recompute: bool) -> Tensor:
        return network(tokens, rng_key, recompute).float()

    def exported_outputs(self, model: OnnxModel, tokens: Tokens) -> Array:
        return model.logits(tokens)
