"""Which rows make a step, and how a step is cut into micro-batches."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from snugfit import keys

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Order:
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
class InTurn(Order):
    """For rows that come shuffled already."""

    def at(self, step: int) -> Rows:
        return self.rows[step * self.batch_size :][: self.batch_size]


@lru_cache(maxsize=1)
def _shuffle(count: int, seed: int, epoch: int) -> Rows:
    return keys.permutation(count, seed, keys.SHUFFLE, epoch)


@dataclass(frozen=True)
class Effort:
    """How one micro-batch is run. `chunk` is the most targets whose logits are held at once.

    `factor` is what the sum of the losses is multiplied by for the backward pass, or 0 if none follows.
    """

    recompute: bool = False
    chunk: int = 256
    factor: float = 0.0


PLAIN = Effort()


@dataclass(frozen=True)
class Cost:
    """The memory that rows take together, in tokens.

    `padded` is the share of a token's memory that padding takes too. `pair` is the memory of one pair of tokens in
    attention. `lengths` always has a row for each row and a column for each of its sequences.
    """

    padded: float = 0.0
    pair: float = 0.0

    def running(self, lengths: Rows) -> NDArray[np.float64]:
        """The cost of the first row, of the first two, and so on."""
        longest = np.maximum.accumulate(lengths)
        grid = longest * np.arange(1, len(lengths) + 1)[:, None]
        across = self.pair * grid[:, 0] * longest[:, 1:].sum(1)  # A decoder also attends to its source.
        return ((1 - self.padded) * lengths.cumsum(0) + grid * (self.padded + self.pair * longest)).sum(1) + across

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
    most_rows = int(limit // max(1, totals.min())) + 1
    parts = []
    while len(order):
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
