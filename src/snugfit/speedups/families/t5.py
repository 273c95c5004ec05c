"""T5, Flan-T5 and mT5: two stacks, each with one relative-position bias for all its layers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels import Bias
from snugfit.models.layers import is_plain
from snugfit.models.source import Head, Model
from snugfit.speedups.families.base import Family, Source
from snugfit.speedups.ops import FusedOps, LayerPass, Stream
from snugfit.speedups.packing import Layout, Queries


@dataclass
class _Shared:
    bias: Tensor
    source: Source | None

    @cached_property
    def rows(self) -> Tensor:
        """The source's states with a row for each row."""
        assert self.source
        return self.source.layout.to_grid(self.source.states, 1)[0]


class _Stack(Family):
    serves = (Head.SEQ2SEQ,)
    width_copies = 9
    fused_pair_copies = 1

    def __init__(self, model: Model, stack: Any) -> None:
        super().__init__(model)
        self.stack = stack
        self.inner_copies = 5 if model.config.is_gated_act else 2

    @staticmethod
    def covers(config: Any) -> bool:
        return True

    @property
    def layers(self) -> Any:
        return self.stack.block

    def skips_source_projections(self, length: int) -> bool:
        return 2 * length <= self.model.config.d_kv

    def embed(self, layout: Layout) -> Tensor:
        return self.stack.dropout(self.stack.embed_tokens(layout.ids[:, None]))

    def shared(self, hidden: Tensor, layout: Layout, source: Source | None) -> _Shared:
        shared = _Shared(self._bias(layout.length, hidden.device, source)[:, None], source)
        if source:
            shared.rows  # noqa: B018  Made here, so that a layer does the same work when it runs again.
        return shared

    def _bias(self, length: int, device: torch.device, source: Source | None) -> Tensor:
        """It depends only on the distance, so it is looked up once for each distance and not for each pair."""
        attention = self.layers[0].layer[0].SelfAttention
        buckets = attention._relative_position_bucket(
            torch.arange(1 - length, length, device=device),
            bidirectional=source is None,
            num_buckets=attention.relative_attention_num_buckets,
            max_distance=attention.relative_attention_max_distance,
        )
        by_distance = attention.relative_attention_bias(buckets).T.contiguous()
        return by_distance.unfold(1, length, 1).flip(1)

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: _Shared) -> Tensor:
        own, attention = layer.layer[0], layer.layer[0].SelfAttention
        normed = own.layer_norm(hidden)
        query = queries.to_grid(attention.q(queries.pick(normed)), self.heads)
        key, value = (queries.layout.to_grid(linear(normed), self.heads) for linear in (attention.k, attention.v))
        attended = queries.attend(query, key, value, attention.dropout, 1, shared.bias, causal=bool(shared.source))
        with queries.dropout():
            hidden = queries.pick(hidden) + own.dropout(attention.o(attended))
        if shared.source:
            across = layer.layer[1]
            attended = self._attend_across(across.EncDecAttention, across.layer_norm(hidden), queries, shared)
            with queries.dropout():
                hidden = hidden + across.dropout(across.EncDecAttention.o(attended))
        with queries.dropout():
            return layer.layer[-1](hidden)

    def _attend_across(self, attention: Any, normed: Tensor, queries: Queries, shared: _Shared) -> Tensor:
        assert shared.source
        source, query = shared.source, queries.to_grid(attention.q(normed), self.heads)
        heads, rows, length, narrow = query.shape
        if not self.skips_source_projections(length) or not (is_plain(attention.k) and is_plain(attention.v)):
            key, value = (source.layout.to_grid(linear(source.states), heads) for linear in (attention.k, attention.v))
            return queries.attend(query, key, value, attention.dropout, 1, source=source.layout)

        # For a short target, no source token needs a key or a value: q(Wx) is (qW)x, and a sum of Wx is W of the sum.
        def by_row(grid: Tensor) -> Tensor:
            return grid.reshape(heads, rows, length, -1).transpose(0, 1).flatten(1, 2)

        def by_head(grid: Tensor) -> Tensor:
            return grid.unflatten(1, (heads, length)).transpose(0, 1)

        scores = by_row(query.flatten(1, 2) @ attention.k.weight.view(heads, narrow, -1)) @ shared.rows.mT
        weights = queries.weigh(by_head(scores), source.layout.real[:, None], attention.dropout, 1)
        mixed = by_head(by_row(weights) @ shared.rows).flatten(1, 2) @ attention.v.weight.view(heads, narrow, -1).mT
        return queries.from_grid(mixed.unflatten(1, (rows, length)))

    def fused_shared(self, hidden: Tensor, ops: FusedOps, source: Source | None) -> _Shared:
        bias = self._bias(ops.queries.layout.length, hidden.device, source).contiguous()
        return _Shared(bias, replace(source, states=source.states.to(ops.dtype)) if source else None)

    def first_norm(self, layer: Any) -> Any:
        return layer.layer[0].layer_norm

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        """Attention needs whole rows, so the tokens that are read are picked after the layer's last."""
        every, ops, source, (last, *others) = step.every, step.read, step.shared.source, layer.layer
        attention, dense = last.SelfAttention, others[-1].DenseReluDense
        query, key, value = self._fused_project(every, normed, attention.q, attention.k, attention.v)
        attended = every.attend(
            query, key, value, attention.dropout, 1, causal=bool(source), bias=Bias(step.shared.bias)
        )
        if source:
            branch = every.linear(attended, attention.o)
            hidden, normed = every.add_norm(hidden, branch, last.dropout.p, others[0].layer_norm)
            last, attention = others[0], others[0].EncDecAttention
            (query,) = self._fused_project(every, normed, attention.q)
            key, value = self._fused_project(every, source.states, attention.k, attention.v)
            attended = every.attend(query, key, value, attention.dropout, 1, source=source.layout)
        branch = ops.linear(ops.pick(attended), attention.o)
        hidden, normed = ops.add_norm(ops.pick(hidden), branch, last.dropout.p, others[-1].layer_norm)
        is_gated = self.model.config.is_gated_act
        inner = ops.linear(normed, *((dense.wi_0, dense.wi_1) if is_gated else (dense.wi,)))
        branch = ops.linear(ops.activate(inner, dense.act, is_gated, dense.dropout.p), dense.wo)
        return ops.add_norm(hidden, branch, others[-1].dropout.p, step.next_norm)

    def _fused_project(self, ops: FusedOps, inputs: Tensor, *modules: Any) -> tuple[Tensor, ...]:
        return ops.linear(inputs, *modules).unflatten(1, (len(modules), self.heads, -1)).unbind(1)

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.stack.dropout(self.stack.final_layer_norm(hidden))


class T5(_Stack):
    gains_from_size = True

    def __init__(self, model: Model) -> None:
        super().__init__(model, model.decoder)
        self.encoder = _Stack(model, model.encoder)

    def predictors(self, hidden: Tensor) -> Tensor:
        config, states = self.model.config, super().predictors(hidden)
        return states * config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else states
