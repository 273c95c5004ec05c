"""Dropout, the residual sum and LayerNorm or RMSNorm, in one kernel each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.arguments import Norm
from snugfit.kernels.masks import Dropout
from snugfit.kernels.tiles import kept, mask_arguments, tiling

# Each program of the backward pass leaves its own part of the weights' gradient.
_MOST_PROGRAMS = 512


@triton.jit
def _standardised(
    total: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr
) -> tl.tensor:
    if CENTRED:
        total = tl.where(inside, total - tl.sum(total, 1)[:, None] / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(total * total, 1) / WIDTH + eps)[:, None]
    return total * scale, scale


@triton.jit(do_not_specialize=["count", "salt"])
def _forward(
    residual: tl.tensor, branch: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    totals: tl.tensor, wide: tl.tensor, narrow: tl.tensor, count: tl.tensor, eps: tl.tensor,
    keys: tl.tensor, bank: tl.tensor, salt: tl.tensor, gain: tl.tensor,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = (rows < count)[:, None] & (columns < WIDTH)[None, :]
    cells = rows[:, None] * WIDTH + columns[None, :]
    total = tl.load(residual + cells, mask=inside, other=0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + cells, mask=inside, other=0.0).to(tl.float32)
        if keys is not None:
            added *= gain * kept(tl.load(keys + rows, mask=rows < count, other=0), columns, inside, bank, salt)
        total += added
        tl.store(totals + cells, total, mask=inside)
    normed, _ = _standardised(total, inside, eps, WIDTH, CENTRED)
    normed *= tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    if bias is not None:
        normed += tl.load(bias + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    tl.store(narrow + cells, normed, mask=inside)
    if wide is not None:
        tl.store(wide + cells, normed, mask=inside)


@triton.jit(do_not_specialize=["count", "salt"])
def _backward(
    totals: tl.tensor, weight: tl.tensor, d_totals: tl.tensor, d_wide: tl.tensor, d_narrow: tl.tensor,
    d_residual: tl.tensor, d_branch: tl.tensor, d_weights: tl.tensor, count: tl.tensor, eps: tl.tensor,
    keys: tl.tensor, bank: tl.tensor, salt: tl.tensor, gain: tl.tensor,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    factors = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    d_weight, d_bias = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        inside = (rows < count)[:, None] & (columns < WIDTH)[None, :]
        cells = rows[:, None] * WIDTH + columns[None, :]
        total = tl.load(totals + cells, mask=inside, other=0.0).to(tl.float32)
        standard, scale = _standardised(total, inside, eps, WIDTH, CENTRED)
        d_normed = tl.zeros([ROWS, BLOCK], tl.float32)
        if d_narrow is not None:
            d_normed += tl.load(d_narrow + cells, mask=inside, other=0.0).to(tl.float32)
        if d_wide is not None:
            d_normed += tl.load(d_wide + cells, mask=inside, other=0.0).to(tl.float32)
        d_weight += d_normed * standard
        d_bias += d_normed
        d_standard = d_normed * factors
        d_total = d_standard - standard * tl.sum(d_standard * standard, 1)[:, None] / WIDTH
        if CENTRED:
            d_total -= tl.sum(d_standard, 1)[:, None] / WIDTH
        d_total *= scale
        if d_totals is not None:
            d_total += tl.load(d_totals + cells, mask=inside, other=0.0).to(tl.float32)
        tl.store(d_residual + cells, d_total, mask=inside)
        if d_branch is not None:
            if keys is not None:
                d_total *= gain * kept(tl.load(keys + rows, mask=rows < count, other=0), columns, inside, bank, salt)
            tl.store(d_branch + cells, d_total, mask=inside)
    if d_weights is not None:
        own = d_weights + tl.program_id(0) * 2 * WIDTH + columns
        tl.store(own, tl.sum(d_weight, 0), mask=columns < WIDTH)
        tl.store(own + WIDTH, tl.sum(d_bias, 0), mask=columns < WIDTH)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor | None,
        dropout: Dropout | None, norm: Norm, dtype: torch.dtype, post: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        width = residual.shape[-1]
        totals = residual if branch is None else torch.empty_like(residual)
        wide, narrow = torch.empty_like(residual) if post else None, torch.empty_like(residual, dtype=dtype)
        options = {"count": residual.numel() // width, "eps": norm.eps, "WIDTH": width, "CENTRED": norm.centred}
        options |= tiling(width) | mask_arguments(dropout, width)
        tiles = triton.cdiv(options["count"], options["ROWS"])
        _forward[(tiles,)](residual, branch, weight, bias, totals, wide, narrow, **options)
        ctx.save_for_backward(totals, weight)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.programs, ctx.post = options, min(tiles, _MOST_PROGRAMS), post
        ctx.branch_dtype = None if branch is None else branch.dtype
        return totals if wide is None else wide, narrow

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        totals, weight = ctx.saved_tensors
        d_stream, d_narrow = (None if gradient is None else gradient.contiguous() for gradient in gradients)
        for_branch, for_weight, for_bias = ctx.needs_input_grad[1:4]
        d_residual = torch.empty_like(totals)
        d_branch = torch.empty_like(totals, dtype=ctx.branch_dtype) if for_branch else None
        parts = totals.new_empty(ctx.programs, 2, len(weight), dtype=torch.float32) if for_weight or for_bias else None
        d_totals, d_wide = (None, d_stream) if ctx.post else (d_stream, None)
        _backward[(ctx.programs,)](
            totals, weight, d_totals, d_wide, d_narrow, d_residual, d_branch, parts, **ctx.options
        )
        d_weight, d_bias = (None, None) if parts is None else parts.sum(0)
        return d_residual, d_branch, d_weight, d_bias if for_bias else None, None, None, None, None


def add_norm(
    residual: Tensor, branch: Tensor | None, dropout: Dropout | None, norm: Norm, dtype: torch.dtype, post: bool
) -> tuple[Tensor, Tensor]:
    branch = None if branch is None else branch.contiguous()
    return _AddNorm.apply(residual.contiguous(), branch, norm.weight, norm.bias, dropout, norm, dtype, post)
