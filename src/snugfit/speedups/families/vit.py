"""ViT and DINOv2: norms first. Images have no padding, so the gain is that of the fused layers."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugfit.data.store import Array
from snugfit.kernels.cpu.products import Products
from snugfit.models.source import Model
from snugfit.speedups.dropout import KeyedDropout, Masks
from snugfit.speedups.families.media import Features, MediaFamily
from snugfit.speedups.ops import LayerPass, Stream
from snugfit.speedups.packing import Layout, Queries


class Vit(MediaFamily):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.pair_copies = 2 if model.config.attention_probs_dropout_prob else 0

    @property
    def layers(self) -> Any:
        return self.base.layers

    def features(
        self, rows: Sequence[Tensor], masks: Masks | None, products: Products | None, options: Mapping[str, Any]
    ) -> Features:
        with KeyedDropout(masks, masks.rows) if masks else nullcontext():
            return Features.of_rows(self.base.embeddings(torch.stack([*rows]), **options).unbind())

    def probe(self, noise: np.random.Generator) -> tuple[list[Array], dict[str, Any]]:
        side = 3 * self.model.config.patch_size
        images = noise.standard_normal((2, self.model.config.num_channels, side, side), np.float32)
        return [*images], {"interpolate_pos_encoding": True}

    def embed(self, layout: Layout) -> Tensor:
        assert isinstance(layout, Features)
        return layout.values.float()[:, None]

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        (to_query, *others, to_output), normed = _projections(layer.attention), self.first_norm(layer)(hidden)
        config, query = self.model.config, queries.to_grid(to_query(queries.pick(normed)), self.heads)
        key, value = (queries.layout.to_grid(linear(normed), self.heads) for linear in others)
        attended = queries.attend(query, key, value, config.attention_probs_dropout_prob, key.shape[-1] ** -0.5)
        dropout = config.hidden_dropout_prob, layer.training
        with queries.dropout():
            hidden = queries.pick(hidden) + functional.dropout(self.scaled(layer, 1, to_output(attended)), *dropout)
            branch = self.scaled(layer, 2, layer.mlp(self.second_norm(layer)(hidden)))
            return hidden + functional.dropout(branch, *dropout)

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        every, ops, mlp, config = step.every, step.read, layer.mlp, self.model.config
        (*projections, to_output), rate = _projections(layer.attention), config.hidden_dropout_prob
        query, key, value = every.linear(normed, *projections).unflatten(1, (3, self.heads, -1)).unbind(1)
        attended = every.attend(query, key, value, config.attention_probs_dropout_prob, key.shape[-1] ** -0.5)
        branch = self.scaled(layer, 1, ops.linear(ops.pick(attended), to_output))
        hidden, normed = ops.add_norm(ops.pick(hidden), branch, rate, self.second_norm(layer))
        inner = ops.activate(ops.linear(normed, mlp.fc1), getattr(mlp, "activation_fn", None) or mlp.activation)
        return ops.add_norm(hidden, self.scaled(layer, 2, ops.linear(inner, mlp.fc2)), rate, step.next_norm)

    def first_norm(self, layer: Any) -> Any:
        return layer.layernorm_before

    def second_norm(self, layer: Any) -> Any:
        return layer.layernorm_after

    def scaled(self, layer: Any, number: int, branch: Tensor) -> Tensor:
        """A layer's first or second branch, as it joins the residual stream."""
        return branch

    def states(self, hidden: Tensor) -> Tensor:
        return self.base.layernorm(hidden)

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        return self.states(hidden)

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(pooled)


class Dinov2(Vit):
    """It scales each branch, and its classifier also reads the mean of the patches."""

    width_copies = 8

    @staticmethod
    def covers(config: Any) -> bool:
        return not (config.drop_path_rate or config.hidden_dropout_prob or config.use_swiglu_ffn)

    @property
    def reads_first_token(self) -> bool:
        return False

    @property
    def layers(self) -> Any:
        return self.base.encoder.layer

    def probe(self, noise: np.random.Generator) -> tuple[list[Array], dict[str, Any]]:
        return super().probe(noise)[0], {}

    def first_norm(self, layer: Any) -> Any:
        return layer.norm1

    def second_norm(self, layer: Any) -> Any:
        return layer.norm2

    def scaled(self, layer: Any, number: int, branch: Tensor) -> Tensor:
        return getattr(layer, f"layer_scale{number}")(branch)

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        states = self.states(hidden).unflatten(0, (layout.rows, layout.length))
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)


def _projections(attention: Any) -> tuple[Any, Any, Any, Any]:
    """transformers renamed DINOv2's during 5.x."""
    if hasattr(attention, "q_proj"):
        return attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    return attention.attention.query, attention.attention.key, attention.attention.value, attention.output.dense
