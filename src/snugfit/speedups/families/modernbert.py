"""ModernBERT: norms first, rotary positions, and a sliding window in most layers."""

from typing import Any

from torch import Tensor

from snugfit.speedups.families.base import Family, Source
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
        config = self.model.config
        query, key, value = layer.attn.Wqkv(layer.attn_norm(hidden)).chunk(3, -1)
        query = rotate(queries.to_grid(queries.pick(query), self.heads), *shared[layer.attention_type])
        key = rotate(queries.layout.to_grid(key, self.heads), *shared[layer.attention_type])
        value = queries.layout.to_grid(value, self.heads)
        reach = config.local_attention // 2 if layer.attention_type == "sliding_attention" else None
        attended = queries.attend(query, key, value, layer.attn.attention_dropout, key.shape[-1] ** -0.5, reach=reach)
        with queries.dropout():
            hidden = queries.pick(hidden) + layer.attn.out_drop(layer.attn.Wo(attended))
            return hidden + layer.mlp(layer.mlp_norm(hidden))

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        hidden = self.base.final_norm(hidden)
        return hidden if self.reads_first_token else layout.to_grid(hidden, 1)[0].sum(1) / layout.lengths[:, None]

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.drop(self.model.head(pooled)))

    def marks(self, hidden: Tensor) -> Tensor:
        return self.head(self.base.final_norm(hidden))

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.model.head(self.base.final_norm(hidden))
