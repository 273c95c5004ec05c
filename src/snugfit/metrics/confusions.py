"""Which confusions a report lists, and which wrong rows a run keeps to show them."""

from collections.abc import Sequence

import numpy as np

from snugfit.metrics import Array
from snugfit.metrics.assessment import MOST_CASES

MOST_PAIRS, MOST_LABELS = 10, 5000
"""That a report lists."""
_MOST_KEPT, _ROWS_OF_A_COMMON_PAIR = 2000, 20
Counts = Sequence[Sequence[int]] | Array
"""For each pair that has rows: the true class, the predicted one, and the rows."""


def counted(targets: Array, answers: Array, size: int) -> Array:
    pairs, counts = np.unique(targets * size + answers, return_counts=True)
    return np.column_stack([*np.divmod(pairs, size), counts])


def commonest(counts: Counts) -> list[list[int]]:
    return _wrong(counts)[:MOST_PAIRS].tolist()


def taken_for(counts: Counts) -> dict[int, tuple[int, int]]:
    """For each class that has errors, the class that it is most often taken for, and in how many rows."""
    wrong = _wrong(counts)
    firsts = wrong[np.unique(wrong[:, 0], return_index=True)[1]]
    return {true: (found, rows) for true, found, rows in firsts.tolist()}


def kept_rows(faults: Array, targets: Array, answers: Array, size: int) -> list[int]:
    """Worst first. The worst rows of all and those of each listed pair are always kept. The pairs share what room is
    left equally, each with its worst rows."""
    rows = np.argsort(-faults, kind="stable")[: np.count_nonzero(faults > 0)]
    if len(rows) <= _MOST_KEPT:
        return rows.tolist()
    counts, pairs = counted(targets, answers, size), targets[rows] * size + answers[rows]
    ranks = _earlier_equals(pairs)
    usual = taken_for(counts)
    of_labels = [true * size + usual[true][0] for true in _worst_classes(counts, size) if true in usual]
    common = [true * size + found for true, found, _ in commonest(counts)]
    needed = (np.isin(pairs, of_labels) & (ranks == 0)) | (np.isin(pairs, common) & (ranks < _ROWS_OF_A_COMMON_PAIR))
    needed[:MOST_CASES] = True
    ranks[needed] = -1
    return rows[np.sort(np.argsort(ranks, kind="stable")[: max(_MOST_KEPT, int(needed.sum()))])].tolist()


def _wrong(counts: Counts) -> Array:
    """The commonest first."""
    table = np.asarray(counts, np.int64).reshape(-1, 3)
    table = table[table[:, 0] != table[:, 1]]
    return table[np.argsort(-table[:, 2], kind="stable")]


def _worst_classes(counts: Array, size: int) -> list[int]:
    """By their F1, as a report lists them."""
    true, found, rows = counts.T
    marked = np.bincount(true, rows, size) + np.bincount(found, rows, size)
    seen = np.flatnonzero(marked)
    f1 = 2 * np.bincount(true, rows * (true == found), size)[seen] / marked[seen]
    return seen[np.argsort(f1, kind="stable")[:MOST_LABELS]].tolist()


def _earlier_equals(values: Array) -> Array:
    """For each value, how many before it are the same."""
    order = np.argsort(values, kind="stable")
    ranked, earlier = values[order], np.empty(len(values), np.int64)
    earlier[order] = np.arange(len(values)) - ranked.searchsorted(ranked)
    return earlier
