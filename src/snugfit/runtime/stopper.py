"""Ctrl-C, SIGTERM and time limits, turned into a request that the loop answers at a safe point."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class StopRequested(Exception):
    """Leaves a step or an evaluation unfinished, with the weights as they were before it. It holds any signal."""


class Stopper:
    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline
        self.signal: str | None = None

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def check(self) -> None:
        if self.signal:
            raise StopRequested(self.signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can hear signals. A second Ctrl-C interrupts at once."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._hear) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _hear(self, number: int, frame: object) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = "Ctrl-C" if number == signal.SIGINT else "SIGTERM"
