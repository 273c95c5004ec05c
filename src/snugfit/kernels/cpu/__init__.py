"""The kernels for x86 CPUs, in C++. They hold every tensor in fp32, also where their products are in bf16."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from snugfit.kernels import TWINS, Attention, CachedRows, Dropout, Kernels, Norm, twins
from snugfit.kernels.cpu import attention as attending
from snugfit.kernels.cpu.library import Library, find_library, instructions
from snugfit.kernels.cpu.products import Products
from snugfit.kernels.cpu.rowwise import Activate, AddNorm, Rotate, dense
from snugfit.runtime import matmul, processor

NAME = "cpu kernels"
"""Among a run's speed-ups."""
NARROWEST = 256
"""A narrower model trains in less time than compiling takes."""
_ZEN_5 = 26


@dataclass(frozen=True, kw_only=True)
class CpuKernels(Kernels):
    names: frozenset[str] = frozenset(["norm", "activation", "rotary", "attention", "loss"])
    library: Library
    products: Products = field(default_factory=Products)

    def for_decoding(self) -> "CpuKernels":
        return self if self.products.half else replace(self, products=replace(self.products, few_rows=self.library))

    def add_norm(
        self, residual: Tensor, branch: Tensor | None, dropout: Dropout | None, norm: Norm, dtype: torch.dtype,
        post: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        if not _are_fp32(residual, branch, norm.weight, norm.bias):
            return twins.add_norm(residual, branch, dropout, norm, dtype, post)
        return AddNorm.apply(dense(residual), dense(branch), norm.weight, norm.bias, self.library, dropout, norm, post)

    def activate(
        self, values: Tensor, kind: str, gated: bool, dropout: Dropout | None, residual: Tensor | None
    ) -> Tensor:
        if not _are_fp32(values, residual):
            return twins.activate(values, kind, gated, dropout, residual)
        return Activate.apply(dense(values), dense(residual), self.library, kind, gated, dropout)

    def rotate(self, values: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        if not _are_fp32(values, cos, sin) or cos.shape != (len(values), values.shape[2]):
            return twins.rotate(values, cos, sin, heads)
        return Rotate.apply(dense(values), self.library, dense(cos), dense(sin), heads)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        bias = attention.bias
        terms = [bias.pairs, bias.by_query, bias.by_key] if bias else []
        if not (attention.has_kernel and _are_fp32(query, key, value, *terms)):
            return TWINS.attend(query, key, value, attention)
        return attending.attend(self.library, query, key, value, attention)

    def attend_cached(
        self, query: Tensor, keys: Tensor, values: Tensor, rows: CachedRows, attention: Attention
    ) -> Tensor:
        if not (attention.has_kernel and _are_fp32(query, keys, values)):
            return twins.attend_cached(query, keys, values, rows, attention)
        out, window = query.new_empty(query.shape), rows.length if attention.window is None else attention.window
        given = query.contiguous(), keys, values, rows.table, dense(rows.seats), dense(rows.lengths), out
        sizes = *query.shape, keys.shape[1], rows.table.stride(0), window
        self.library.call("attend_cached", *given, *sizes, float(attention.scale))
        return out

    def attends_unpadded(self, head_width: int) -> bool:
        return True

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, smoothing: float, factors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if len(targets) and not 0 <= targets.min() <= targets.max() < logits.shape[1]:
            raise IndexError(f"A target is outside the vocabulary of {logits.shape[1]} tokens.")
        if not (_are_fp32(logits, factors) and logits.is_contiguous()):
            return twins.cross_entropy(logits, targets, smoothing, factors)
        losses, hits = logits.new_empty(len(logits), 1), torch.empty(len(logits), 1, dtype=torch.bool)
        given = logits, dense(targets.long()), float(smoothing), dense(factors)
        self.library.call("cross_entropy", *given, *logits.shape, losses, hits)
        return losses, hits


def _are_fp32(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.dtype == torch.float32 for tensor in tensors)


def cpu_kernels(width: int, precision: str, *, builds: bool = True) -> CpuKernels | None:
    """For a model of this width, if they serve it in this precision."""
    serves = precision == "fp32" or (precision == "bf16" and _multiplies_bf16())
    if not (serves and width >= NARROWEST and (built := find_library(instructions(), builds=builds))):
        return None
    return CpuKernels(library=built, products=Products(built if matmul.prefers_onednn() else None, precision == "bf16"))


def gains_from_bf16() -> bool:
    """Only the processors on which that has been measured."""
    return _multiplies_bf16() and processor.family() >= _ZEN_5


def _multiplies_bf16() -> bool:
    return matmul.prefers_onednn() and "avx512bf16" in instructions()
