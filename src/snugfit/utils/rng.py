"""Randomness as a pure function of its coordinates, so that nothing depends on the order of draws.

The hash is SplitMix64. Library generators may change between releases; this cannot, unless a version below does.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

VERSIONS = {"shuffle": 1, "dropout": 1, "masking": 1}
SPLIT, SHUFFLE, DROPOUT, BANK, SITE, GENERATOR, MASKING, SAMPLING, SAMPLE, WATCHED, DOCUMENTS, CROP = range(12)
_BLOCK = 2**16


def mix(*coordinates: ArrayLike) -> NDArray[np.uint64]:
    """Hash non-negative integers, broadcast against each other, to 64 random bits each."""
    state = np.zeros(1, np.uint64)
    for coordinate in coordinates:
        state = (state ^ np.asarray(coordinate).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def uniform(*coordinates: ArrayLike) -> NDArray[np.float64]:
    """From 0 to under 1."""
    return (mix(*coordinates) >> np.uint64(11)) / 2.0**53


def permutation(count: int, *key: int) -> NDArray[np.int64]:
    ranks = np.empty(count, np.uint64)
    for start in range(0, count, _BLOCK):
        ranks[start : start + _BLOCK] = mix(*key, np.arange(start, min(count, start + _BLOCK)))
    return np.argsort(ranks, kind="stable")


def sample(count: int, most: int, *key: int) -> NDArray[np.int64]:
    """Up to `most` of the numbers under `count`, in order."""
    return np.sort(permutation(count, *key)[:most])


@dataclass(frozen=True)
class RngKey:
    """The coordinates of a micro-batch's randomness. A row's slot is its place in the whole step."""

    seed: int
    step: int
    slots: NDArray[np.int64]
