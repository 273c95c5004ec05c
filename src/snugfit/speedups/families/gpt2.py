"""GPT-2: learnt positions, and one projection for query, key and value."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from snugfit.speedups.families.base import Decoder
from snugfit.speedups.packing import Layout, Queries


class Gpt2(Decoder):
    gains_from_size = True

    @property
    def layers(self) -> Any:
        return self.base.h

    def embed(self, layout: Layout) -> Tensor:
        return self.base.drop((self.base.wte(layout.ids) + self.base.wpe(layout.positions))[:, None])

    def layer(self, layer: Any, hidden: Tensor, queries: Queries, shared: Any) -> Tensor:
        config, attention, mlp = self.model.config, layer.attn, layer.mlp
        query, key, value = queries.layout.to_grid(attention.c_attn(layer.ln_1(hidden)), 3 * self.heads).chunk(3)
        scale = key.shape[-1] ** -0.5 if config.scale_attn_weights else 1.0
        scale /= attention.layer_idx + 1 if config.scale_attn_by_inverse_layer_idx else 1
        attended = queries.attend(query, key, value, attention.attn_dropout.p, scale, causal=True)
        with queries.dropout():
            hidden = queries.pick(hidden) + attention.resid_dropout(attention.c_proj(attended))
            inner = mlp.c_fc(layer.ln_2(hidden))
            # The stock module spells this function out in eight steps, and keeps most of their results.
            is_tanh = config.activation_function == "gelu_new"
            inner = functional.gelu(inner, approximate="tanh") if is_tanh else mlp.act(inner)
            return hidden + mlp.dropout(mlp.c_proj(inner))

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        return self.predictors(hidden)

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.base.ln_f(hidden)
