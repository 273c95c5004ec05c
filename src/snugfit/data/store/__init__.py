"""Arrays that are written a piece at a time, and mapped from disk if they are large."""

import json
import mmap
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
HELD_BYTES = 4 * 2**20
"""Smaller arrays are read into memory."""
_STRETCHES = 4
_INDEX = "index.json"


@dataclass(frozen=True)
class Stored:
    """`facts` are whatever JSON holds."""

    arrays: Arrays
    facts: dict[str, Any]

    @classmethod
    def open(cls, folder: Path, *, verify: bool = True) -> "Stored":
        """Raises OSError or ValueError if a file is missing or damaged."""
        checksum, _, text = (folder / _INDEX).read_bytes().partition(b"\n")
        if int(checksum) != zlib.crc32(text):
            raise ValueError("the index is damaged")
        index = json.loads(text)
        for name, (_, _, expected) in index["arrays"].items() if verify else ():
            if _checksum(folder / name) != expected:
                raise ValueError(f"{name} is damaged")
        arrays = {name: _read(folder / name, kind, shape) for name, (kind, shape, _) in index["arrays"].items()}
        return cls(arrays, index["facts"])


class StoreWriter:
    """Holds what it is given until that is too much. Only then does it ask `folder` for a place on disk."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        self.folder = folder
        self.spilled = False
        self._held: dict[str, list[Array]] = {}
        self._held_bytes = 0
        self._written: dict[str, tuple[str, list[int], int]] = {}

    def append(self, arrays: Mapping[str, Array]) -> None:
        """Each array goes on along its first axis."""
        for name, array in arrays.items():
            self._held.setdefault(name, []).append(array)
            self._held_bytes += array.nbytes
        if self._held_bytes > 2 * HELD_BYTES:
            self.spilled = True
            self._flush()

    def held(self) -> Arrays:
        return {name: np.concatenate(parts) for name, parts in self._held.items()}

    def close(self, facts: dict[str, Any]) -> None:
        self._flush()
        text = json.dumps({"arrays": self._written, "facts": facts}).encode()
        (self.folder() / _INDEX).write_bytes(b"%d\n%s" % (zlib.crc32(text), text))

    def _flush(self) -> None:
        for name, array in self.held().items():
            kind, shape, checksum = self._written.get(name, (array.dtype.str, [0], 0))
            raw = array.astype(kind, copy=False).tobytes()
            with (self.folder() / name).open("ab") as file:
                file.write(raw)
            self._written[name] = kind, [shape[0] + len(array), *array.shape[1:]], zlib.crc32(raw, checksum)
        self._held, self._held_bytes = {}, 0


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 2**20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _read(path: Path, kind: str, shape: list[int]) -> Array:
    if path.stat().st_size <= HELD_BYTES:
        return np.fromfile(path, kind).reshape(shape)
    with path.open("rb") as file:
        return np.ndarray(shape, kind, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def release(*arrays: Array) -> None:
    """Let go of the pages that were read. They stay in the system's cache, but no longer count against a budget."""
    for mapping in filter(None, map(_mapping, arrays)):
        mapping.madvise(mmap.MADV_DONTNEED)


def _mapping(array: Array) -> mmap.mmap | None:
    base: Any = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") else None


def gather(array: Array, places: Array) -> Array:
    """`array[places]`. Touching a byte can map 2 MiB around it, so this lets go after a few such stretches."""
    if _mapping(array) is None:
        return array[places]
    moves = np.flatnonzero(np.diff(places * array.strides[0] >> 21)) + 1
    parts = []
    for part in np.split(places, moves[_STRETCHES - 1 :: _STRETCHES]):
        parts.append(array[part])
        release(array)
    return np.concatenate(parts)


def blocks(array: Array, rows: Array | None = None) -> Iterator[Array]:
    """An array, or these rows of it, a little at a time."""
    size = max(1, 2**19 // max(1, array[:1].size))
    for start in range(0, len(array if rows is None else rows), size):
        yield array[start : start + size] if rows is None else gather(array, rows[start : start + size])
        release(array)
