"""What the Triton kernels share: how vectors are grouped into tiles, and how dropout masks are read."""

from typing import Any

import torch
import triton
import triton.language as tl

from snugfit.kernels import masks

_LAST_OFFSET, _KEY_BITS = tl.constexpr(masks.BANK - 1), tl.constexpr(masks.KEY_BITS)
_POSITION_STRIDE, _LANE_STRIDE = tl.constexpr(masks.POSITION_STRIDE), tl.constexpr(masks.LANE_STRIDE)
_TILE = 2048


def tiling(width: int) -> dict[str, int]:
    """A tile is `ROWS` whole vectors, each in a `BLOCK` of a power of 2."""
    block = triton.next_power_of_2(width)
    return {"ROWS": max(1, _TILE // block), "BLOCK": block, "num_warps": min(16, max(4, block // 512))}


def mask_arguments(dropout: masks.Dropout | None, width: int) -> dict[str, Any]:
    """For a kernel that calls `kept`."""
    if not dropout:
        return {"keys": None, "bank": None, "salt": 0, "gain": 1.0}
    bank = masks.bank(dropout.rate, 1, width, torch.int8, dropout.keys.device)
    return {"keys": dropout.keys.contiguous(), "bank": bank, "salt": dropout.salt, "gain": 1 / (1 - dropout.rate)}


@triton.jit
def place(row_key: tl.tensor, position: tl.tensor, head: tl.tensor) -> tl.tensor:
    return row_key + position.to(tl.int64) * _POSITION_STRIDE + head.to(tl.int64) * _LANE_STRIDE


@triton.jit
def kept(key: tl.tensor, columns: tl.tensor, inside: tl.tensor, bank: tl.tensor, salt: tl.tensor) -> tl.tensor:
    """Ones and zeros of [keys, columns]: the masks of `masks.Dropout`."""
    offset = ((key & _KEY_BITS) * salt >> 24) & _LAST_OFFSET
    return tl.load(bank + offset[:, None] + columns[None, :], mask=inside, other=0).to(tl.float32)
