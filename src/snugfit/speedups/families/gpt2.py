"""GPT-2: learnt positions, and one projection for query, key and value."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from snugfit.speedups.families.base import Decoder
from snugfit.speedups.ops import LayerPass, Stream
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
        attended = queries.attend(query, key, value, attention.attn_dropout.p, self._scale(attention, key), causal=True)
        with queries.dropout():
            hidden = queries.pick(hidden) + attention.resid_dropout(attention.c_proj(attended))
            inner = mlp.c_fc(layer.ln_2(hidden))
            # The stock module spells this function out in eight steps, and keeps most of their results.
            is_tanh = config.activation_function == "gelu_new"
            inner = functional.gelu(inner, approximate="tanh") if is_tanh else mlp.act(inner)
            return hidden + mlp.dropout(mlp.c_proj(inner))

    def _scale(self, attention: Any, key: Tensor) -> float:
        config = self.model.config
        scale = key.shape[-1] ** -0.5 if config.scale_attn_weights else 1.0
        return scale / (attention.layer_idx + 1 if config.scale_attn_by_inverse_layer_idx else 1)

    def first_norm(self, layer: Any) -> Any:
        return layer.ln_1

    def fused_layer(self, layer: Any, hidden: Tensor, normed: Tensor, step: LayerPass) -> Stream:
        every, ops, attention, mlp = step.every, step.read, layer.attn, layer.mlp
        query, key, value = every.linear(normed, attention.c_attn).unflatten(1, (3, self.heads, -1)).unbind(1)
        attended = every.attend(query, key, value, attention.attn_dropout.p, self._scale(attention, key), causal=True)
        branch = ops.linear(ops.pick(attended), attention.c_proj)
        hidden, normed = ops.add_norm(ops.pick(hidden), branch, attention.resid_dropout.p, layer.ln_2)
        branch = ops.linear(ops.activate(ops.linear(normed, mlp.c_fc), mlp.act), mlp.c_proj)
        return ops.add_norm(hidden, branch, mlp.dropout.p, step.next_norm)

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        return self.predictors(hidden)

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.base.ln_f(hidden)
