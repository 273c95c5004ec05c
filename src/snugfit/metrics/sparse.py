"""A few numbers for each row, such as the labels that it has, at a cost that does not grow with those that it lacks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def pack(rows: Iterable[Sequence[int] | NDArray[Any]]) -> NDArray[Any]:
    """An array with one object for each row."""
    return np.fromiter((np.asarray(row, np.int32).tobytes() for row in rows), object)


def marked(flags: NDArray[Any]) -> NDArray[Any]:
    """The places of each row's true flags, packed."""
    return pack(map(np.flatnonzero, flags))


def unpack(packed: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """The row of each number, and the numbers."""
    counts = np.fromiter(map(len, packed), np.int64, len(packed)) // 4
    return np.repeat(np.arange(len(packed)), counts), np.frombuffer(b"".join(packed), np.int32)
