"""ModernBERT: norms first, rotary positions, and a sliding window in most layers."""

from typing import Any

from torch import Tensor

from snugfit.speedups.families.base import Family, Source
from snugfit.speedups.ops import FusedOps, LayerPass, Stream
from snugfit.speedups.packing import Layout, Queries, rotate


class ModernBert(Family):
    inner_copies = 4
    pair_copies = 0

    @property
    def reads_first_token(self) -> bool:
        return self.model.config.classifier_pooling == "cls"

    @property
    def layers(self) -> Any:
        return self.base.layers

    def embed(self, layout: Layout) -> Tensor:
        return self.base.embeddings(input_ids=layout.ids[:, None])

    def shared(self, hidden: Tensor, layout: Layout, source: Source | None) -> Any:
        kinds = set(self.model.config.layer_types)
        return {kind: self.base.rotary_emb(hidden, layout.columns[None], kind) for kind in kinds}

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        query, key, value = layer.attn.Wqkv(layer.attn_norm(hidden)).chunk(3, -1)
        query = rotate(queries.to_grid(queries.pick(query), self.heads), *shared[layer.attention_type])
        key = rotate(queries.layout.to_grid(key, self.heads), *shared[layer.attention_type])
        value = queries.layout.to_grid(value, self.heads)
        reach = self._reach(layer)
        attended = queries.attend(query, key, value, layer.attn.attention_dropout, key.shape[-1] ** -0.5, reach=reach)
        with queries.dropout():
            hidden = queries.pick(hidden) + layer.attn.out_drop(layer.attn.Wo(attended))
            return hidden + layer.mlp(layer.mlp_norm(hidden))

    def _reach(self, layer: Any) -> int | None:
        return self.model.config.local_attention // 2 if layer.attention_type == "sliding_attention" else None

    def fused_shared(self, hidden: Tensor, ops: FusedOps, source: Source | None) -> Any:
        kinds, positions = sorted(set(self.model.config.layer_types)), ops.queries.layout.positions[None]
        return {kind: [angles[0] for angles in self.base.rotary_emb(hidden, positions, kind)] for kind in kinds}

    def first_norm(self, layer: Any) -> Any:
        return layer.attn_norm

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        every, ops, attention, mlp = step.every, step.read, layer.attn, layer.mlp
        heads, (cos, sin) = every.linear(normed, attention.Wqkv), step.shared[layer.attention_type]
        heads = every.kernels.rotate(heads.unflatten(1, (3 * self.heads, -1)), cos, sin, 2 * self.heads)
        (query, key, value), rate = heads.chunk(3, 1), attention.attention_dropout
        attended = every.attend(query, key, value, rate, key.shape[-1] ** -0.5, window=self._reach(layer))
        branch = ops.linear(ops.pick(attended), attention.Wo)
        hidden, normed = ops.add_norm(ops.pick(hidden), branch, getattr(attention.out_drop, "p", 0), layer.mlp_norm)
        inner = ops.activate(ops.linear(normed, mlp.Wi), mlp.act, gated=True, rate=mlp.drop.p)
        return ops.add_norm(hidden, ops.linear(inner, mlp.Wo), 0, step.next_norm)

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        hidden = self.base.final_norm(hidden)
        return hidden if self.reads_first_token else layout.to_grid(hidden, 1)[0].sum(1) / layout.lengths[:, None]

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.drop(self.model.head(pooled)))

    def states(self, hidden: Tensor) -> Tensor:
        return self.base.final_norm(hidden)

    def marks(self, hidden: Tensor) -> Tensor:
        return self.head(self.base.final_norm(hidden))

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.model.head(self.base.final_norm(hidden))
