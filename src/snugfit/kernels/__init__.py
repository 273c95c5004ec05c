"""Fused operations for accelerators. Each runs as a kernel where that has passed its trial, or else as its twin."""

from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels import twins
from snugfit.kernels.arguments import Attention, Bias, CachedRows, Norm, Rows
from snugfit.kernels.masks import Dropout

__all__ = ["TWINS", "Attention", "Bias", "CachedRows", "Dropout", "Kernels", "Norm", "Rows"]

# A norm or a softmax holds a whole vector in registers, and attention a block of heads.
_WIDEST_VECTOR, _WIDEST_HEAD = 8192, 128


@cache
def _module(name: str) -> Any:
    """Triton is imported only once a kernel is used."""
    return import_module(f"{__name__}.{name}")


@dataclass(frozen=True)
class Kernels:
    """`names` are those of the modules here whose kernels may run. `twins` documents each method."""

    names: frozenset[str] = frozenset()

    def _way(self, name: str, serves: bool = True) -> Any:
        return _module(name) if serves and name in self.names else twins

    def add_norm(
        self, residual: Tensor, branch: Tensor | None, dropout: Dropout | None, norm: Norm, dtype: torch.dtype,
        post: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        way = self._way("norm", len(residual) > 0 and residual.shape[-1] <= _WIDEST_VECTOR)
        return way.add_norm(residual, branch, dropout, norm, dtype, post)

    def activate(
        self, values: Tensor, kind: str, gated: bool, dropout: Dropout | None, residual: Tensor | None
    ) -> Tensor:
        way = self._way("activation", len(values) > 0 and bool(gated or dropout))
        return way.activate(values, kind, gated, dropout, residual)

    def rotate(self, values: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        return self._way("rotary").rotate(values, cos, sin, heads)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        if (places := attention.places) is not None:
            every = query.new_zeros(len(key), *query.shape[1:]).index_copy(0, places, query)
            whole = replace(attention, queries=attention.keys, places=None)
            return self.attend(every, key, value, whole).index_select(0, places)
        if not attention.has_kernel:
            return twins.attend(query, key, value, attention)
        if query.element_size() == 2 and query.shape[2] <= _WIDEST_HEAD:
            if "varlen" in self.names and not (attention.dropout or attention.bias or query.shape[2] % 8):
                return _module("varlen").attend(query, key, value, attention)
            if "attention" in self.names:
                return _module("attention").attend(query, key, value, attention)
        weigh = self._way("softmax", attention.keys.length <= _WIDEST_VECTOR).softmax
        return twins.attend(query, key, value, attention, weigh)

    def attend_cached(
        self, query: Tensor, keys: Tensor, values: Tensor, rows: CachedRows, attention: Attention
    ) -> Tensor:
        return self._way("decoding", attention.has_kernel).attend_cached(query, keys, values, rows, attention)

    def attends_unpadded(self, head_width: int) -> bool:
        """Whether attention in half precision takes no memory for padding or for pairs of tokens."""
        return "attention" in self.names and head_width <= _WIDEST_HEAD

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, smoothing: float, factors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The twin needs its logits in fp32."""
        return self._way("loss").cross_entropy(logits, targets, smoothing, factors)


TWINS = Kernels()
