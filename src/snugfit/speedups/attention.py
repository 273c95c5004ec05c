"""Attention with dropout or a bias, for long rows on a CPU: a row and a few heads at a time.

No padding is computed, and a block's scores stay in the cache. Short rows are faster side by side, in one product.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.batching import Rows
from snugfit.kernels.masks import masked

# It pays from so many scores in a micro-batch, and in each of its rows.
LEAST_SCORES, LEAST_IN_ROW = 2**21, 2**16
BLOCK_SCORES = 2**18


def serves(query: Tensor, key: Tensor) -> bool:
    heads, rows, length, _ = query.shape
    in_row = heads * length * key.shape[2]
    is_plain = query.is_cpu and query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and rows > 1 and in_row >= LEAST_IN_ROW and rows * in_row >= LEAST_SCORES


@dataclass(frozen=True)
class Block:
    heads: slice
    row: int
    query_count: int
    key_count: int

    def queries(self, grid: Tensor) -> Tensor:
        return grid[self.heads, self.row, : self.query_count]

    def keys(self, grid: Tensor) -> Tensor:
        return grid[self.heads, self.row, : self.key_count]

    def pairs(self, grid: Tensor) -> Tensor:
        """All heads, or all rows, may share one entry of `grid`."""
        heads, row = self.heads if len(grid) > 1 else slice(None), self.row if grid.shape[1] > 1 else 0
        return grid[heads, row, : self.query_count, : self.key_count]


def blocks(heads: int, query_counts: Rows, key_counts: Rows) -> list[Block]:
    found = []
    for row, (queries, keys) in enumerate(zip(query_counts.tolist(), key_counts.tolist(), strict=True)):
        # Threads share out the heads, so an even number of them keeps two busy.
        size = 2 * max(1, BLOCK_SCORES // max(1, 2 * queries * keys))
        found += [Block(slice(first, first + size), row, queries, keys) for first in range(0, heads, size)]
    return found


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, allowed: Tensor, scale: float,
    offsets: Tensor | None, rate: float, parts: list[Block],
) -> Tensor:  # fmt: skip
    """On grids. `bias` is scaled with the scores, and `offsets` place the dropout's masks."""
    barred = torch.where(allowed, 0.0, -torch.inf)[None]
    return _Attention.apply(query, key, value, bias, barred, scale, offsets, rate, parts, torch.is_grad_enabled())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, barred: Tensor, scale: float,
        offsets: Tensor | None, rate: float, parts: list[Block], keeps: bool,
    ) -> Tensor:  # fmt: skip
        mixed, kept = value.new_zeros(*query.shape[:3], value.shape[3]), []
        for block in parts:
            weights = block.queries(query) @ block.keys(key).mT
            if bias is not None:
                weights += block.pairs(bias)
            torch.softmax(torch.add(block.pairs(barred), weights, alpha=scale, out=weights), -1, out=weights)
            dropped = weights if offsets is None else masked(weights, block.queries(offsets), rate)
            block.queries(mixed).copy_(dropped @ block.keys(value))
            kept += [weights] * keeps
        ctx.save_for_backward(query, key, value, *kept)
        ctx.scale, ctx.offsets, ctx.rate, ctx.parts = scale, offsets, rate, parts
        ctx.bias_shape = None if bias is None else bias.shape
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        for_query, for_key, for_value = map(torch.zeros_like, (query, key, value))
        for_bias = query.new_zeros(ctx.bias_shape) if ctx.needs_input_grad[3] else None
        for block, weights in zip(ctx.parts, kept, strict=True):
            dropped = weights if ctx.offsets is None else masked(weights, block.queries(ctx.offsets), ctx.rate)
            own = block.queries(gradient).contiguous()
            block.keys(for_value).copy_(dropped.mT @ own)
            slopes = ((own if ctx.scale == 1 else own * ctx.scale) @ block.keys(value).mT).mul_(dropped)
            slopes.addcmul_(weights, slopes.sum(-1, keepdim=True), value=-1)
            block.queries(for_query).copy_(slopes @ block.keys(key))
            block.keys(for_key).copy_(slopes.mT @ block.queries(query))
            if for_bias is not None:
                block.pairs(for_bias).add_(slopes)
        return for_query, for_key, for_value, for_bias, None, None, None, None, None, None
