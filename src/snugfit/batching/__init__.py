"""Which rows make a step, and how a step is cut into micro-batches."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from snugfit.utils import rng as keys

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class BatchSampler:
    """A step's rows as a pure function of the seed and the step, so a resume replays nothing."""

    rows: Rows
    batch_size: int
    seed: int
    name: Callable[[Rows], Rows] = np.asarray
    """The numbers by which the user knows rows."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def at(self, step: int) -> Rows:
        """The rows of a step, counted from 0. An epoch's last step may be short."""
        epoch, place = divmod(step, self.steps_per_epoch)
        start = place * self.batch_size
        return self.rows[_shuffle(len(self.rows), self.seed, epoch)[start : start + self.batch_size]]


@dataclass(frozen=True)
class SequentialSampler(BatchSampler):
    """For rows that come shuffled already."""

    def at(self, step: int) -> Rows:
        return self.rows[step * self.batch_size :][: self.batch_size]


@lru_cache(maxsize=1)
def _shuffle(count: int, seed: int, epoch: int) -> Rows:
    return keys.permutation(count, seed, keys.SHUFFLE, epoch)


@dataclass(frozen=True)
class ForwardOptions:
    """How one micro-batch is run. `chunk` is the most targets whose logits are held at once.

    `factor` is what the sum of the losses is multiplied by for the backward pass, or 0 if that is not known.
    `tokens` is the limit by which the micro-batch was cut.
    """

    recompute: bool = False
    chunk: int = 256
    factor: float = 0.0
    tokens: float = math.inf


PLAIN = ForwardOptions()


@dataclass(frozen=True)
class Shapes:
    """The few `lengths` that each of a row's sequences is padded to. A longer one takes a power of 2, up to `longest`.

    A shape has as many rows as `tokens` allows, up to `rows`.
    """

    lengths: tuple[tuple[int, ...], ...]
    longest: int
    tokens: int
    rows: int

    def length_for(self, sequence: int, length: int) -> int:
        beyond = max(length, min(self.longest, max(32, 1 << (length - 1).bit_length())))
        return next((known for known in self.lengths[sequence] if known >= length), beyond)


def buckets(lengths: Rows, count: int) -> tuple[int, ...]:
    """The longest length, and such others among the multiples of 8 as leave the least padding."""
    longest, rows_up_to = int(lengths.max()), np.bincount(lengths).cumsum()
    others = sorted(
        {int(length) for length in -(-np.quantile(lengths, np.linspace(0, 1, 25)) // 8) * 8 if length < longest}
    )

    def padded(ends: tuple[int, ...]) -> int:
        return int(np.diff(rows_up_to[list(ends)], prepend=0) @ ends)

    return min(((*some, longest) for some in combinations(others, min(count - 1, len(others)))), key=padded)


@dataclass(frozen=True)
class Cost:
    """The memory that rows take together, in tokens.

    `padded` is the share of a token's memory that padding takes too. `pair` is the memory of one pair of tokens in
    attention. `lengths` always has a row for each row and a column for each of its sequences.
    """

    padded: float = 0.0
    pair: float = 0.0
    shapes: Shapes | None = None
    # That of training, where only evaluation is padded to the shapes, or only training is known to share a prefix.
    packed: "Cost | None" = None
    # Whether the later sequences also attend to the first, as a decoder does to its source.
    attends_across: bool = False
    # What each row after the first saves, by a prefix that all rows share.
    shared: float = 0.0

    @property
    def in_training(self) -> "Cost":
        return self.packed or self

    def shape_for(self, lengths: Rows, limit: float) -> tuple[int, ...]:
        """The rows, and the length of each sequence, of the fixed shape that these rows go in."""
        assert self.shapes
        padded = [self.shapes.length_for(place, length) for place, length in enumerate(lengths.max(0).tolist())]
        rows = int(min(limit, self.shapes.tokens) // self.of(np.array([padded])))
        return max(1, min(rows, self.shapes.rows)), *padded

    def running(self, lengths: Rows) -> NDArray[np.float64]:
        """The cost of the first row, of the first two, and so on."""
        longest = np.maximum.accumulate(lengths)
        counts = np.arange(1, len(lengths) + 1)
        return self.of_sizes(lengths.cumsum(0), longest * counts[:, None], longest) - self.shared * (counts - 1)

    def of_sizes(self, tokens: Rows, grid: Rows, longest: Rows) -> NDArray[np.float64]:
        """For micro-batches of so many real tokens, so many with padding, and such a longest row."""
        across = self.pair * grid[:, 0] * longest[:, 1:].sum(1) if self.attends_across else 0
        return ((1 - self.padded) * tokens + grid * (self.padded + self.pair * longest)).sum(1) + across

    def of(self, lengths: Rows) -> float:
        return float(self.running(lengths)[-1])

    def of_longest(self, lengths: Rows) -> float:
        """Of one row that is as long as any in each of its sequences."""
        return self.of(lengths.max(0, keepdims=True))


def cut(lengths: Rows, cost: Cost, limit: float) -> list[Rows]:
    """Sort rows from long to short, and cut them where the cost would pass the limit. A row is never cut."""
    if not len(lengths):
        return []
    totals = lengths.sum(1)
    order = np.argsort(-totals, kind="stable")
    most_rows = int(min(len(totals), limit // max(1, totals.min() - cost.shared)) + 1)
    parts = []
    while len(order):
        if cost.shapes:
            count = cost.shape_for(lengths[order], limit)[0]
        else:
            count = max(1, int(np.searchsorted(cost.running(lengths[order[:most_rows]]), limit, side="right")))
        parts.append(order[:count])
        order = order[count:]
    return parts


def share(lengths: Rows, cost: Cost, count: int) -> list[Rows]:
    """Rows for each of so many processes, some perhaps none. Costliest first, a row joins the lightest share."""
    if count == 1:
        return [np.arange(len(lengths))]
    costs, owners = (lengths * (1 + cost.pair * lengths)).sum(1), np.empty(len(lengths), np.int64)
    lightest = [(0.0, owner) for owner in range(count)]
    for row in np.argsort(-costs, kind="stable").tolist():
        load, owners[row] = lightest[0]
        heapq.heapreplace(lightest, (load + costs[row], lightest[0][1]))
    return [np.flatnonzero(owners == owner) for owner in range(count)]
