"""Dropout masks that follow from a key: each is a window into one fixed bank of zeros and ones."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.utils import rng as keys

BANK = 2**20
KEY_BITS = 2**31 - 1
POSITION_STRIDE, LANE_STRIDE = 0x4F1BBCDD, 0x6A09E667


@dataclass(frozen=True)
class Dropout:
    """One call of dropout. `keys` has one for each vector along the last dimension; in attention, for each row."""

    rate: float
    salt: int
    keys: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        return _Drop.apply(values, offsets(self.keys, self.salt), self.rate)


def place(row_key: Tensor | int, position: Tensor, lane: Tensor | None = None) -> Tensor:
    """The key of a position in a row; in attention, the lane is the head."""
    key = row_key + position * POSITION_STRIDE
    return key if lane is None else key + lane * LANE_STRIDE


def offsets(key: Tensor, salt: int) -> Tensor:
    """Where the windows start."""
    return ((key & KEY_BITS) * salt >> 24) & (BANK - 1)


class _Drop(torch.autograd.Function):
    """Keeps the offsets for the backward pass, not the mask."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, rate: float) -> Tensor:
        ctx.offsets, ctx.rate = offsets, rate
        # Autograd forbids writing to a view that is made here, and Longformer writes to its dropout's result.
        return masked(values, offsets, rate).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return masked(gradient, ctx.offsets, ctx.rate), None, None


def masked(values: Tensor, offsets: Tensor, rate: float) -> Tensor:
    width = values.shape[-1]
    # A bank that holds the scale spares a pass over the values, but half precision would round the scale.
    scale, holds_scale = 1 / (1 - rate), values.dtype == torch.float32
    kept = bank(rate, scale if holds_scale else 1, width, values.dtype, values.device)
    if values.device.type == "xla":  # It has no views, and would build every window.
        mask = kept[offsets[..., None] + torch.arange(width, device=kept.device)]
    else:
        windows = kept.unfold(0, width, 1)
        # index_select is the faster on a CPU, but other devices may first copy all the overlapping windows.
        mask = windows.index_select(0, offsets.flatten()).view(values.shape) if values.is_cpu else windows[offsets]
    mask.mul_(values)
    return mask if holds_scale else mask.mul_(scale)


def bank(rate: float, scale: float, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Long enough for a window of this width at any offset."""
    return _bank(rate, scale, -(-width // 2**14) * 2**14, dtype, device)


@cache  # A CUDA graph goes on reading a bank, so none is ever freed.
def _bank(rate: float, scale: float, overhang: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    blocks = np.split(np.arange(BANK + overhang), range(2**16, BANK + overhang, 2**16))
    kept = np.concatenate([keys.mix(keys.BANK, block) >= np.uint64(rate * 2**64) for block in blocks])
    return torch.from_numpy(kept).to(dtype).mul_(scale).to(device)
