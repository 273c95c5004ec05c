"""Every error that snugfit raises on purpose. Each message names the cause and the fix."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import ClassVar


class SnugfitError(Exception):
    """The root of snugfit's errors. A message is written with the command's flags, and `wording` adapts it."""

    wording: ClassVar[Callable[[str], str]] = str

    def __str__(self) -> str:
        return SnugfitError.wording(super().__str__())


class UserError(SnugfitError):
    """Something that the user gave is wrong. The command exits with 2."""


class SettingsError(UserError):
    """A setting is unknown or has a value that cannot work."""


class DataError(UserError):
    """The data cannot be read, or cannot be trained on as it is."""


class ModelError(UserError):
    """The model cannot be found, or cannot do the task."""


class FolderError(UserError):
    """A run folder cannot be used as asked."""


class BudgetError(UserError):
    """The run cannot fit its memory budget. `least_bytes` is the smallest budget that it would fit."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


class TrainingError(SnugfitError):
    """A run that had started cannot go on."""


class Stopped(SnugfitError):
    """Ctrl-C or SIGTERM stopped the run, after it saved a checkpoint."""


@contextmanager
def worded(wording: Callable[[str], str]) -> Iterator[None]:
    """Inside, in every thread, errors read as this function words them. `str` leaves them as they are written."""
    before, SnugfitError.wording = SnugfitError.wording, wording
    try:
        yield
    finally:
        SnugfitError.wording = before


def shortened(text: str, most: int = 80) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 + 3 :]}"


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Quote the first few items for a message."""
    quoted = [repr(shortened(item) if isinstance(item, str) else item) for item in items]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more


def plural(count: int, noun: str) -> str:
    """'1 row', '1,200 rows'."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def is_or_are(count: int) -> str:
    return "is" if count == 1 else "are"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""
