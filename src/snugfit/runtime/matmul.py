"""A layer's matrix products, by the faster of torch's two libraries for this CPU.

torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors. There oneDNN is twice as fast.
The choice follows the processor and never a timing, so that a resumed run adds its numbers in the same order.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.runtime import processor

# A smaller weight does not repay the call.
SMALLEST = 2**16
# A larger one, such as a vocabulary's, is taken so many rows at a time, which keeps every copy small.
BLOCK = 4096
# MKL is a third faster with a vocabulary's rows taken so many at a time, which stay in the cache.
CACHED_ROWS = 512


@cache
def prefers_onednn() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and processor.is_amd()


def serves(inputs: Tensor, weight: Tensor) -> bool:
    is_plain = weight.is_cpu and weight.dtype == inputs.dtype == torch.float32
    return is_plain and weight.numel() >= SMALLEST and inputs.numel() > 0 and prefers_onednn()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`, with no gradient."""
    if not serves(inputs, weight):
        return functional.linear(inputs, weight, bias)
    found = _product(_filled(inputs.reshape(-1, inputs.shape[-1])), weight, bias)
    return found.resize_(*inputs.shape[:-1], len(weight))


def linear_into(out: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    if serves(inputs, weight):
        filled = _filled(inputs)
        for columns, block in zip(out.split(BLOCK, 1), weight.split(BLOCK), strict=True):
            columns.copy_(_product(filled, block)[: len(inputs)])
    elif weight.is_cpu and weight.dtype == torch.float32:
        for columns, block in zip(out.split(CACHED_ROWS, 1), weight.split(CACHED_ROWS), strict=True):
            torch.mm(inputs, block.T, out=columns)
    else:
        torch.mm(inputs, weight.T, out=out)
    return out


def back_through(slopes: Tensor, weight: Tensor) -> Tensor:
    """`slopes @ weight`: the gradient of a linear layer's inputs."""
    if not serves(slopes, weight):
        return slopes @ weight
    blocks = zip(slopes.split(BLOCK, -1), weight.split(BLOCK), strict=True)
    found = (linear(columns, block.T) for columns, block in blocks)
    total = next(found)
    for more in found:
        total += more
    return total


def add_gradient(gradient: Tensor, slopes: Tensor, inputs: Tensor) -> None:
    """Add `slopes.T @ inputs`: the gradient of a linear layer's weight."""
    if not serves(slopes, gradient):
        gradient.addmm_(slopes.T, inputs)
        return
    filled = _filled(inputs)
    for rows, columns in zip(gradient.split(BLOCK), slopes.split(BLOCK, 1), strict=True):
        rows += _product(_filled(columns).T, filled.T)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def missing(rows: int) -> int:
    """Up to the next of a few counts, since oneDNN builds and keeps a kernel for each shape."""
    return -rows % (8 if rows < 64 else 32)


def _filled(rows: Tensor) -> Tensor:
    count = missing(len(rows))
    return torch.cat([rows, rows.new_zeros(count, rows.shape[1])]) if count else rows.contiguous()
