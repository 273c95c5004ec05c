"""A run stored before format 6 resumes with the rows that it started with, even where they were misread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_FIRST = ContextVar("is_first_data_version", default=False)


@contextmanager
def reading_as(data_version: int) -> Iterator[None]:
    token = _IS_FIRST.set(data_version == 1)
    try:
        yield
    finally:
        _IS_FIRST.reset(token)


def is_first_version() -> bool:
    return _IS_FIRST.get()
