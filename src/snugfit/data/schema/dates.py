"""Whether a column holds dates, and the moment that each stands for."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial

from snugfit.data.table import as_number
from snugfit.errors import DataError

Clock = Callable[[str], float | None]
_NUMERIC = re.compile(
    r"(\d{1,4})([./-])(\d{1,2})\2(\d{1,4})(?:[, T]+(\d{1,2}):(\d\d)(?::(\d\d))?[\d.]*\s*([ap]m)?)?", re.I
)
_WORDED = (
    *(form.replace("%b", month) for form in ("%d %b %Y", "%b %d, %Y", "%b %d %Y", "%b %Y") for month in ("%b", "%B")),
    *("%d-%b-%Y", "%d-%b-%y", "%Y-%m", "%a %b %d %H:%M:%S %z %Y", "%a, %d %b %Y %H:%M:%S %z"),
)


def clock_for(column: str, cells: Sequence[str], name: str) -> Clock | None:
    """Numbers, such as years or Unix times, are moments only in a column whose name says so."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if all(as_number(cell) is not None for cell in filled):
        return as_number if filled and re.search(r"date|time|year|created|_at$|utc", column.lower()) else None
    matches = [match for cell in filled if (match := _NUMERIC.fullmatch(cell)) and len(match[1]) < 4]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in matches)
    clock = lru_cache(maxsize=4096)(partial(_moment, day_first=day_first))
    spread = filled[:: max(1, len(filled) // 100)]
    if sum(clock(cell) is not None for cell in spread) <= len(spread) / 2:
        return None
    if matches and not day_first and all(int(match[3]) <= 12 for match in matches):
        raise DataError(
            f"The dates in column {column!r} of {name}, such as {matches[0][0]}, may have the day or the month first. "
            "Write them like 2024-01-31."
        )
    return clock


def _moment(text: str, day_first: bool) -> float | None:
    """A time with no zone is in UTC."""
    text = text.strip()
    readers: list[Callable[[str], datetime]] = [
        datetime.fromisoformat,
        partial(_numeric, day_first=day_first),
        *(partial(_worded, f) for f in _WORDED),
    ]
    for read in readers:
        with suppress(ValueError, OverflowError):
            found = read(text)
            return (found if found.tzinfo else found.replace(tzinfo=UTC)).timestamp()
    return None


def _worded(form: str, text: str) -> datetime:
    return datetime.strptime(text, form)


def _numeric(text: str, day_first: bool) -> datetime:
    if not (match := _NUMERIC.fullmatch(text)):
        raise ValueError(text)
    first, second, third, hour, minute, seconds = (int(match[group] or 0) for group in (1, 3, 4, 5, 6, 7))
    day, month = (first, second) if day_first else (second, first)
    year = third if third > 99 else third + (2000 if third < 69 else 1900)
    hour = hour % 12 + 12 * (match[8].lower() == "pm") if match[8] else hour
    return datetime(*((first, second, third) if len(match[1]) == 4 else (year, month, day)), hour, minute, seconds)
