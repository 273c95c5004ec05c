"""A training row is a group of sequences, such as a query, its positive and its negatives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snugfit.batching import Rows
from snugfit.utils import rng as keys
from snugfit.utils.rng import RngKey

ABSENT = -1


@dataclass(frozen=True)
class Pool:
    """For each row, so many of the `sequences` from its start. It takes up to `width` of them in a step."""

    sequences: Rows
    starts: Rows
    counts: Rows
    width: int

    @classmethod
    def of(cls, sequences: Rows) -> "Pool":
        """From a column of them, or from several in which those that are absent come last."""
        grid = sequences.reshape(len(sequences), -1)
        return cls(grid.ravel(), np.arange(len(grid)) * grid.shape[1], (grid != ABSENT).sum(1), grid.shape[1])

    def draw(self, rows: Rows, rng_key: RngKey | None) -> Rows:
        """A row that has too many takes a run of them, from a place that the seed, the step and the row decide."""
        counts, places = self.counts[rows, None], np.arange(self.width)
        first = keys.uniform(rng_key.seed, keys.DOCUMENTS, rng_key.step, rows[:, None]) if rng_key else 0
        taken = (places + (first * counts * (counts > self.width)).astype(np.int64)) % np.maximum(counts, 1)
        found = self.sequences[(self.starts[rows, None] + taken) % len(self.sequences)]
        return np.where(places < counts, found, ABSENT)


def draw(pools: Sequence[Pool], rows: Rows, rng_key: RngKey | None = None) -> Rows:
    return np.hstack([pool.draw(rows, rng_key) for pool in pools if pool.width])


def lengths_of(members: Rows, lengths: Rows) -> Rows:
    return np.where(members == ABSENT, 0, lengths[members])
