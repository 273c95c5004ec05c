"""Llama and the models that keep its layer: SmolLM2, Mistral, Qwen2 and Qwen3."""

from typing import Any

import torch
from torch import Tensor

from snugfit.speedups.families.base import Decoder, Source
from snugfit.speedups.ops import FusedOps, LayerPass, Stream
from snugfit.speedups.packing import Layout, Queries, rotate


class Llama(Decoder):
    width_copies = 8
    inner_copies = 4
    pair_copies = 0
    kept_by_cpu_kernels = 0.8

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
        query, key, value = attention.q_proj(queries.pick(normed)), attention.k_proj(normed), attention.v_proj(normed)
        query = queries.to_grid(query, query.shape[1] // attention.head_dim)
        key, value = (layout.to_grid(packed, packed.shape[1] // attention.head_dim) for packed in (key, value))
        if config.model_type == "qwen3":
            query, key = attention.q_norm(query), attention.k_norm(key)
        window = self._window(attention)
        attended = queries.attend(
            rotate(query, *shared),
            rotate(key, *shared),
            value,
            attention.attention_dropout,
            key.shape[-1] ** -0.5,
            reach=window - 1 if window and window < layout.length else None,
            causal=True,
        )
        hidden = queries.pick(hidden) + attention.o_proj(attended)
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def _window(self, attention: Any) -> int | None:
        config = self.model.config
        return getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)

    def fused_shared(self, hidden: Tensor, ops: FusedOps, source: Source | None) -> Any:
        return [angles[0] for angles in self.base.rotary_emb(hidden, ops.queries.layout.positions[None])]

    def first_norm(self, layer: Any) -> Any:
        return layer.input_layernorm

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        config, every, ops, attention, mlp = self.model.config, step.every, step.read, layer.self_attn, layer.mlp
        heads = every.linear(normed, attention.q_proj, attention.k_proj, attention.v_proj)
        heads, window = heads.unflatten(1, (-1, attention.head_dim)), self._window(attention)
        # Under tensor parallelism, a process has only some of the heads.
        sizes = [self.heads, *[config.num_key_value_heads] * 2]
        sizes = [size * heads.shape[1] // sum(sizes) for size in sizes]
        if config.model_type == "qwen3":
            query, key, value = heads.split(sizes, 1)
            query, key = every.norm_heads(query, attention.q_norm), every.norm_heads(key, attention.k_norm)
            heads = torch.cat([query, key, value], 1)
        cos, sin = step.shared
        query, key, value = every.kernels.rotate(heads, cos, sin, sum(sizes[:2])).split(sizes, 1)
        rate, scale = attention.attention_dropout, key.shape[-1] ** -0.5
        attended = every.attend(query, key, value, rate, scale, causal=True, window=window - 1 if window else None)
        branch = ops.linear(ops.pick(attended), attention.o_proj)
        hidden, normed = ops.add_norm(ops.pick(hidden), branch, 0, layer.post_attention_layernorm)
        inner = ops.activate(ops.linear(normed, mlp.gate_proj, mlp.up_proj), mlp.act_fn, gated=True)
        return ops.add_norm(hidden, ops.linear(inner, mlp.down_proj), 0, step.next_norm)

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        return self.predictors(hidden)

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.base.norm(hidden)
