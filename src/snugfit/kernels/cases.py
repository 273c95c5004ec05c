"""Small inputs on which each kernel must match its twin, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from snugfit.kernels import TWINS, Attention, Bias, CachedRows, Dropout, Kernels, Norm, Rows

# Rounding stays several times under these. A wrong mask or position gives over 1e-1.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Rows of one token, of part of a block, and of more than one block.
_LENGTHS = (70, 1, 23)
_TOKENS = sum(_LENGTHS)


@dataclass
class Inputs:
    """The same numbers each time, rounded to `dtype`. If `is_exact`, they are then held in fp32."""

    device: torch.device
    dtype: torch.dtype
    is_exact: bool = False
    leaves: list[Tensor] = field(default_factory=list)
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def held(self) -> torch.dtype:
        return torch.float32 if self.is_exact else self.dtype

    def numbers(self, *shape: int, wide: bool = False) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device="cpu").to(self.dtype)
        return values.to(self.device, torch.float32 if wide else self.held)

    def leaf(self, *shape: int, wide: bool = False) -> Tensor:
        self.leaves.append(self.numbers(*shape, wide=wide).requires_grad_())
        return self.leaves[-1]

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, device="cpu").to(self.device)

    def dropout(self, count: int) -> Dropout:
        return Dropout(0.25, 2**31 - 19, self.integers(2**40, count))


Case = Callable[[Kernels, Inputs], list[Tensor]]


def norm(kernels: Kernels, inputs: Inputs, centred: bool, adds: bool, post: bool, width: int = 200) -> list[Tensor]:
    spec = Norm(inputs.leaf(width, wide=True), inputs.leaf(width, wide=True) if centred else None, 1e-6, centred)
    branch, dropout = (inputs.leaf(_TOKENS, width), inputs.dropout(_TOKENS)) if adds else (None, None)
    return [*kernels.add_norm(inputs.leaf(_TOKENS, width, wide=True), branch, dropout, spec, inputs.held, post)]


def activation(kernels: Kernels, inputs: Inputs, kind: str, gated: bool, width: int = 72) -> list[Tensor]:
    residual = inputs.leaf(_TOKENS, width, wide=True) if kind == "none" else None
    return [kernels.activate(inputs.leaf(_TOKENS, width * (1 + gated)), kind, gated, inputs.dropout(_TOKENS), residual)]


def rotary(kernels: Kernels, inputs: Inputs, width: int = 48) -> list[Tensor]:
    angles = inputs.numbers(_TOKENS, width // 2, wide=True).repeat(1, 2)
    return [kernels.rotate(inputs.leaf(_TOKENS, 4, width), angles.cos(), angles.sin(), 3)]


def attention(
    kernels: Kernels, inputs: Inputs, drops: bool = True, bias: str = "", causal: bool = False,
    window: int | None = None, across: bool = False, width: int = 64,
) -> list[Tensor]:  # fmt: skip
    """Two query heads share a key head."""
    rows, length = Rows.of(_LENGTHS, inputs.device), max(_LENGTHS)
    spec = Attention(rows, rows, width**-0.5, causal, window, inputs.dropout(len(rows)) if drops else None)
    query, key, value = inputs.leaf(_TOKENS, 4, width).split([2, 1, 1], 1)
    if across:
        query, spec = inputs.leaf(9, 2, width), replace(spec, queries=Rows.of([3, 5, 1], inputs.device))
    if bias == "pairs":
        spec = replace(spec, bias=Bias(inputs.leaf(2, length, length, wide=True)))
    elif bias == "relative":
        terms = inputs.leaf(2, _TOKENS, 9), inputs.leaf(2, _TOKENS, 9)
        spec = replace(spec, bias=Bias(None, *terms, inputs.integers(9, length, length)))
    return [kernels.attend(query, key, value, spec)]


def continued(kernels: Kernels, inputs: Inputs, window: int | None = None, width: int = 64) -> list[Tensor]:
    """The queries are each row's last tokens."""
    keys, counts = Rows.of(_LENGTHS, inputs.device), (55, 1, 2)
    ends = zip(accumulate(_LENGTHS), counts, strict=True)
    places = torch.cat([torch.arange(end - count, end, device=inputs.device) for end, count in ends])
    spec = Attention(Rows.of(counts, inputs.device), keys, width**-0.5, True, window, places=places)
    key, value = inputs.leaf(_TOKENS, 2, width).split(1, 1)
    return [kernels.attend(inputs.leaf(sum(counts), 2, width), key, value, spec)]


def decoding(kernels: Kernels, inputs: Inputs, window: int | None = None, width: int = 64) -> list[Tensor]:
    rows, length = Rows.of(_LENGTHS, inputs.device), max(_LENGTHS)
    cached = CachedRows(inputs.integers(99, 5, 80).int(), inputs.integers(5, len(rows)), rows.lengths, length)
    query, keys, values = (inputs.numbers(*shape, width) for shape in ((len(rows), 6), (99, 2), (99, 2)))
    return [kernels.attend_cached(query, keys, values, cached, Attention(rows, rows, width**-0.5, True, window))]


def loss(kernels: Kernels, inputs: Inputs, smoothing: float = 0.1, width: int = 5003) -> list[Tensor]:
    logits, targets = 3 * inputs.numbers(4, width, wide=True), inputs.integers(width, 4, 1)
    logits = logits.to(inputs.dtype).to(inputs.held)
    targets[0] = logits[0].argmax()
    return [*kernels.cross_entropy(logits, targets, smoothing, inputs.numbers(4, 1, wide=True)), logits]


TRIALS: dict[str, list[Case]] = {
    "norm": [partial(norm, centred=True, adds=True, post=True), partial(norm, centred=False, adds=False, post=False)],
    "activation": [partial(activation, kind="silu", gated=True)],
    "rotary": [rotary],
    "loss": [loss],
    "softmax": [partial(attention, causal=True, window=20)],
    "attention": [partial(attention, bias="relative"), partial(attention, bias="pairs", causal=True, window=20)],
    "decoding": [decoding, partial(decoding, window=20)],
    "varlen": [partial(attention, drops=False, causal=True), partial(attention, drops=False, window=20)],
}


def difference(tried: str | Kernels, case: Case, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative distance of an output or a gradient from the twin's, which runs in fp32 on the CPU."""

    def results(kernels: Kernels, inputs: Inputs) -> list[Tensor]:
        outputs = case(kernels, inputs)
        if inputs.leaves:
            slopes = [inputs.numbers(*output.shape).to(output.dtype) for output in outputs]
            outputs += torch.autograd.grad(outputs, inputs.leaves, slopes)
        return [output.detach().cpu().float() for output in outputs]

    found = results(Kernels(frozenset([tried])) if isinstance(tried, str) else tried, Inputs(device, dtype))
    expected = results(TWINS, Inputs(torch.device("cpu"), dtype, is_exact=True))
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]).max())
