"""Continuous batching: a row joins as soon as the KV cache has room for it, and leaves as soon as it is finished.

Room is not set aside for a row's longest answer. If the cache fills up, the newest row leaves, and is read again later.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.generation import search
from snugfit.generation.cache import KvCache
from snugfit.generation.passes import NewTokens, Passes
from snugfit.generation.search import Request
from snugfit.planning.memory import ModelMemory
from snugfit.runtime.device import upload
from snugfit.speedups.prefixes import common_length
from snugfit.speedups.vocabulary import Vocabulary

# A row joins only if each row in the batch can then go on for so many tokens.
_HEADROOM = 32
# What reading a shared token from the cache costs, in tokens that are computed.
_SHARED_COST = 0.25
# A request of more tokens waits until the batch is empty, and then gets a cache that suits it.
_USUAL_LONGEST = 2**15


@dataclass
class _Row:
    """`ids` are the tokens that it joined with, of which the cache had the first `known`."""

    request: Request
    seat: int
    slots: Rows
    ids: Rows
    known: int

    def feed(self) -> NewTokens:
        is_new = len(self.slots) == len(self.ids)
        return NewTokens(
            self.ids[self.known :].tolist() if is_new else self.request.written[-1:], self.slots, self.seat
        )


@dataclass
class Scheduler:
    """`more` gives further requests, if any have come. `done` is told of each that is finished.

    A request keeps its tokens, so after an error `run` can be called again, with less memory.
    """

    vocabulary: Vocabulary
    memory: ModelMemory
    waiting: deque[Request]
    done: Callable[[Request], object]
    more: Callable[[], Iterable[Request]] | None = None
    records: bool = True

    def run(self, cost: int, each_pass: Callable[[], AbstractContextManager[Any]]) -> None:
        """In the memory of a micro-batch of this cost, until no request is left."""
        while self.waiting:
            longest = max(request.longest for request in self.waiting)
            slots, seats, tokens = self.memory.cache_within(cost, max(len(one.context) for one in self.waiting))
            if self.more:
                longest = max(longest, min(slots, _USUAL_LONGEST))
            else:
                slots, seats = min(slots, sum(one.longest for one in self.waiting)), min(seats, len(self.waiting))
            batch = _Batch(self, KvCache(max(slots, longest), seats, longest, self.memory.device.torch), tokens)
            try:
                while batch.fill():
                    with each_pass():
                        batch.step()
            finally:
                self.waiting.extendleft(row.request for row in reversed(batch.rows))
                del batch


class _Batch:
    """`tokens` limits the prompts of one pass, though a single prompt is always read whole."""

    def __init__(self, scheduler: Scheduler, cache: KvCache, tokens: int) -> None:
        self.scheduler, self.cache, self.tokens = scheduler, cache, tokens
        self.passes = Passes(scheduler.vocabulary, cache, scheduler.records)
        self.rows: list[_Row] = []

    def fill(self) -> bool:
        """Give each row a slot for its next token, and let others join. Return whether there is any row."""
        waiting, more = self.scheduler.waiting, self.scheduler.more
        while self.cache.free < len(self.rows):
            waiting.appendleft(self._leave(self.rows.pop()))
        for row, slot in zip(self.rows, self.cache.take(len(self.rows)), strict=True):
            row.slots = np.append(row.slots, slot)
        if more and not waiting:
            waiting.extend(more())
        read = 0.0
        while waiting and self.cache.free_seats and (cost := self._join(waiting[0], read)):
            waiting.popleft()
            read += cost
        return bool(self.rows)

    def _join(self, request: Request, read: float) -> float:
        """Return what reading it costs, or 0 if it must wait. Its last token is always computed, for the logits."""
        cache, rows = self.cache, self.rows
        reserved = sum(min(_HEADROOM, row.request.longest - len(row.slots)) for row in rows)
        if request.longest > cache.longest or reserved >= cache.free:
            return 0
        ids = np.array(request.context + request.written)
        known, donor = max(((common_length(row.ids, ids[:-1]), n) for n, row in enumerate(rows)), default=(0, 0))
        new = len(ids) - known
        cost = new + _SHARED_COST * known * (new > 1)
        if reserved + new > cache.free or (read and read + cost > self.tokens):
            return 0
        shared = cache.share(rows[donor].slots[:known] if known else ids[:0])
        rows.append(_Row(request, cache.free_seats.pop(), np.concatenate([shared, cache.take(new)]), ids, known))
        if known:
            cache.table[rows[-1].seat, :known] = upload(shared.astype(np.int32), cache.table.device)
        return cost

    def step(self) -> None:
        feeds = sorted(((row.feed(), row.request) for row in self.rows), key=lambda pair: len(pair[0].ids) > 1)
        search.extend([request for _, request in feeds], self.passes.logits([feed for feed, _ in feeds]))
        finished = [row for row in self.rows if row.request.is_finished]
        self.rows = [row for row in self.rows if not row.request.is_finished]
        for row in finished:
            self.scheduler.done(self._leave(row))

    def _leave(self, row: _Row) -> Request:
        self.cache.release(row.slots)
        self.cache.free_seats.append(row.seat)
        return row.request
