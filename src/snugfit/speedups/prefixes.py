"""The tokens that a decoder's rows have in common at their start, such as a system prompt."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from snugfit.batching import Rows
from snugfit.data.store.tokens import Tokens
from snugfit.metrics import Array

NAME = "shared prefixes"
"""Among a run's speed-ups."""
# Of a micro-batch's tokens. A smaller saving does not repay the copying of keys and values.
_LEAST_SHARE = 1 / 16
# A shorter prefix is left out of the memory plan, and does not rule out CUDA graphs.
_LEAST_PLANNED = 64


def common_length(one: Array, other: Array) -> int:
    most = min(len(one), len(other))
    return int(np.append(one[:most] != other[:most], True).argmax())


def common_to_all(tokens: Tokens, rows: Rows) -> int:
    """The length of a long prefix that all these rows have, or 0."""
    prefix = tokens.take(rows[:1]).ids
    for start, length in zip(tokens.starts[rows], tokens.lengths[rows], strict=True):
        prefix = prefix[: common_length(prefix, tokens.ids[start : start + length - 1])]
        if len(prefix) < _LEAST_PLANNED:
            return 0
    return len(prefix)


@dataclass(frozen=True)
class Prefixes:
    """Each row computes only its last tokens, so many as `lengths` says, and at least one.

    `own` has the places of those among all the tokens. `spread` has, for every token, the one in `own` that equals it.
    """

    lengths: Rows
    own: Rows
    spread: Rows

    @classmethod
    def of(cls, tokens: Tokens) -> "Prefixes | None":
        """In sorted order, a row shares the most with the one before it."""
        rows, starts, skipped = tokens.rows(), tokens.starts, np.zeros_like(tokens.lengths)
        neighbours = list(pairwise(sorted(range(len(rows)), key=lambda row: rows[row].tobytes())))
        for before, row in neighbours:
            skipped[row] = common_length(rows[before], rows[row][:-1])
        if skipped.sum() < _LEAST_SHARE * len(tokens.ids):
            return None
        is_own = tokens.positions >= skipped.repeat(tokens.lengths)
        spread = is_own.cumsum() - 1
        for before, row in neighbours:
            spread[starts[row] :][: skipped[row]] = spread[starts[before] :][: skipped[row]]
        return cls(tokens.lengths - skipped, np.flatnonzero(is_own), spread)
