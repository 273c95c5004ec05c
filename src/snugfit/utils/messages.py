"""snugfit's log, shown on standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from snugfit.config.values import show_duration
from snugfit.utils.terminal import one_line, printable

log = logging.getLogger(__name__)
_FIRST_COUNT_SECONDS, _SECONDS_BETWEEN_COUNTS = 3, 15


class _Messages(logging.Handler):
    def __init__(self, quiet: bool) -> None:
        super().__init__()
        self.quiet = quiet
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text, is_warning = record.getMessage(), record.levelno >= logging.WARNING
        if is_warning and text not in self.warnings:
            self.warnings.append(text)
            tqdm.write(one_line(f"Warning: {text}"), file=sys.stderr)
        elif not (is_warning or self.quiet):
            tqdm.write(printable(text), file=sys.stderr)


@contextmanager
def handled_by(handler: logging.Handler, name: str) -> Iterator[None]:
    """The logger of that name goes to this handler, and to none above it."""
    logger = logging.getLogger(name)
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


@contextmanager
def showing_messages(quiet: bool) -> Iterator[list[str]]:
    """Show snugfit's log, or only its warnings. Yields the list in which the warnings gather."""
    handler = _Messages(quiet)
    with handled_by(handler, "snugfit"):
        yield handler.warnings


class Counting:
    """Shows, now and then, how far long work on rows has got."""

    def __init__(self, done: str, total: int = 0, rows: int = 0) -> None:
        self.done = done
        self.total = total
        self.rows = int(rows)
        self._started = time.monotonic()
        self._due = self._started + _FIRST_COUNT_SECONDS

    def add(self, rows: int) -> None:
        self.rows += rows
        if (now := time.monotonic()) >= self._due and self.rows != self.total:
            self._due = now + _SECONDS_BETWEEN_COUNTS
            left = (now - self._started) * (self.total / max(1, self.rows) - 1)
            log.info(f"{self.done} {self.rows:,} rows" + f" of {self.total:,}; {show_duration(left)} left" * (left > 0))
