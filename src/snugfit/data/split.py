"""The split of one file into training and validation rows."""

import heapq
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.data.store import Array, blocks
from snugfit.utils import rng as keys

Rows = NDArray[np.int64]


def strata_of(classes: Array) -> Array:
    """What the split keeps in proportion: a row's class, its rarest label, or its fifth of the rows by value."""
    if classes.ndim == 1:
        return classes
    if classes.dtype != bool:
        return np.digitize(classes[:, 0], np.quantile(classes[:, 0], [0.2, 0.4, 0.6, 0.8]))
    counts = sum(block.sum(0) for block in blocks(classes))
    return np.concatenate([np.where(block, counts, len(classes) + 1).argmin(1) for block in blocks(classes)])


def first_alike(hashes: Array) -> Array:
    """For each row, the first row that has its hash."""
    kind = np.min_scalar_type(-len(hashes))
    order = np.argsort(hashes, kind="stable").astype(kind)
    ranked, starts = hashes[order], np.arange(len(order), dtype=kind)
    starts[1:][ranked[1:] == ranked[:-1]] = 0
    firsts = np.empty_like(order)
    firsts[order] = order[np.maximum.accumulate(starts, out=starts)]
    return firsts


def hold_out(strata: ArrayLike, share: float, seed: int, groups: Array | None = None) -> tuple[Rows, Rows]:
    """Return the kept and the held-out row numbers. Rows with one value in `groups` stay together.

    A group is in the stratum of its first row. Every stratum keeps a group for training.
    """
    strata = np.asarray(strata)
    leaders = np.arange(len(strata)) if groups is None else first_alike(groups)
    sizes = np.bincount(leaders, minlength=len(strata)).astype(np.int32)
    held, owed = np.zeros(len(strata), bool), 0.0
    for members in _by_stratum(strata, keys.permutation(len(strata), seed, keys.SPLIT), sizes > 0):
        # Carrying the remainder keeps the total right when strata are small.
        owed += share * sizes[members].sum()
        fitting = members[sizes[members] <= 2 * owed]
        middles = sizes[fitting].cumsum() - sizes[fitting] / 2
        taken = fitting[: min(int(middles.searchsorted(owed, "right")), len(members) - 1)]
        held[taken] = True
        owed = min(owed - sizes[taken].sum(), sizes[members].mean() / 2)
    held = held[leaders]
    return np.flatnonzero(~held), np.flatnonzero(held)


def folds_of(strata: Array, count: int, seed: int, groups: Array) -> Rows:
    """Each row's fold, from 0. Stratum by stratum, each group joins the fold that has fewest rows."""
    leaders = first_alike(groups)
    sizes, folds = np.bincount(leaders, minlength=len(strata)), np.empty(len(strata), np.int64)
    smallest = [(0, fold) for fold in range(count)]
    for members in _by_stratum(strata, keys.permutation(len(strata), seed, keys.SPLIT), sizes > 0):
        for leader in members[np.argsort(-sizes[members], kind="stable")].tolist():
            rows, folds[leader] = smallest[0]
            heapq.heapreplace(smallest, (rows + int(sizes[leader]), smallest[0][1]))
    return folds[leaders]


def _by_stratum(strata: Array, order: Rows, leads: Array) -> list[Rows]:
    """Both the strata and their rows are in the order given."""
    order = order[leads[order]]
    places = np.argsort(strata[order], kind="stable")
    order = order[places]
    ranked = strata[order]
    borders = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(order)]
    return [order[start:end] for start, end in sorted(pairwise(borders), key=lambda span: places[span[0]])]


def hold_out_group(groups: Array, share: float) -> Rows:
    """The rows of the one group that is nearest to the share, for groups that are too few to draw from."""
    values, sizes = np.unique(groups, return_counts=True)
    return np.flatnonzero((groups == values[np.abs(sizes - share * len(groups)).argmin()]) & (len(values) > 1))


def hold_out_latest(times: Array, share: float) -> Rows:
    """Rows of one moment stay together."""
    moments, sizes = np.unique(times, return_counts=True)
    later = len(times) - sizes.cumsum()[:-1]
    return np.flatnonzero(times > moments[np.abs(later - share * len(times)).argmin() if len(later) else 0])
