"""Cross-entropy over a vocabulary and its gradient, in two passes over logits that stay in half precision."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_COLUMNS = 4096


@triton.jit
def _cross_entropy(
    logits: tl.tensor, targets: tl.tensor, factors: tl.tensor, losses: tl.tensor, hits: tl.tensor,
    smoothing: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    own, target = logits + row * WIDTH, tl.load(targets + row)
    right = tl.load(own + target).to(tl.float32)
    most, total, summed = right, tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for at in range(0, WIDTH, BLOCK):
        columns = at + tl.arange(0, BLOCK)
        found = tl.load(own + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        summed += tl.sum(found, 0)
        found = tl.where(columns < WIDTH, found, -1e30)
        higher = tl.maximum(most, tl.max(found, 0))
        total = total * tl.exp(most - higher) + tl.sum(tl.exp(found - higher), 0)
        most = higher
    aimed = right - most + tl.where(smoothing > 0, smoothing * (summed / WIDTH - right), 0.0)
    tl.store(losses + row, tl.log(total) - aimed)
    tl.store(hits + row, right == most)
    if factors is not None:
        factor = tl.load(factors + row).to(tl.float32)
        tl.debug_barrier()  # No thread overwrites a logit that another has yet to read.
        for at in range(0, WIDTH, BLOCK):
            columns = at + tl.arange(0, BLOCK)
            found = tl.load(own + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
            wanted = tl.where(columns == target, 1 - smoothing, 0.0) + smoothing / WIDTH
            chances = tl.exp(tl.minimum(found - most, 0.0)) / total
            tl.store(own + columns, factor * (chances - wanted), mask=columns < WIDTH)


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    (count, width), factors = logits.shape, None if factors is None else factors.contiguous()
    losses, hits = (logits.new_empty(count, 1, dtype=dtype) for dtype in (torch.float32, torch.bool))
    block = min(_MOST_COLUMNS, triton.next_power_of_2(width))
    if count:
        _cross_entropy[(count,)](
            logits, targets.contiguous(), factors, losses, hits, float(smoothing), width, block, num_warps=8
        )
    return losses, hits
