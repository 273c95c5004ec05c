"""An activation, gated or not, with dropout and a residual sum, in one kernel each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.masks import Dropout
from snugfit.kernels.tiles import kept, mask_arguments, tiling

_MOST_COLUMNS = 512


@triton.jit
def _with_slope(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The activation and its derivative. All but "none" are x times a share between 0 and 1."""
    if KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        rise = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif KIND == "silu":
        share = tl.sigmoid(x)
        rise = share * (1 - share)
    elif KIND == "relu":
        share = tl.where(x > 0, 1.0, 0.0)
        rise = tl.zeros_like(x)
    else:
        share = tl.zeros_like(x) + 1.0
        rise = tl.zeros_like(x)
    return x * share, share + x * rise


@triton.jit(do_not_specialize=["count", "salt"])
def _activate(
    values: tl.tensor, residual: tl.tensor, gradient: tl.tensor, out: tl.tensor, count: tl.tensor,
    keys: tl.tensor, bank: tl.tensor, salt: tl.tensor, gain: tl.tensor,
    KIND: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Given the `gradient` of the result, `out` gets that of the values."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (rows < count)[:, None] & (columns < WIDTH)[None, :]
    cells = rows[:, None] * WIDTH + columns[None, :]
    own, x = cells, tl.zeros([ROWS, BLOCK], tl.float32)
    factor = x + gain
    if keys is not None:
        factor *= kept(tl.load(keys + rows, mask=rows < count, other=0), columns, inside, bank, salt)
    if gradient is not None:
        factor *= tl.load(gradient + cells, mask=inside, other=0.0).to(tl.float32)
    if GATED:
        own += rows[:, None] * WIDTH
    if values is not None:
        x = tl.load(values + own, mask=inside, other=0.0).to(tl.float32)
    active, slope = _with_slope(x, KIND)
    if GATED:
        if gradient is not None:
            tl.store(out + own + WIDTH, factor * active, mask=inside)
        factor *= tl.load(values + own + WIDTH, mask=inside, other=0.0).to(tl.float32)
    if gradient is not None:
        tl.store(out + own, factor * slope, mask=inside)
    else:
        result = factor * active
        if residual is not None:
            result += tl.load(residual + cells, mask=inside, other=0.0).to(tl.float32)
        tl.store(out + cells, result, mask=inside)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, residual: Tensor | None, kind: str, gated: bool, dropout: Dropout | None
    ) -> Tensor:
        count, width = len(values), values.shape[1] // (1 + gated)
        out = values.new_empty(count, width) if residual is None else torch.empty_like(residual)
        options = {"count": count, "KIND": kind, "GATED": gated, "WIDTH": width}
        options |= tiling(min(width, _MOST_COLUMNS)) | mask_arguments(dropout, width)
        ctx.grid = triton.cdiv(count, options["ROWS"]), triton.cdiv(width, options["BLOCK"])
        _activate[ctx.grid](values, residual, None, out, **options)
        ctx.save_for_backward(values if gated or kind != "none" else None)
        ctx.options, ctx.shape, ctx.dtype = options, values.shape, values.dtype
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        d_values = gradient.new_empty(ctx.shape, dtype=ctx.dtype)
        _activate[ctx.grid](*ctx.saved_tensors, None, gradient.contiguous(), d_values, **ctx.options)
        return d_values, gradient if ctx.needs_input_grad[1] else None, None, None, None


def activate(values: Tensor, kind: str, gated: bool, dropout: Dropout | None, residual: Tensor | None) -> Tensor:
    residual = None if residual is None else residual.contiguous()
    return _Activate.apply(values.contiguous(), residual, kind, gated, dropout)
