"""Extractive question answering on the packed path.

transformers chooses an answer's start and end among the padding too, so the padding has to go through every layer. But
nothing attends to it: it needs no key and no value.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import Rows
from snugfit.data.store.tokens import Tokens
from snugfit.models.source import Head
from snugfit.runtime.device import upload
from snugfit.speedups.dropout import Masks
from snugfit.speedups.families import family_of
from snugfit.speedups.families.bert import Bert, DistilBert, Roberta
from snugfit.speedups.networks import Packed
from snugfit.speedups.ops import LayerPass
from snugfit.speedups.packing import Layout, Pack, Queries
from snugfit.utils.rng import RngKey


def attends_plainly(model: Any) -> bool:
    """With no window and no bias by distance."""
    return type(family_of(model, Head.ANSWERS)) in (Bert, DistilBert, Roberta)


@dataclass(frozen=True)
class _RealKeys:
    """A family's attention, to only the tokens at `places`, which are laid out as `real`."""

    family: Any
    real: Layout
    places: Tensor

    def attend(self, attention: Any, picked: Tensor, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        (to_query, *others), heads = self.family.projections(attention), self.family.heads
        query, kept = queries.to_grid(to_query(picked), heads), hidden.index_select(0, self.places)
        key, value = (self.real.to_grid(linear(kept), heads) for linear in others)
        return queries.attend(query, key, value, attention.dropout.p, query.shape[-1] ** -0.5, source=self.real)

    def fused_attend(self, attention: Any, normed: Tensor, step: LayerPass) -> Tensor:
        (to_query, *others), heads, ops = self.family.projections(attention), self.family.heads, step.every
        query = ops.linear(normed, to_query).unflatten(1, (heads, -1))
        own = replace(ops, queries=Queries(self.real, ops.queries.masks))
        key, value = own.linear(normed.index_select(0, self.places), *others).unflatten(1, (2, heads, -1)).unbind(1)
        return ops.attend(query, key, value, attention.dropout.p, query.shape[-1] ** -0.5, source=self.real)


def packed_logits(network: Packed, tokens: Tokens, real: Rows, rng_key: RngKey | None, recompute: bool) -> Tensor:
    """[rows, longest, 2], for rows with their padding, of which the first `real` tokens are not padding."""
    device, family = network.device, copy.copy(network.family)
    places = upload(np.flatnonzero(tokens.positions < real.repeat(tokens.lengths)), device)
    keys = _RealKeys(network.family, Layout.of(tokens.take(np.arange(len(real)), real), device), places)
    vars(family).update(attend=keys.attend, fused_attend=keys.fused_attend)
    pack = Pack(Layout.of(tokens, device), Masks(rng_key, device) if rng_key else None)
    return pack.layout.to_grid(replace(network, family=family).marks_of(pack, recompute), 1)[0]


def answer_losses(logits: Tensor, widths: Tensor, labels: Tensor) -> Tensor:
    """The stock loss of each row, among the `widths` positions that its own batch had."""
    beyond = torch.arange(logits.shape[1], device=logits.device) >= widths[:, None]
    chances = logits.masked_fill(beyond[..., None], -torch.inf).log_softmax(1)
    return -chances.gather(1, labels[:, None])[:, 0].mean(1)
