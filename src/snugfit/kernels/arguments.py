"""What a kernel and its plain twin both take."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.masks import Dropout


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it is `centred`, or else RMSNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool


@dataclass(frozen=True)
class Rows:
    """Packed rows, none longer than `length`. `cells` has each token's place in a grid of [rows, length]."""

    starts: Tensor
    lengths: Tensor
    cells: Tensor
    length: int
    masks: dict[object, Tensor] = field(default_factory=dict)
    """Attention masks, which all layers share."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Rows":
        counts = torch.tensor(lengths)
        cells = (torch.arange(max(lengths)) < counts[:, None]).flatten().nonzero()[:, 0]
        return cls((counts.cumsum(0) - counts).to(device), counts.to(device), cells.to(device), max(lengths))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def bounds(self) -> Tensor:
        """Where each row starts, and where the last one ends."""
        return torch.cat([self.starts, self.starts[-1:] + self.lengths[-1:]]).int()

    @cached_property
    def columns(self) -> Tensor:
        return torch.arange(self.length, device=self.lengths.device)

    @cached_property
    def real(self) -> Tensor:
        return self.columns < self.lengths[:, None]

    @cached_property
    def _sources(self) -> Tensor:
        return (self.starts[:, None] + self.columns * self.real).flatten()

    def to_grid(self, packed: Tensor) -> Tensor:
        """From [tokens, heads, width] to [heads, rows, length, width].

        Padding repeats its row's first token. It must be masked: any gradient that reaches it is lost.
        """
        return _Gather.apply(packed, self._sources, self.cells).unflatten(1, (len(self), self.length))

    def from_grid(self, grid: Tensor) -> Tensor:
        return grid.flatten(1, 2).transpose(0, 1).index_select(0, self.cells)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, sources: Tensor, cells: Tensor) -> Tensor:
        ctx.cells = cells
        return packed.transpose(0, 1).index_select(1, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.transpose(0, 1).index_select(0, ctx.cells), None, None


@dataclass(frozen=True)
class Bias:
    """Added to the score of query i and key j, before scaling.

    `pairs` is [heads, length, length], the same for every row, as in T5. `by_query` and `by_key` are
    [heads, tokens, distances], as in DeBERTa: the pair takes the entry `index[i, j]` of its query and of its key.
    """

    pairs: Tensor | None = None
    by_query: Tensor | None = None
    by_key: Tensor | None = None
    index: Tensor | None = None


@dataclass(frozen=True)
class CachedRows:
    """Rows in a KV cache of [slots, heads, width]. `table[seat, position]` is a token's slot, as int32.

    Each row has its seat in `seats` and its number of tokens in `lengths`. None is longer than `length`.
    """

    table: Tensor
    seats: Tensor
    lengths: Tensor
    length: int


@dataclass(frozen=True)
class Attention:
    """`window` is how many positions away a key may be. `cap` bounds the scores by a tanh, as in Gemma 2. `sinks` has a
    further score for each head, which takes its share of the weights and has no value, as in gpt-oss.

    If the queries are only the last tokens of each row of keys, `places` has each one's place among the keys.
    """

    queries: Rows
    keys: Rows
    scale: float
    causal: bool = False
    window: int | None = None
    dropout: Dropout | None = None
    bias: Bias | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    places: Tensor | None = None

    @property
    def has_kernel(self) -> bool:
        return self.cap is None and self.sinks is None

    @property
    def reach(self) -> tuple[int, int]:
        """How far behind its query a key may be, and how far ahead."""
        behind = max(self.queries.length, self.keys.length) if self.window is None else self.window
        return behind, 0 if self.causal else behind

    def without_bias(self) -> "Attention":
        return replace(self, bias=None)

    def allowed(self) -> Tensor:
        """[rows, queries or 1, keys]"""
        kind, keys = (self.causal, self.window), self.keys
        if kind == (False, None):
            return keys.real[:, None]
        if kind not in keys.masks:
            behind = keys.columns[:, None] - keys.columns
            near = (behind <= self.reach[0]) & (behind >= -self.reach[1])
            # Padding may look at itself, or it could be left with nothing to look at.
            keys.masks[kind] = keys.real[:, None] & near | (behind == 0)
        return keys.masks[kind]
