"""Rows that can be had only once, kept so that they can be read again."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np

from snugfit.data.checks import limits
from snugfit.data.store import Arrays, StoreWriter, release
from snugfit.data.store.cache import cached
from snugfit.data.table import in_chunks, to_cell
from snugfit.errors import DataError
from snugfit.utils.messages import Counting

_PLAIN = (str, int, float, list, dict, tuple, type(None))
_END = object()


@dataclass(frozen=True)
class Spool:
    """`ended` is false if the iterable had more rows than were drawn. Only this process writes the pickles."""

    arrays: Arrays
    ended: bool

    @classmethod
    def of(cls, rows: Iterable[Any], most: int | None = None) -> "Spool":
        left = iter(rows)

        def rng_key(writer: StoreWriter) -> dict[str, Any]:
            counting = Counting("Read")
            writer.append({"sizes": np.zeros(1, np.int64), "chunks": np.empty(0, np.uint8)})
            for chunk in in_chunks(map(_copied, islice(left, most or limits.UNSIZED_ROWS)), _characters):
                raw = np.frombuffer(pickle.dumps(chunk), np.uint8)
                writer.append({"sizes": np.array([len(raw)]), "chunks": raw})
                counting.add(len(chunk))
            return {}

        spool = cls(cached(None, rng_key)[0].arrays, next(left, _END) is _END)
        if not (spool.ended or most):
            raise DataError(
                f"The iterable has not ended after {limits.UNSIZED_ROWS:,} rows. If it is endless, give max_steps to "
                "train on it, or pass only its first rows to score them. If it is finite, save it as a file, and "
                "give the file."
            )
        return spool

    def __iter__(self) -> Iterator[Any]:
        for start, end in pairwise(self.arrays["sizes"].cumsum().tolist()):
            chunk = pickle.loads(self.arrays["chunks"][start:end].data)
            release(self.arrays["chunks"])
            yield from chunk


def _copied(row: Any) -> Any:
    """A generator may fill the same dict again and again."""
    if not isinstance(row, Mapping):
        return row if isinstance(row, _PLAIN) else to_cell(row)
    return {key: value if isinstance(value, _PLAIN) else to_cell(value) for key, value in row.items()}


def _characters(row: Any) -> int:
    return sum(len(value) for value in row.values() if isinstance(value, str)) if isinstance(row, dict) else 0
