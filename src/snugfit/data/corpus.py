"""The documents that a table's queries are searched among. They stay on disk if they are many."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np

from snugfit.data.hashes import hashes, normalised
from snugfit.data.store import Array, Arrays, StoreWriter, release
from snugfit.data.table import in_chunks


def document_keys(texts: Iterable[str]) -> Array:
    """Texts that differ only in case or spacing are one document."""
    return hashes([*map(normalised, texts)])


class CorpusWriter:
    """Writes each document once, in the order in which they first come."""

    def __init__(self, writer: StoreWriter, name: str = "documents") -> None:
        self.writer = writer
        self.name = name
        self.digest = sha256()
        self._known = np.empty(0, np.int64)
        self._end = 0
        self._append([], self._known)

    def add(self, texts: Iterable[str]) -> None:
        for chunk in in_chunks(texts, len):
            keys, firsts = np.unique(every := document_keys(chunk), return_index=True)
            places = self._known.searchsorted(keys)
            is_new = places == self._known.searchsorted(keys, "right")
            self._known, new = np.insert(self._known, places[is_new], keys[is_new]), np.sort(firsts[is_new])
            self._append([chunk[place].encode() for place in new.tolist()], every[new])

    def _append(self, encoded: list[bytes], keys: Array) -> None:
        raw, ends = b"".join(encoded), self._end + np.cumsum([*map(len, encoded)], dtype=np.int64)
        self.writer.append(
            {self.name: np.frombuffer(raw, np.uint8), f"{self.name}.ends": ends, f"{self.name}.keys": keys}
        )
        self.digest.update(raw)
        self._end += len(raw)


@dataclass(frozen=True)
class Corpus:
    """What a `CorpusWriter` of that name wrote. It may also be of queries."""

    arrays: Arrays
    name: str = "documents"

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def keys(self) -> Array:
        return self.arrays[f"{self.name}.keys"]

    @cached_property
    def _order(self) -> Array:
        return np.argsort(self.keys)

    def places_of(self, keys: Array) -> Array:
        """-1 for a document that it lacks."""
        places = self._order[self.keys.searchsorted(keys, sorter=self._order) % len(self)]
        return np.where(self.keys[places] == keys, places, -1)

    def texts(self, places: Sequence[int] | Array | None = None) -> Iterator[str]:
        """All, or these."""
        raw, ends = self.arrays[self.name], self.arrays[f"{self.name}.ends"]
        for number, place in enumerate(range(len(self)) if places is None else places):
            yield bytes(raw.data[ends[place - 1] if place else 0 : ends[place]]).decode()
            if not number % (1024 if places is None else 4):  # See `store.gather`.
                release(raw)
