"""Llama and the models that keep its layer: SmolLM2, Mistral, Qwen2 and Qwen3."""

from typing import Any

from torch import Tensor

from snugfit.speedups.families.base import Decoder, Source
from snugfit.speedups.packing import Layout, Queries, rotate


class Llama(Decoder):
    width_copies = 8
    inner_copies = 4
    pair_copies = 0

    @property
    def layers(self) -> Any:
        return self.base.layers

    def embed(self, layout: Layout) -> Tensor:
        return self.base.embed_tokens(layout.ids[:, None])

    def shared(self, hidden: Tensor, layout: Layout, source: Source | None) -> Any:
        return self.base.rotary_emb(hidden, layout.columns[None])

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        config, attention, layout = self.model.config, layer.self_attn, queries.layout
        normed = layer.input_layernorm(hidden)
        query = queries.to_grid(attention.q_proj(queries.pick(normed)), self.heads)
        key = layout.to_grid(attention.k_proj(normed), config.num_key_value_heads)
        value = layout.to_grid(attention.v_proj(normed), config.num_key_value_heads)
        if config.model_type == "qwen3":
            query, key = attention.q_norm(query), attention.k_norm(key)
        window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
        attended = queries.attend(
            rotate(query, *shared),
            rotate(key, *shared),
            value,
            config.attention_dropout,
            key.shape[-1] ** -0.5,
            reach=window - 1 if window and window < layout.length else None,
            causal=True,
        )
        hidden = queries.pick(hidden) + attention.o_proj(attended)
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        return self.predictors(hidden)

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.base.norm(hidden)
