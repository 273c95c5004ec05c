"""A micro-batch as one list of real tokens. Only attention sees rows, side by side in a padded grid."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from snugfit.data.store.tokens import Tokens
from snugfit.kernels import Attention, Rows
from snugfit.kernels.masks import place
from snugfit.runtime.device import upload
from snugfit.speedups import attention
from snugfit.speedups.dropout import KeyedDropout, Masks
from snugfit.speedups.prefixes import Prefixes


@dataclass(frozen=True)
class WholeRows:
    """The rows with their shared prefixes, as attention reads them. The tensors are those of `Prefixes`."""

    layout: "Layout"
    own: Tensor
    spread: Tensor


class Layout:
    """Where the tokens are, in rows no longer than `length`. Grids are [heads, rows, length, head width].

    With `whole`, a prefix that rows share is among the tokens only once. In generation, earlier tokens are in a cache,
    and `cached` does the attention.
    """

    whole: WholeRows | None = None
    cached: Callable[[Tensor, Tensor, Tensor, Attention], Tensor] | None = None

    def __init__(self, by_token: Iterable[Tensor], by_row: Iterable[Tensor], length: int) -> None:
        self.ids, self.types, self.positions, self.row, self._cells = by_token
        self.starts, self.lengths = by_row
        self.rows, self.length = len(self.lengths), length
        self.bounds = Rows(self.starts, self.lengths, self._cells, length)

    @staticmethod
    def arrays(tokens: Tokens, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        row = np.repeat(np.arange(len(tokens.lengths)), tokens.lengths)
        by_token = np.stack([tokens.ids, tokens.types, tokens.positions, row, row * length + tokens.positions])
        return by_token, np.stack([tokens.starts, tokens.lengths])

    @classmethod
    def of(cls, tokens: Tokens, device: torch.device) -> Self:
        by_token, by_row = cls.arrays(tokens, length := int(tokens.lengths.max()))
        return cls(upload(by_token, device), upload(by_row, device), length)

    @classmethod
    def sharing(cls, tokens: Tokens, prefixes: Prefixes, device: torch.device) -> "Layout":
        whole, lengths = cls.of(tokens, device), prefixes.lengths
        by_token = upload(cls.arrays(tokens, whole.length)[0][:, prefixes.own], device).contiguous()
        layout = cls(by_token, upload(np.stack([lengths.cumsum() - lengths, lengths]), device), whole.length)
        layout.whole = WholeRows(whole, upload(prefixes.own, device), upload(prefixes.spread, device))
        return layout

    @property
    def columns(self) -> Tensor:
        return self.bounds.columns

    @property
    def real(self) -> Tensor:
        return self.bounds.real

    def to_grid(self, packed: Tensor, heads: int, picked: Tensor | None = None) -> Tensor:
        """With `picked`, `packed` holds only those tokens."""
        if self.whole and picked is None:
            return self.whole.layout.to_grid(packed.index_select(0, self.whole.spread), heads)
        by_head = packed.view(len(packed), heads, packed.shape[1:].numel() // heads).transpose(0, 1)
        cells = self._cells if picked is None else self._cells[picked]
        return _Spread.apply(by_head, cells, self.rows * self.length).unflatten(1, (self.rows, self.length))

    def from_grid(self, grid: Tensor, picked: Tensor | None = None) -> Tensor:
        cells = self._cells if picked is None else self._cells[picked]
        return grid.flatten(1, 2).transpose(0, 1).index_select(0, cells).flatten(1)


@dataclass(frozen=True)
class Pack:
    """A micro-batch on the device. `picked` are the tokens that have a target, unless all do.

    `source` is what an encoder reads first, and `read` its output, where that is at hand already. Where rows share
    tokens, `repeats` has each target's place among the picked ones.
    """

    layout: Layout
    masks: Masks | None
    picked: Tensor | None = None
    source: Layout | None = None
    read: Tensor | None = None
    repeats: Tensor | None = None


class _Spread(torch.autograd.Function):
    """`index_copy`, without the copy of its input that autograd would keep."""

    @staticmethod
    def forward(ctx: Any, by_head: Tensor, cells: Tensor, size: int) -> Tensor:
        ctx.cells = cells
        grid = by_head.new_zeros(len(by_head), size, by_head.shape[2])
        grid.transpose(0, 1).index_copy_(0, cells, by_head.transpose(0, 1))
        return grid

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.transpose(0, 1).index_select(0, ctx.cells).transpose(0, 1), None, None


class Queries:
    """The tokens whose outputs a layer computes: all of them, the `picked` ones, or only each row's first."""

    def __init__(
        self, layout: Layout, masks: Masks | None, first_only: bool = False, picked: Tensor | None = None
    ) -> None:
        self.layout = layout
        self.masks = masks
        self.first_only = first_only
        self.picked = layout.starts if first_only else picked

    @property
    def columns(self) -> Tensor:
        return self.layout.columns[:1] if self.first_only else self.layout.columns

    def pick(self, packed: Tensor) -> Tensor:
        return packed if self.picked is None else packed.index_select(0, self.picked)

    def to_grid(self, picked: Tensor, heads: int) -> Tensor:
        if self.first_only:
            return picked.view(len(picked), heads, 1, -1).transpose(0, 1)
        return self.layout.to_grid(picked, heads, self.picked)

    def from_grid(self, grid: Tensor) -> Tensor:
        return grid[:, :, 0].transpose(0, 1).flatten(1) if self.first_only else self.layout.from_grid(grid, self.picked)

    @cached_property
    def keys(self) -> Tensor:
        """Of each picked token's dropout."""
        assert self.masks
        rows = self.masks.rows
        return rows if self.first_only else self.pick(place(rows[self.layout.row], self.layout.positions))

    def dropout(self) -> AbstractContextManager[Any]:
        """Enter this around stock modules that take the picked tokens."""
        return KeyedDropout(self.masks, self.keys) if self.masks else nullcontext()

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rate: float, scale: float, bias: Tensor | None = None,
        reach: int | None = None, causal: bool = False, source: Layout | None = None,
    ) -> Tensor:  # fmt: skip
        """Attention on grids, returned packed. `bias` is scaled with the scores; `reach` limits how far one looks.

        `source` is the layout of the keys, if they are not the queries' own.
        """
        allowed = self._allowed(reach, causal) if source is None else source.real[:, None, :]
        if len(key) < len(query):
            key, value = (grid.repeat_interleave(len(query) // len(key), 0) for grid in (key, value))
        if bias is None and not (self.masks and rate):
            mask: Any = {"is_causal": True} if causal and reach is None else {"attn_mask": allowed[None]}
            return self.from_grid(functional.scaled_dot_product_attention(query, key, value, scale=scale, **mask))
        if attention.serves(query, key):
            offsets = self.masks.next_offsets(self._keys(self.masks, len(query))) if self.masks and rate else None
            counts = self.layout.lengths.numpy().clip(max=len(self.columns)), (source or self.layout).lengths.numpy()
            blocks = attention.blocks(len(query), *counts)
            return self.from_grid(attention.attend(query, key, value, bias, allowed, scale, offsets, rate, blocks))
        scores = query @ key.mT if bias is None else query @ key.mT + bias
        return self.from_grid(self.weigh(scores, allowed, rate, scale) @ value)

    def _allowed(self, reach: int | None, causal: bool) -> Tensor:
        if causal:
            # A row's padding comes after its tokens, so none of them sees it.
            behind = (self.columns[:, None] - self.layout.columns)[None]
            return (behind >= 0) & (behind <= (self.layout.length if reach is None else reach))
        allowed = self.layout.real[:, None, :]
        if reach is not None and reach < self.layout.length:
            near = (self.columns[:, None] - self.layout.columns).abs() <= reach
            # Padding may look anywhere, or it could be left with nothing to look at.
            allowed = allowed & (near | ~self.layout.real[:, : len(self.columns), None])
        return allowed

    def weigh(self, scores: Tensor, allowed: Tensor, rate: float, scale: float) -> Tensor:
        """From a grid of scores to attention weights, with dropout."""
        weights = torch.add(torch.where(allowed, 0.0, -torch.inf), scores, alpha=scale).softmax(-1)
        return self.masks.apply(weights, rate, self._keys(self.masks, len(scores))) if self.masks else weights

    def _keys(self, masks: Masks, heads: int) -> Tensor:
        return place(masks.rows[:, None], self.columns, torch.arange(heads, device=self.columns.device)[:, None, None])


def rotate(grid: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions."""
    low, high = grid.chunk(2, -1)
    length = grid.shape[2]
    return (grid * cos[:, :length] + torch.cat([-high, low], -1) * sin[:, :length]).to(grid.dtype)
