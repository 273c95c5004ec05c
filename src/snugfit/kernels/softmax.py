"""Attention's mask, softmax and dropout on a padded grid. The products around it stay with cuBLAS.

This serves fp32, and cards such as the T4, whose tensor cores Triton does not use.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.arguments import Attention
from snugfit.kernels.tiles import kept, mask_arguments, place, tiling

# Each power of 2 is compiled once, so short rows share one.
_LEAST_COLUMNS = 64


@triton.jit(do_not_specialize=["count", "rows", "queries", "width", "behind", "ahead", "salt"])
def _softmax(
    scores: tl.tensor, gradient: tl.tensor, out: tl.tensor, lengths: tl.tensor,
    count: tl.tensor, rows: tl.tensor, queries: tl.tensor, width: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    keys: tl.tensor, bank: tl.tensor, salt: tl.tensor, gain: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Given the `gradient` of the weights, `out` gets that of the scores."""
    vectors, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    position, row = vectors % queries, vectors // queries % rows
    inside = (vectors < count)[:, None] & (columns < width)[None, :]
    cells, distance = vectors[:, None] * width + columns[None, :], position[:, None] - columns[None, :]
    seen = inside & (columns[None, :] < tl.load(lengths + row)[:, None]) & (distance <= behind) & (-distance <= ahead)
    found = tl.where(seen, tl.load(scores + cells, mask=seen, other=0.0).to(tl.float32), -1e30)
    weights = tl.where(seen, tl.exp(found - tl.max(found, 1)[:, None]), 0.0)
    weights /= tl.maximum(tl.sum(weights, 1), 1e-30)[:, None]
    result = weights
    if keys is not None:
        key = place(tl.load(keys + row), position, vectors // queries // rows)
        result = weights * gain * kept(key, columns, seen, bank, salt)
    if gradient is not None:
        result *= tl.load(gradient + cells, mask=seen, other=0.0).to(tl.float32)
        result -= weights * tl.sum(result, 1)[:, None]
    tl.store(out + cells, result, mask=inside)


def _launch(scores: Tensor, gradient: Tensor | None, attention: Attention) -> Tensor:
    (heads, rows, queries, width), out = scores.shape, torch.empty_like(scores)
    count, options = heads * rows * queries, tiling(max(width, _LEAST_COLUMNS))
    _softmax[(triton.cdiv(count, options["ROWS"]),)](
        scores, gradient, out, attention.keys.lengths, count, rows, queries, width, *attention.reach,
        **mask_arguments(attention.dropout, width), **options,
    )  # fmt: skip
    return out


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, attention: Attention) -> Tensor:
        ctx.save_for_backward(scores)
        ctx.attention = attention
        return _launch(scores, None, attention)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _launch(ctx.saved_tensors[0], gradient.contiguous(), ctx.attention), None


def softmax(scores: Tensor, attention: Attention) -> Tensor:
    return _Softmax.apply(scores.contiguous(), attention.without_bias())
