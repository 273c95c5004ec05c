"""Rows as every reader gives them: cells are text, or lists of text."""

import ast
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from snugfit.errors import DataError, did_you_mean, listing

Cell = str | list[str]
Row = tuple[int, dict[str, Cell]]


class Number(str):
    """A number in a JSON file, as it was written."""


class Nested(str):
    """The text of an object inside a cell. It remembers the object."""

    value: dict[Any, Any]


@dataclass(frozen=True)
class Table:
    """`scan` reads the rows afresh, each with the number of the line or row (the `unit`) where it starts."""

    name: str
    columns: tuple[str, ...]
    scan: Callable[[], Iterator[Row]]
    unit: str = "row"
    named: bool = True

    def where(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def column(self, wanted: str) -> str | None:
        """The column of that name, in any case, or of that number from 1."""
        if wanted in self.columns:
            return wanted
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        alike = [column for column in self.columns if column.lower() == wanted.strip().lower()]
        return alike[0] if len(alike) == 1 else None

    def require(self, wanted: str, option: str) -> str:
        if (column := self.column(wanted)) is None:
            raise DataError(
                f"{self.name} has no column {wanted!r}.{did_you_mean(wanted, self.columns)} "
                f"Its columns are {listing(self.columns, 20)}. Name the right one with {option}."
            )
        return column


def to_cell(value: Any) -> Cell:
    """A missing value is the empty text; nothing else is interpreted."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | set):
        return [to_text(item) for item in value]
    return to_text(value)


def to_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, dict):
        nested = Nested(json.dumps(value, ensure_ascii=False, default=str))
        nested.value = value
        return nested
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # JSON can hold half of an emoji, which no tokenizer takes.
    return str(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_structure(cell: Any) -> Any:
    """The lists and objects in a cell. A CSV file holds them as JSON or in Python's notation."""
    if isinstance(cell, str) and not isinstance(cell, Nested) and cell.lstrip().startswith(("[", "{")):
        for parse in (partial(json.loads, strict=False), ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return _plain(parse(cell.strip()))
    return _plain(cell)


def as_given(cell: Cell) -> Any:
    """With the objects in it as objects again."""
    return _plain(cell) if isinstance(cell, Nested | list) else cell


def _plain(value: Any) -> Any:
    value = value.value if isinstance(value, Nested) else value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Number):
        return json.loads(value)
    return value if value is None or isinstance(value, int | float) else to_text(value)


def as_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else " ".join(cell)


def as_number(cell: Cell) -> float | None:
    """The finite number that a cell holds, with a decimal point or comma."""
    try:
        number = float(cell.replace(",", ".")) if isinstance(cell, str) and "_" not in cell else math.nan
    except ValueError:
        return None
    return number if math.isfinite(number) else None
