"""A process group whose members may share a process, as the cores of a chip do under torch_xla's `spawn`."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from snugfit.distributed.process_group import Lost, ProcessGroup, Value

if TYPE_CHECKING:
    from torch import Tensor

_SECONDS_BETWEEN_LOOKS = 1


@dataclass
class Meeting:
    """Where the `count` threads of one of the `processes` wait for each other. `running` counts those still at work."""

    count: int
    processes: ProcessGroup
    running: Callable[[], int]
    _brought: dict[int, Any] = field(default_factory=dict)
    _outcome: list[tuple[Any, Exception | None]] = field(default_factory=list)
    _turn: threading.Condition = field(default_factory=threading.Condition)

    def combine(self, rank: int, value: Any, how: Callable[[dict[int, Any]], Value]) -> Value:
        """The last thread to come calls `how` with each one's value, and all get its result."""
        with self._turn:
            self._brought[rank], outcome = value, self._outcome
            if len(self._brought) == self.count:
                brought, self._brought, self._outcome = self._brought, {}, []
                try:
                    outcome.append((how(dict(sorted(brought.items()))), None))
                except Exception as error:
                    outcome.append((None, error))
                self._turn.notify_all()
            while not self._turn.wait_for(lambda: outcome, _SECONDS_BETWEEN_LOOKS):
                if self.running() < self.count:
                    raise _lost()
        result, failure = outcome[0]
        if failure:
            raise failure
        return result


def _lost() -> Lost:
    """A pool of threads reports only the first one's error, which may be this. The real one is in another's future."""
    futures = [one for one in gc.get_objects() if type(one) is Future and one.done() and not one.cancelled()]
    cause = next((error for one in futures if (error := one.exception()) and not isinstance(error, Lost)), None)
    reason = f" ({type(cause).__name__}: {cause})." if cause else ". Every core must train and evaluate."
    lost = Lost(f"Another core's thread has ended early{reason}")
    lost.__cause__ = cause
    return lost


@dataclass(kw_only=True)
class ThreadGroup(ProcessGroup):
    """The threads of a process get the same objects, not copies."""

    meeting: Meeting

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        parts = self.meeting.combine(self.rank, value, self.meeting.processes.gather)
        by_rank = {rank: one for part in parts for rank, one in part.items()}
        return [by_rank[rank] for rank in range(self.size)]

    def tell(self, value: Value) -> Value:
        given: Any = value if self.leads else None
        return value if self.size == 1 else self.gather(given)[0]

    def sum(self, tensors: Sequence[Tensor]) -> None:
        def add(brought: dict[int, Sequence[Tensor]]) -> None:
            first, *others = brought.values()
            for other in others:
                for total, tensor in zip(first, other, strict=True):
                    total.add_(tensor)
            self.meeting.processes.sum(first)
            for other in others:
                for total, tensor in zip(first, other, strict=True):
                    tensor.copy_(total)

        if self.size > 1:
            self.meeting.combine(self.rank, tensors, add)
