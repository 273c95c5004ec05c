"""One thread runs the model. Whatever came in while it was busy makes its next batch, so nothing waits for one."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from snugfit.errors import SnugfitError

MOST_WAITING = 1024
"""Inputs, in all the requests that have not been started."""
MOST_AT_ONCE = 256


class Busy(SnugfitError):
    """The queue is full."""


@dataclass(eq=False)
class Work:
    """Only work with an equal `key` shares a batch. `extra` is for whatever runs it."""

    inputs: Sequence[Any]
    key: Hashable = None
    extra: Any = None
    result: Future[list[Any]] = field(default_factory=Future)


class Batcher:
    """`run` gives a result for each input of each work, in order."""

    def __init__(self, run: Callable[[list[Work]], list[Any]]) -> None:
        self._run = run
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
        while batch := self._next():
            if wanted := [work for work in batch if work.result.set_running_or_notify_cancel()]:
                self._finish(wanted)

    def _next(self) -> list[Work]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            batch, size = list[Work](), 0
            for work in [] if self._closed else self._waiting:
                if not batch or (work.key == batch[0].key and size + len(work.inputs) <= MOST_AT_ONCE):
                    batch.append(work)
                    size += len(work.inputs)
            self._waiting = [work for work in self._waiting if work not in batch]
            return batch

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
