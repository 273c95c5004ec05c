"""Matrix products on a CPU, with the functions of `runtime.matmul`: by snugfit's kernel where that is faster."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.kernels.cpu.library import Library
from snugfit.runtime import matmul


@dataclass(frozen=True)
class Products:
    """Without a `library`, torch multiplies. With `half`, both sides are rounded to bf16, and their sum is fp32."""

    library: Library | None = None
    half: bool = False

    def multiply(
        self, left: Tensor, right: Tensor, out: Tensor | None = None, *, adds: bool = False, scale: float = 1.0,
        bias: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """`left @ right` times `scale`, plus `bias`; or if it `adds`, plus what `out` holds."""
        out = left.new_empty(len(left), right.shape[1]) if out is None else out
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

    def serves(self, inputs: Tensor, weight: Tensor) -> bool:
        return bool(self.library) and inputs.dtype == weight.dtype == torch.float32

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
