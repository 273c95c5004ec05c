"""A few sizes that packed micro-batches are filled up to, so that each size is recorded or compiled once.

Filler rows, which weigh nothing, take up the spare tokens. Each has at least one token and is no longer than the
bucket's rows may be.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise

import numpy as np

from snugfit.batching import Cost, Rows

# How far filler may take a micro-batch past its limit.
ROOM = 1.5
# Tensor cores work on multiples of this.
_STEP = 8
_QUANTILES = (*np.arange(1, 8) / 8, 0.94, 0.98)
_LEAST_GAIN = 0.02
# How many times as long a micro-batch takes if it has no bucket.
_UNPLANNED = 5


@dataclass(frozen=True)
class Size:
    """Of a micro-batch or a bucket. `tokens` and `lengths` have the sum and the longest for each of a row's sequences.

    `targets` counts the tokens for which a language model works out logits.
    """

    rows: int
    tokens: tuple[int, ...]
    lengths: tuple[int, ...]
    targets: int = 0

    @classmethod
    def of(cls, lengths: Rows, targets: int = 0) -> "Size":
        return cls(len(lengths), tuple(lengths.sum(0).tolist()), tuple(lengths.max(0).tolist()), targets)

    def holds(self, other: "Size") -> bool:
        filler = self.rows - other.rows
        return other.targets <= self.targets and all(
            longest <= length and filler <= tokens - real <= filler * length
            for tokens, length, real, longest in zip(
                self.tokens, self.lengths, other.tokens, other.lengths, strict=True
            )
        )

    def cost(self, cost: Cost) -> float:
        lengths = np.array([self.lengths])
        return float(cost.of_sizes(np.array([self.tokens]), self.rows * lengths, lengths)[0])


@dataclass(frozen=True)
class Buckets:
    """`sizes` go from small to large. No row is longer than `longest`.

    If it `rounds`, a micro-batch that none of them holds gets a size of its own, from a coarse series.
    """

    sizes: tuple[Size, ...]
    cost: Cost
    longest: tuple[int, ...]
    rounds: bool = False

    @classmethod
    def plan(
        cls, samples: Sequence[Size], cost: Cost, limit: float, longest: tuple[int, ...], most: int, rounds: bool
    ) -> "Buckets":
        """At most so many buckets, which hold the samples with the least filler."""
        orders = sorted(samples, key=lambda size: size.cost(cost)), sorted(samples, key=lambda size: size.lengths)
        plans = [_best_cut(order, cost, limit, longest, most) for order in orders if order]
        chosen = min(plans, key=lambda plan: plan[0], default=(0, []))[1]
        sizes = sorted(
            {size for size in chosen if size.cost(cost) <= ROOM * limit}, key=lambda size: (size.cost(cost), str(size))
        )
        return cls(tuple(sizes), cost, longest, rounds)

    def choose(self, size: Size, limit: float) -> Size | None:
        """`limit` is that by which the micro-batch was cut."""
        found = next((bucket for bucket in self.sizes if bucket.holds(size)), None)
        if found and found.cost(self.cost) <= ROOM * limit:
            return found
        return self._rounded(size) if self.rounds else None

    def _rounded(self, size: Size) -> Size:
        """The bucket for every micro-batch whose numbers round as this one's do."""
        low, high = np.array([_between(count) for count in (size.rows, size.targets, *size.tokens)]).T.tolist()
        lengths = tuple(1 << (length - 1).bit_length() for length in size.lengths)
        ends = [
            Size(rows, tuple(tokens), lengths, high[1]) for rows in (low[0], high[0]) for tokens in (low[2:], high[2:])
        ]
        return _holding(_table(ends), self.longest)


def _between(count: int) -> tuple[int, int]:
    """Its range, of four to each doubling."""
    step = 1 << max(0, (count - 1).bit_length() - 3)
    high = -(-count // step) * step
    return high - step + 1, high


def _table(sizes: Sequence[Size]) -> Rows:
    return np.array([[size.rows, size.targets, *size.tokens, *size.lengths] for size in sizes])


def _holding(table: Rows, longest: tuple[int, ...]) -> Size:
    """The least bucket for these sizes. More rows need more tokens, and those may need more rows again."""
    rows, targets, (tokens, lengths) = table[:, :1], table[:, 1], np.split(table[:, 2:], 2, axis=1)
    length = np.minimum(_round_up(lengths.max(0), _STEP), longest)
    count, enough = 0, int(rows.max())
    while count < enough:
        count = enough
        total = _round_up(count + (tokens - rows).max(0).clip(0, count * (length - 1)), np.where(length > 1, _STEP, 1))
        enough = int((rows - (np.maximum(tokens, rows) - total) // length).max())
    most_targets = min(int(_round_up(targets.max(), _STEP)), int(total[-1]))
    return Size(count, tuple(total.tolist()), tuple(length.tolist()), most_targets)


def _round_up(values: Rows, step: Rows | int) -> Rows:
    return -(-values // step) * step


def _best_cut(
    samples: list[Size], cost: Cost, limit: float, longest: tuple[int, ...], most: int
) -> tuple[float, list[Size]]:
    """Cut the samples, in their order, into runs that share a bucket. Return the cost of them all, and the buckets."""
    table = _table(samples)
    cuts = sorted({int(share * len(samples)) for share in _QUANTILES} - {0})

    @cache
    def run(start: int, end: int) -> tuple[float, Size]:
        bucket = _holding(table[start:end], longest)
        each = bucket.cost(cost)
        return (end - start) * each * (1 if each <= ROOM * limit else _UNPLANNED), bucket

    def plan(inner: tuple[int, ...]) -> tuple[float, list[Size]]:
        costs, sizes = zip(*(run(*ends) for ends in pairwise((0, *inner, len(samples)))), strict=True)
        return sum(costs) * (1 + _LEAST_GAIN) ** len(inner), list(sizes)

    return min((plan(inner) for count in range(most) for inner in combinations(cuts, count)), key=lambda one: one[0])
