"""What a fused layer is written in. Each method takes stock modules, and calls any that it has no fused form of."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels import Attention, Bias, Dropout, Kernels, Norm
from snugfit.speedups.packing import Layout, Queries
from snugfit.speedups.projections import WeightCopies, project

_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}
_RMS_NORM = re.compile(r"(Llama|Mistral|Qwen[23])RMSNorm|M?T5LayerNorm")
Stream = tuple[Tensor, Tensor]
"""The residual stream, and what the next projection takes: its norm, in the type of the pass."""


def _norm_of(module: Any) -> Norm | None:
    if module is None or module._forward_pre_hooks:  # ZeRO-3 gathers its weights there.
        return None
    if type(module) is nn.LayerNorm and module.elementwise_affine:
        return Norm(module.weight, module.bias, module.eps, centred=True)
    if _RMS_NORM.fullmatch(type(module).__name__):
        return Norm(module.weight, None, module.variance_epsilon, centred=False)
    return None


@dataclass(frozen=True)
class FusedOps:
    """For the tokens in `queries`. Dropout counts its sites as these methods are called."""

    queries: Queries
    kernels: Kernels
    copies: WeightCopies
    dtype: torch.dtype

    def pick(self, packed: Tensor) -> Tensor:
        return self.queries.pick(packed)

    def linear(self, inputs: Tensor, *modules: Any) -> Tensor:
        """Their outputs side by side."""
        # A group writes into columns of one tensor, which cuBLAS does with no copy.
        is_grouped = len(modules) == 1 or inputs.is_cuda or inputs.is_cpu
        if is_grouped and (found := project(inputs, modules, self.copies, self.dtype)) is not None:
            return found
        if len(modules) > 1:
            return torch.cat([self.linear(inputs, module) for module in modules], 1)
        with self.queries.dropout():
            return modules[0](inputs)

    def batched(self, left: Tensor, right: Tensor) -> Tensor:
        """A product for each head."""
        return left @ right

    def add_norm(self, residual: Tensor, branch: Tensor | None, rate: float, module: Any, post: bool = False) -> Stream:
        """With no `module`, only the sum. In a `post`-norm model, the stream is normalised too."""
        dropout = self._dropout(rate)
        if norm := _norm_of(module):
            return self.kernels.add_norm(residual, branch, dropout, norm, self.dtype, post)
        total = residual if branch is None else self.kernels.activate(branch, "none", False, dropout, residual)
        normed = total if module is None else module(total)
        return normed if post else total, normed

    def norm_heads(self, heads: Tensor, module: Any) -> Tensor:
        return self.add_norm(heads.flatten(0, 1), None, 0, module)[1].view(heads.shape).to(self.dtype)

    def activate(
        self, values: Tensor, function: Callable[[Tensor], Tensor], gated: bool = False, rate: float = 0.0
    ) -> Tensor:
        """If `gated`, the first half of the columns gates the second."""
        if kind := _ACTIVATIONS.get(type(function).__name__):
            return self.kernels.activate(values, kind, gated, self._dropout(rate), None)
        gate, *rest = values.chunk(1 + gated, 1)
        values = function(gate) * rest[0] if gated else function(gate)
        return self.kernels.activate(values, "none", False, self._dropout(rate), None)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rate: float, scale: float, *, causal: bool = False,
        window: int | None = None, bias: Bias | None = None, source: Layout | None = None,
        cap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """From every token's [heads, width]. `source` is the layout of the keys, if they are not the queries' own."""
        layout, masks = self.queries.layout, self.queries.masks
        dropout = masks.next_site(rate, masks.rows) if masks and rate else None
        window = window if window is not None and window < layout.length - 1 else None
        attention = Attention(
            layout.bounds, (source or layout).bounds, scale, causal, window, dropout, bias, cap, sinks
        )
        if layout.cached:
            return layout.cached(query, key, value, attention).flatten(1)
        if whole := layout.whole:
            key, value = (part.index_select(0, whole.spread) for part in (key, value))
            attention = replace(attention, keys=whole.layout.bounds, places=whole.own)
        return self.kernels.attend(query, key, value, attention).flatten(1)

    def _dropout(self, rate: float) -> Dropout | None:
        masks = self.queries.masks
        return masks.next_site(rate, self.queries.keys) if masks and rate else None


@dataclass(frozen=True)
class LayerPass:
    """A layer attends with `every` token, and goes on with those that are `read`. `next_norm` opens the next layer."""

    every: FusedOps
    read: FusedOps
    shared: Any
    next_norm: Any
