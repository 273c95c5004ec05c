"""Rotary positions for queries and keys, in the tensor that also holds the values."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.tiles import tiling


@triton.jit(do_not_specialize=["count"])
def _rotate(
    values: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, count: tl.tensor, sign: tl.tensor,
    HEADS: tl.constexpr, TURNED: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    vectors, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = (vectors < count)[:, None] & (columns < HALF)[None, :]
    turned = inside & (vectors % HEADS < TURNED)[:, None]
    cells = vectors[:, None] * 2 * HALF + columns[None, :]
    angles = (vectors // HEADS)[:, None] * 2 * HALF + columns[None, :]
    along = tl.load(cos + angles, mask=turned, other=1.0).to(tl.float32)
    across = tl.load(sin + angles, mask=turned, other=0.0).to(tl.float32) * sign
    low = tl.load(values + cells, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(values + cells + HALF, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + cells, low * along - high * across, mask=inside)
    tl.store(out + cells + HALF, high * along + low * across, mask=inside)


def _launch(values: Tensor, cos: Tensor, sin: Tensor, heads: int, sign: float) -> Tensor:
    values, (tokens, all_heads, width) = values.contiguous(), values.shape
    out, count, options = torch.empty_like(values), tokens * all_heads, tiling(width // 2)
    _rotate[(triton.cdiv(count, options["ROWS"]),)](
        values, cos, sin, out, count, sign, all_heads, heads, width // 2, **options
    )
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        ctx.angles = cos, sin, heads
        return _launch(values, cos, sin, heads, 1.0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin, heads = ctx.angles
        return _launch(gradient, cos, sin, heads, -1.0), None, None, None


def rotate(values: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """The two halves of `cos` and of `sin` are equal, so only the first is read."""
    return _Rotate.apply(values, cos.contiguous(), sin.contiguous(), heads)
