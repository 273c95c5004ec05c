"""A KV cache that is allocated once. A token has a slot in it, which all rows with the same prefix read."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import Rows
from snugfit.kernels import Attention, CachedRows, Kernels
from snugfit.speedups.packing import Layout


class KvCache:
    """`table[seat]` has the slots of the row in that seat. Seat 0 and slot 0 are for a CUDA graph's filler rows."""

    def __init__(self, slots: int, seats: int, longest: int, device: torch.device) -> None:
        self.slots, self.longest = slots, longest
        self.table = torch.zeros(1 + seats, longest, dtype=torch.int32, device=device)
        self.free_seats = list(range(seats, 0, -1))
        # Freed slots are taken first, so a CPU touches no more memory than is in use at once.
        self._free = np.arange(slots, 0, -1)
        self.free = slots
        self._readers = np.zeros(1 + slots, np.int32)
        self._layers: list[tuple[Tensor, Tensor]] = []

    def take(self, number: int) -> Rows:
        self.free -= number
        return self.share(self._free[self.free : self.free + number][::-1].copy())

    def share(self, slots: Rows) -> Rows:
        self._readers[slots] += 1
        return slots

    def release(self, slots: Rows) -> None:
        self._readers[slots] -= 1
        unread = slots[self._readers[slots] == 0][::-1]
        self._free[self.free : self.free + len(unread)] = unread
        self.free += len(unread)

    def store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return all of the layer's keys and values. The first pass shows their sizes."""
        if layer == len(self._layers):
            shape = 1 + self.slots, *key.shape[1:]
            self._layers.append((key.new_empty(shape), value.new_empty(shape)))
        keys, values = self._layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


@dataclass(frozen=True)
class Prefill:
    """Prompts that a pass reads. `whole` has each one's slots for ids, and `places` are those of its `new` tokens."""

    new: Layout
    whole: Layout
    places: Tensor | None


@dataclass(frozen=True)
class CachedAttention:
    """The attention of one pass, whose tokens go in `slots`. Those of the `decoding` rows, one each, come first."""

    cache: KvCache
    kernels: Kernels
    slots: Tensor
    decoding: CachedRows
    reading: Prefill | None
    layers: Iterator[int] = field(default_factory=count)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        keys, values = self.cache.store(next(self.layers), self.slots, key, value)
        rows, parts = len(self.decoding.seats), []
        if rows:
            parts.append(self.kernels.attend_cached(query[:rows], keys, values, self.decoding, attention))
        if reading := self.reading:
            attention = replace(attention, queries=reading.new.bounds, keys=reading.whole.bounds, places=reading.places)
            earlier = (part.index_select(0, reading.whole.ids) for part in (keys, values))
            parts.append(self.kernels.attend(query[rows:], next(earlier), next(earlier), attention))
        return torch.cat(parts) if len(parts) > 1 else parts[0]
