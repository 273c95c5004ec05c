"""Attention of each row's last token over a KV cache, which is read where it lies. It needs no tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.arguments import Attention, CachedRows

_TILE = 4096


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend_cached(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, seats: tl.tensor, lengths: tl.tensor,
    out: tl.tensor, table_stride: tl.tensor, window: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    row, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    own, end = (row * HEADS + head) * WIDTH + columns, tl.load(lengths + row).to(tl.int32)
    asked = tl.load(query + own, mask=columns < WIDTH, other=0.0).to(tl.float32) * scale
    table += tl.load(seats + row) * table_stride
    best, total, mixed = tl.full([1], -1e30, tl.float32), tl.zeros([1], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(tl.maximum(0, end - 1 - window), end, TOKENS):
        positions = first + tl.arange(0, TOKENS)
        slots = tl.load(table + positions, mask=positions < end, other=0).to(tl.int64)
        cells = ((slots * KEY_HEADS + head // (HEADS // KEY_HEADS)) * WIDTH)[:, None] + columns[None, :]
        inside = (positions < end)[:, None] & (columns < WIDTH)[None, :]
        scores = tl.sum(tl.load(keys + cells, mask=inside, other=0.0).to(tl.float32) * asked[None, :], 1)
        scores = tl.where(positions < end, scores, -1e30)
        higher = tl.maximum(best, tl.max(scores, 0))
        weights, kept = tl.exp(scores - higher), tl.exp(best - higher)
        more = tl.sum(weights[:, None] * tl.load(values + cells, mask=inside, other=0.0).to(tl.float32), 0)
        best, total, mixed = higher, total * kept + tl.sum(weights, 0), mixed * kept + more
    tl.store(out + own, mixed / total, mask=columns < WIDTH)


def attend_cached(query: Tensor, keys: Tensor, values: Tensor, rows: CachedRows, attention: Attention) -> Tensor:
    query, (count, heads, width) = query.contiguous(), query.shape
    out, block = torch.empty_like(query), triton.next_power_of_2(width)
    window = rows.length if attention.window is None else attention.window
    _attend_cached[(count, heads)](
        query, keys, values, rows.table, rows.seats.contiguous(), rows.lengths.contiguous(), out, rows.table.stride(0),
        window, attention.scale, heads, keys.shape[1], width, block, max(16, _TILE // block),
    )  # fmt: skip
    return out
