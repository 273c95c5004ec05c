"""wav2vec2 and HuBERT, whose tokens are frames of a waveform. The large ones normalise first."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.data.store import Array
from snugfit.kernels.cpu.products import Products
from snugfit.speedups.dropout import Masks
from snugfit.speedups.families.media import Features, MediaFamily
from snugfit.speedups.ops import LayerPass, Stream
from snugfit.speedups.packing import Layout, Queries

_OTHER_PARTS = ("add_adapter", "adapter_attn_dim", "use_weighted_layer_sum", "conv_pos_batch_norm")
_TAPS_IN_A_BLOCK = 8


class Wav2Vec2(MediaFamily):
    @staticmethod
    def covers(config: Any) -> bool:
        return not any(getattr(config, name, None) for name in _OTHER_PARTS)

    @property
    def reads_first_token(self) -> bool:
        return False

    @property
    def layers(self) -> Any:
        return self.base.encoder.layers

    @property
    def _norms_first(self) -> bool:
        return self.model.config.do_stable_layer_norm

    @torch.no_grad()
    def features(
        self, rows: Sequence[Tensor], masks: Masks | None, products: Products | None, options: Mapping[str, Any]
    ) -> Features:
        """The frozen convolutions, a clip at a time. With `products`, each is one of those."""
        extractor = self.base.feature_extractor
        if products is None:
            return Features.of_rows([extractor(clip[None])[0].T for clip in rows])
        matrices = [layer.conv.weight.mT.flatten(1) for layer in extractor.conv_layers]
        return Features.of_rows([_convolved(clip, extractor.conv_layers, matrices, products) for clip in rows])

    def probe(self, noise: np.random.Generator) -> tuple[list[Array], dict[str, Any]]:
        return [noise.standard_normal(samples, np.float32) for samples in (5500, 2500)], {}

    def embed(self, layout: Layout) -> Tensor:
        assert isinstance(layout, Features)
        encoder, projected = self.base.encoder, self.base.feature_projection(layout.values)
        hidden = projected[0] if isinstance(projected, tuple) else projected
        if hidden.is_cpu:
            positions = encoder.pos_conv_embed.activation(_within_rows(encoder.pos_conv_embed.conv, hidden, layout))
        else:
            positions = layout.from_grid(encoder.pos_conv_embed(layout.to_grid(hidden, 1)[0])[None])
        hidden = hidden.float() + positions
        return encoder.dropout(hidden if self._norms_first else encoder.layer_norm(hidden))[:, None]

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        attention, normed = layer.attention, layer.layer_norm(hidden) if self._norms_first else hidden
        query, key, value = (queries.to_grid(linear(normed), self.heads) for linear in _projections(attention))
        attended = queries.attend(query, key, value, attention.dropout, attention.scaling)
        with queries.dropout():
            hidden = hidden + layer.dropout(attention.out_proj(attended))
            if self._norms_first:
                return hidden + layer.feed_forward(layer.final_layer_norm(hidden))
            hidden = layer.layer_norm(hidden)
            return layer.final_layer_norm(hidden + layer.feed_forward(hidden))

    def first_norm(self, layer: Any) -> Any:
        return layer.layer_norm if self._norms_first else None

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        ops, attention, mlp, post = step.every, layer.attention, layer.feed_forward, not self._norms_first
        first, second = (layer.layer_norm, layer.final_layer_norm) if post else (layer.final_layer_norm, step.next_norm)
        query, key, value = ops.linear(normed, *_projections(attention)).unflatten(1, (3, self.heads, -1)).unbind(1)
        branch = ops.linear(ops.attend(query, key, value, attention.dropout, attention.scaling), attention.out_proj)
        hidden, normed = ops.add_norm(hidden, branch, layer.dropout.p, first, post)
        inner = ops.linear(normed, mlp.intermediate_dense)
        inner = ops.activate(inner, mlp.intermediate_act_fn, rate=mlp.intermediate_dropout.p)
        return ops.add_norm(hidden, ops.linear(inner, mlp.output_dense), mlp.output_dropout.p, second, post)

    def states(self, hidden: Tensor) -> Tensor:
        return self.base.encoder.layer_norm(hidden) if self._norms_first else hidden

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        """The stock model projects each frame before this mean, which gives the same."""
        return layout.to_grid(self.states(hidden), 1)[0].sum(1) / layout.lengths[:, None]

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.projector(pooled))

    def marks(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head(self.model.dropout(self.states(hidden)))


def _projections(attention: Any) -> tuple[Any, Any, Any]:
    return attention.q_proj, attention.k_proj, attention.v_proj


def _convolved(clip: Tensor, layers: Sequence[Any], matrices: Sequence[Tensor], products: Products) -> Tensor:
    """With the channels last, what an output reads is one stretch of memory."""
    values = clip[:, None]
    for layer, matrix in zip(layers, matrices, strict=True):
        conv, norm = layer.conv, getattr(layer, "layer_norm", None)
        windows = values.flatten().unfold(0, matrix.shape[1], conv.stride[0] * conv.in_channels)
        if isinstance(norm, nn.GroupNorm):
            # It normalises each channel over time. The channels are linear in the windows, and so are their moments.
            windows = windows - windows.mean(0)
            variance = (matrix.double() @ windows.T.double().cov(correction=0) * matrix).sum(1).float()
            values = functional.linear(
                windows, matrix * (norm.weight / (variance + norm.eps).sqrt())[:, None], norm.bias
            )
        else:
            values = products.multiply(windows, matrix.T, bias=conv.bias)
            values = values if norm is None else norm(values)
        values = layer.activation(values)
    return values


def _within_rows(conv: Any, hidden: Tensor, layout: Layout) -> Tensor:
    """The grouped convolution that gives positions, on packed rows.

    Its many taps and few channels make narrow matrix products. So one wide product takes every window of a few frames
    through every block of that many taps, and each result is added to the frame for which the two line up.
    """
    (taps,), groups, size = conv.kernel_size, conv.groups, math.gcd(conv.kernel_size[0], _TAPS_IN_A_BLOCK)
    # Zeros lie between the rows, so no window reads two of them.
    spans, spaced_at = layout.lengths + size - 1, torch.arange(len(hidden)) + (layout.row + 1) * (size - 1)
    spaced = hidden.new_zeros(int(spans.sum()) + size - 1, hidden.shape[1]).index_copy(0, spaced_at, hidden)
    row = torch.repeat_interleave(spans)
    first = torch.arange(len(row)) - (spans.cumsum(0) - spans)[row] - (size - 1)
    position = first[:, None] + taps // 2 - torch.arange(0, taps, size)
    is_in_row = (position >= 0) & (position < layout.lengths[row, None])
    targets = torch.where(is_in_row, layout.starts[row, None] + position, len(hidden)).flatten()
    found = []
    for values, weight in zip(spaced.chunk(groups, 1), conv.weight.chunk(groups), strict=True):
        matrix = weight.unflatten(2, (-1, size)).permute(2, 0, 3, 1).flatten(2).flatten(0, 1)
        windows = values.flatten().unfold(0, matrix.shape[1], values.shape[1])
        terms = (windows @ matrix.T).view(len(targets), -1)
        found.append(terms.new_zeros(len(hidden) + 1, terms.shape[1]).index_add(0, targets, terms))
    return torch.cat(found, 1)[:-1] + conv.bias
