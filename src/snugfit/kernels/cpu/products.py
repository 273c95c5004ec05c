"""Matrix products on a CPU, with the functions of `runtime.matmul`: by snugfit's kernel where that is faster."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.cpu.library import Library
from snugfit.runtime import matmul

# The multiplications of one product in a batch, below which a call for each costs more than it saves.
LEAST_BATCHED = 2**19
# The rows for which reading the weights in place is faster than torch's product, as measured on Zen 3.
FEW_ROWS = range(2, 257)


@dataclass(frozen=True)
class Products:
    """Without a `library`, torch multiplies. With `half`, both sides are rounded to bf16, and their sum is fp32.

    `few_rows` has the kernel for decoding. It is not for training, where a sum's order must not depend on the rows.
    """

    library: Library | None = None
    half: bool = False
    few_rows: Library | None = None

    def multiply(
        self, left: Tensor, right: Tensor, out: Tensor | None = None, *, adds: bool = False, scale: float = 1.0,
        bias: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """`left @ right` times `scale`, plus `bias`; or if it `adds`, plus what `out` holds."""
        out = left.new_empty(len(left), right.shape[1]) if out is None else out
        if self.few_rows and not adds and scale == 1 and _suits_few_rows(left, right, out):
            given = left.contiguous(), right, bias, out, out.stride(0)
            self.few_rows.call("few_rows", *given, *out.shape, len(right))
            return out
        if not (self.library and left.numel() and right.numel() and out.stride(1) == 1):
            base = out if bias is None else bias
            return torch.addmm(base, left, right, beta=adds or bias is not None, alpha=scale, out=out)
        if (len(out), left.shape[1], out.shape[1]) != (len(left), *right.shape) or not (
            left.dtype == right.dtype == out.dtype == torch.float32
        ):
            raise ValueError(
                f"Cannot multiply {left.dtype} {left.shape} by {right.dtype} {right.shape} into {out.shape}"
            )
        left, right = (side if 1 in side.stride() else side.contiguous() for side in (left, right))
        sides = left, *left.stride(), right, *right.stride(), out, out.stride(0)
        self.library.call("product", *sides, *out.shape, len(right), float(scale), adds, bias, self.half)
        return out

    def batched(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right`, with a gradient."""
        is_apt = left.dim() == right.dim() == 3 and len(left) == len(right) and self.serves(left, right)
        pays = is_apt and left.shape[1:].numel() * right.shape[2] >= LEAST_BATCHED
        return _Batched.apply(left, right, self) if pays else left @ right

    def serves(self, inputs: Tensor, weight: Tensor) -> bool:
        return bool(self.library or self.few_rows) and inputs.dtype == weight.dtype == torch.float32

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = inputs.new_empty(*inputs.shape[:-1], len(weight))
        self.multiply(inputs.reshape(-1, inputs.shape[-1]), weight.T, out.view(-1, len(weight)), bias=bias)
        return out

    def linear_into(self, out: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        if not self.serves(inputs, weight):
            return matmul.linear_into(out, inputs, weight)
        return self.multiply(inputs, weight.T, out)

    def back_through(self, slopes: Tensor, weight: Tensor) -> Tensor:
        return self.linear(slopes, weight.T) if self.serves(slopes, weight) else slopes @ weight

    def add_gradient(self, gradient: Tensor, slopes: Tensor, inputs: Tensor) -> None:
        self.multiply(slopes.T, inputs, gradient, adds=True)


def _suits_few_rows(left: Tensor, right: Tensor, out: Tensor) -> bool:
    fits = (len(out), left.shape[1], out.shape[1]) == (len(left), *right.shape) and right.numel() > 0
    is_dense = right.T.is_contiguous() and out.stride(1) == 1
    return fits and is_dense and len(left) in FEW_ROWS and left.dtype == right.dtype == out.dtype == torch.float32


class _Batched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, products: Products) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.products = products
        return _each(products, left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), (for_left, for_right, _) = ctx.saved_tensors, ctx.needs_input_grad
        d_left = _each(ctx.products, gradient, right.mT) if for_left else None
        return d_left, _each(ctx.products, left.mT, gradient) if for_right else None, None


def _each(products: Products, left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty(*left.shape[:2], right.shape[2])
    for operands in zip(left, right, out, strict=True):
        products.multiply(*operands)
    return out
