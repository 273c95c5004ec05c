"""The seeded, stratified split of one file into training and evaluation rows."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from snugfit import keys


def hold_out(strata: Sequence[Hashable], share: float, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the kept and the held-out row numbers. Every stratum keeps a row for training."""
    members: dict[Hashable, list[int]] = {}
    for row in keys.permutation(len(strata), seed, keys.SPLIT).tolist():
        members.setdefault(strata[row], []).append(row)
    held = np.zeros(len(strata), bool)
    owed = 0.0
    for rows in members.values():
        # Carrying the remainder keeps the total right when strata are small.
        owed += share * len(rows)
        count = min(int(owed + 0.5), len(rows) - 1)
        held[rows[:count]] = True
        owed = min(owed - count, 0.5)
    return np.flatnonzero(~held), np.flatnonzero(held)
