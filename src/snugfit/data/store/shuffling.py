"""An endless iterable as rows that can be asked for by number."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from snugfit.errors import DataError
from snugfit.utils import rng as keys


class Shuffled:
    """Row n is drawn from a buffer by the seed and n, and the iterable's next row takes its place.

    Numbers must not go back by more than `kept`, but for the first `kept`. So a resume draws and discards the rows
    that it has trained on, and then gets the same ones. An iterable that ends is begun again.
    """

    def __init__(self, rows: Iterable[Any], length: int, buffer: int, kept: int, seed: int) -> None:
        self._rows = rows
        self._length = length
        self._size = buffer
        self._kept = kept
        self._seed = seed
        self._left = iter(rows)
        self._buffer: list[Any] = []
        self._drawn: dict[int, Any] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Any:
        while self._count <= number:
            self._drawn[self._count] = self._draw()
            if self._count >= 2 * self._kept:
                del self._drawn[self._count - self._kept]
            self._count += 1
        return self._drawn[number]

    def _draw(self) -> Any:
        self._buffer += islice(self._left, self._size - len(self._buffer))
        if not self._buffer:
            self._left = iter(self._rows)
            self._buffer += islice(self._left, self._size)
        if not self._buffer:
            raise DataError(
                f"The iterable ended after {self._count:,} rows, and the run needs {self._length:,}. "
                "Lower max_steps, or give a list."
            )
        place = int(keys.mix(self._seed, keys.SHUFFLE, self._count)[0]) % len(self._buffer)
        self._buffer[place], self._buffer[-1] = self._buffer[-1], self._buffer[place]
        return self._buffer.pop()
