"""MPNet: RoBERTa's embeddings and heads, with one relative-position bias for all its layers."""

from typing import Any

import torch
from torch import Tensor

from snugfit.kernels import Bias
from snugfit.speedups.families.base import Source
from snugfit.speedups.families.bert import Roberta
from snugfit.speedups.ops import FusedOps, LayerPass, Stream
from snugfit.speedups.packing import Layout, Queries


class MpNet(Roberta):
    fused_pair_copies = 1
    skips_own_projections = False

    @staticmethod
    def covers(config: Any) -> bool:
        """Its embeddings take 1 for the padding id, whatever the config says."""
        return config.pad_token_id == 1

    def embed(self, layout: Layout) -> Tensor:
        return self.base.embeddings(input_ids=layout.ids[:, None], position_ids=self.positions(layout)[:, None])

    def shared(self, hidden: Tensor, layout: Layout, source: Source | None) -> Tensor:
        """The stock model adds it after scaling the scores, and here it is scaled with them."""
        encoder, length = self.base.encoder, layout.length
        buckets = encoder.relative_position_bucket(torch.arange(1 - length, length, device=hidden.device))
        by_distance = encoder.relative_attention_bias(buckets).T * (hidden.shape[1] // self.heads) ** 0.5
        return by_distance.contiguous().unfold(1, length, 1).flip(1)

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Tensor) -> Tensor:
        picked, outer, own = queries.pick(hidden), layer.attention, layer.attention.attn
        query, key, value = self.project(own, picked, hidden, queries)
        bias = shared[:, None, : len(queries.columns)]
        attended = queries.attend(query, key, value, own.dropout.p, query.shape[-1] ** -0.5, bias)
        with queries.dropout():
            hidden = outer.LayerNorm(outer.dropout(own.o(attended)) + picked)
            return layer.output(layer.intermediate(hidden), hidden)

    def fused_shared(self, hidden: Tensor, ops: FusedOps, source: Source | None) -> Tensor:
        return self.shared(hidden, ops.queries.layout, source).contiguous()

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        ops, outer, own = step.read, layer.attention, layer.attention.attn
        query, key, value = self.fused_project(own, normed, step.every)
        attended = step.every.attend(query, key, value, own.dropout.p, query.shape[-1] ** -0.5, bias=Bias(step.shared))
        branch = ops.linear(ops.pick(attended), own.o)
        hidden, normed = ops.add_norm(ops.pick(hidden), branch, outer.dropout.p, outer.LayerNorm, post=True)
        return self.fused_feed_forward(layer, hidden, normed, ops)

    def projections(self, attention: Any) -> tuple[Any, Any, Any]:
        return attention.q, attention.k, attention.v
