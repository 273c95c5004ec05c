"""Whether a column holds dates, and the moment that each stands for."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial

from dateutil import parser

from snugfit.data.table import as_number
from snugfit.errors import DataError

Clock = Callable[[str], float | None]
_YEAR_LAST = re.compile(r"(\d{1,3})([./-])(\d{1,2})\2\d{1,4}(?:[, T]+\d+:.*)?")
# dateutil also finds a date in ids such as 45-3, 7-1001 or 100203.
_LIKE_A_DATE = re.compile(r"\d[./-]\w+[./-]\d|^\d{4}-\d|[a-zA-Z]{3}.*\d{4}")


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """dateutil's own century moves with today's date, and a split must not."""
        return year if year > 99 else year + (2000 if year < 69 else 1900)


_PARSER = parser.parser(_Calendar())


def clock_for(column: str, cells: Sequence[str], name: str) -> Clock | None:
    """Numbers, such as years or Unix times, are moments only in a column whose name says so."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if all(as_number(cell) is not None for cell in filled):
        return as_number if filled and re.search(r"date|time|year|created|_at$|utc", column.lower()) else None
    matches = [match for cell in filled if (match := _YEAR_LAST.fullmatch(cell))]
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
    for read in (datetime.fromisoformat, partial(_parse, day_first=day_first)):
        with suppress(ValueError, ArithmeticError):
            found = read(text)
            return found.replace(tzinfo=found.tzinfo or UTC).timestamp()
    return None


def _parse(text: str, day_first: bool) -> datetime:
    """dateutil fills in a missing year or month, and swaps a day and a month that do not fit. Neither is a date."""
    match = _YEAR_LAST.fullmatch(text)
    parse = partial(_PARSER.parse, text, dayfirst=bool(match and day_first), tzinfos=_offset)
    found = parse(default=datetime(1, 1, 1))
    is_swapped = match and found.day != int(match[1 if day_first else 3])
    if is_swapped or not _LIKE_A_DATE.search(text) or found != parse(default=datetime(2, 3, 1)):
        raise ValueError(text)
    return found


def _offset(zone: str | None, seconds: int | None) -> int:
    if zone and seconds is None:
        raise ValueError(f"{zone} may stand for several time zones")
    return seconds or 0
