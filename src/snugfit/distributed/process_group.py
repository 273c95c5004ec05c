"""The processes of one run. The first leads: it alone reads the data, writes the folder and calls the user's code.

Work that may fail runs under `agree` or `lead`, so that all go on or all raise. Only then do tensors move.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from snugfit.errors import TrainingError
from snugfit.utils.deferred import distributed, torch

if TYPE_CHECKING:
    from torch import Tensor


Value = TypeVar("Value")
# Smaller tensors travel together.
SMALL = 2**16


class Lost(TrainingError):
    """Another process has ended."""


@dataclass
class ProcessGroup:
    """By default, one process alone. `local_rank` of `local_size` is its place on its own machine.

    `group` carries Python objects, between hosts, so a dead process shows at once whatever the device.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = None
    busy: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def disband(self) -> None:
        """After a failure the others may be anywhere, so this process goes on alone."""
        self.size = 1

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            with talking():
                distributed.all_gather_object(values, value, self.group)
        return values

    def tell(self, value: Value) -> Value:
        """The leader's."""
        box = [value]
        if self.size > 1:
            with talking():
                distributed.broadcast_object_list(box, 0, self.group)
        return value if self.leads else box[0]

    def agree(self, work: Callable[[], Value]) -> list[Value]:
        """What `work` gives in each process. If it raises in any, it raises in all."""
        if self.size == 1:
            return [work()]
        try:
            outcome = work(), None
        except Lost:
            raise
        except Exception as error:
            self.gather((None, _portable(error, self.rank)))
            raise
        values, errors = zip(*self.gather(outcome), strict=True)
        for failure in filter(None, errors):
            raise failure
        return list(values)

    def each(self, work: Callable[[], Value]) -> Value:
        """Like `agree`, but each process keeps its own result."""
        kept: list[Value] = []
        self.agree(lambda: kept.append(work()))
        return kept[0]

    def lead(self, work: Callable[[], Value]) -> Value:
        """Like `agree`, but only the leader works."""
        return self.agree(work if self.leads else _nothing)[0]

    def relay(self, items: Iterable[Value]) -> Iterator[Value]:
        """The leader's items, one at a time. The others' are not read."""
        source = iter(items if self.leads else ())
        while box := self.lead(lambda: list(islice(source, 1))):
            yield box[0]

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """In place."""
        if self.size == 1 or not tensors:
            return
        small = [tensor for tensor in tensors if tensor.numel() < SMALL or not tensor.is_contiguous()]
        large = [tensor for tensor in tensors if tensor.numel() >= SMALL and tensor.is_contiguous()]
        flat = torch.cat([tensors[0].new_zeros(1), *(tensor.flatten() for tensor in small)])
        with talking():
            for work in [distributed.all_reduce(tensor, async_op=True) for tensor in (*large, flat)]:
                work.wait()
        for tensor, part in zip(small, flat[1:].split([tensor.numel() for tensor in small]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    @contextmanager
    def summoned(self, function: Callable[..., object], *arguments: object) -> Iterator[None]:
        """While the leader is inside, the others, who `obey`, run this function with these arguments."""
        self.tell((function, arguments))
        was_busy, self.busy = self.busy, True
        yield
        self.busy = was_busy

    def obey(self, first: object) -> None:
        """Until dismissed. Each function gets `first` before its arguments."""
        while order := self.tell(None):
            function, arguments = order
            function(first, *arguments)

    def dismiss(self, error: BaseException | None = None) -> None:
        self.tell(error and (_raise, (_portable(error, 0),)))


def _nothing() -> Any:
    return None


def _raise(first: object, error: BaseException) -> None:
    raise error


def _portable(error: BaseException, rank: int) -> BaseException:
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = TrainingError(f"{type(error).__name__}: {error}")
    error.add_note(f"This was raised in process {rank}.")
    return error


def is_lost(error: BaseException) -> bool:
    return isinstance(error, Lost | distributed.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))


@contextmanager
def talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_lost(error):
            raise
        cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise Lost(f"Another process of the run has ended ({cause}). Add --resume to continue.") from None
