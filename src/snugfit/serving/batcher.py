"""One thread runs the model. Whatever came in while it was busy makes its next batch, so nothing waits for one."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from snugfit.errors import SnugfitError

MOST_WAITING = 1024
"""Inputs, in all the requests that have not been started."""
MOST_AT_ONCE = 256


class Busy(SnugfitError):
    """The queue is full."""


@dataclass(eq=False)
class Work:
    """Only work with an equal `key` shares a batch. `extra` is for whatever runs it.

    Work that `joins` is added to a batch that is under way.
    """

    inputs: Sequence[Any]
    key: Hashable = None
    extra: Any = None
    joins: bool = False
    result: Future[list[Any]] = field(default_factory=Future)


Take = Callable[[], list[Work]]


class Batcher:
    """`run` gives a result for each input of each work, in order.

    `run_joining` is given a function that hands over the work that has come since, and it sets each result itself.
    """

    def __init__(
        self, run: Callable[[list[Work]], list[Any]], run_joining: Callable[[Take], None] | None = None
    ) -> None:
        self._run, self._run_joining = run, run_joining
        self._waiting: list[Work] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="snugfit model", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(len(work.inputs) for work in self._waiting if not work.result.cancelled())

    def submit(self, work: Work) -> None:
        with self._changed:
            if self.waiting + len(work.inputs) > MOST_WAITING:
                raise Busy(f"The queue is full: it holds up to {MOST_WAITING:,} inputs. Try again shortly.")
            self._waiting.append(work)
            self._changed.notify()

    def close(self, seconds: float | None = None) -> None:
        """Wait so long for the batch in hand."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(seconds)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                first = self._waiting[0]
            if first.joins:
                self._finish_joining()
            elif batch := self._take([work for work in self._waiting[:] if work.key == first.key and not work.joins]):
                self._finish(batch)

    def _take(self, candidates: Iterable[Work]) -> list[Work]:
        """As many as one batch holds leave the queue. Return those that are still wanted."""
        batch, size = list[Work](), 0
        with self._changed:
            for work in () if self._closed else candidates:
                if not batch or size + len(work.inputs) <= MOST_AT_ONCE:
                    batch.append(work)
                    size += len(work.inputs)
            self._waiting = [work for work in self._waiting if work not in batch]
        return [work for work in batch if work.result.set_running_or_notify_cancel()]

    def _finish_joining(self) -> None:
        """Nothing joins ahead of other work that came first, which would otherwise never get its turn."""
        assert self._run_joining
        running: list[Work] = []

        def take() -> list[Work]:
            taken = self._take(takewhile(lambda work: work.joins, self._waiting[:]))
            running[:] = [work for work in running if not work.result.done()] + taken
            return taken

        try:
            self._run_joining(take)
        except Exception as error:
            for work in running or take():
                if not work.result.done():
                    work.result.set_exception(error)

    def _finish(self, batch: list[Work]) -> None:
        """One bad request must not fail its neighbours, so a batch that fails is run again a request at a time."""
        try:
            results = iter(self._run(batch))
        except Exception as error:
            if len(batch) == 1:
                return batch[0].result.set_exception(error)
        else:
            for work in batch:
                work.result.set_result([next(results) for _ in work.inputs])
            return None
        for work in batch:
            self._finish([work])
        return None
