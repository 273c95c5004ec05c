"""Rows as every reader gives them: cells are text, or lists of text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast

from snugfit.data.media.embedded import is_stored_file, location_of
from snugfit.errors import DataError, did_you_mean, listing

Cell = str | list[str]
Row = tuple[int, dict[str, Cell]]
Item = TypeVar("Item")
PART = 2**36
CHUNK = 2048
CHUNK_CHARACTERS = 2**23
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[\d.]+|True|False|None""")
_to_json = json.JSONEncoder(ensure_ascii=False, default=str, skipkeys=True).encode


class Number(str):
    """A number in a JSON file, as it was written."""

    __slots__ = ()


class Unlabelled(str):
    """The empty text, where a dataset's own features say that a row has no class."""


class Nested(str):
    """The text of an object or a list inside a cell. It remembers its value."""

    value: Any


class TypedCells(dict[str, Cell]):
    """A row from a source that has types. `given` has each column's value before it became text."""

    __slots__ = ("given",)
    given: list[Any]


@dataclass(frozen=True)
class Origin:
    """Where rows come from. A row's number is that of its line, or other `unit`.

    With several files, the number's high bits are the file's place in `parts`.
    """

    name: str
    unit: str = field(default="row", kw_only=True)
    parts: Sequence[str] = field(default=(), kw_only=True)

    def place(self, number: int) -> tuple[str, int]:
        part, line = divmod(number, PART)
        return self.parts[part] if self.parts else self.name, line

    def where(self, number: int) -> str:
        name, line = self.place(number)
        return name if self.unit == "file" else f"{name}, {self.unit} {line}"

    def listing(self, numbers: Sequence[int], count: int, most: int = 6) -> str:
        """The first few of `count` rows."""
        shown = [self.where(int(number)) if self.parts else str(number) for number in numbers[:most]]
        text = "; ".join(shown) if self.parts else f"{self.unit}{'s' * (count > 1)} {', '.join(shown)}"
        return text + (f" and {count - len(shown):,} more" if count > len(shown) else "")


@dataclass(frozen=True)
class Table(Origin):
    """`scan` reads the rows afresh. `fields` are the further columns, such as `user.name`, that lie inside objects.

    `quoted` says that quotes may join several lines into a row. `corpus` reads the documents that queries are searched
    among, where the source has them apart from its rows.
    """

    columns: tuple[str, ...]
    scan: Callable[[], Iterator[Row]]
    named: bool = True
    fields: tuple[str, ...] = ()
    quoted: bool = False
    corpus: Callable[[], Iterator[str]] | None = None

    def column(self, wanted: str) -> str | None:
        """The column of that name, in any case, or of that number from 1."""
        if wanted in self.columns or wanted in self.fields:
            return wanted
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        alike = [column for column in self.columns if column.lower() == wanted.strip().lower()]
        return alike[0] if len(alike) == 1 else None

    def only(self, places: Iterable[int]) -> "Table":
        """The rows at these places, counted from 0."""
        wanted = set(map(int, places))
        return replace(self, scan=lambda: (row for place, row in enumerate(self.scan()) if place in wanted))

    def require(self, wanted: str, option: str) -> str:
        if (column := self.column(wanted)) is None:
            raise DataError(
                f"{self.name} has no column {wanted!r}.{did_you_mean(wanted, self.columns + self.fields)} "
                f"Its columns are {listing(self.columns + self.fields, 20)}. Name the right one with {option}."
            )
        return column


def to_cell(value: Any) -> Cell:
    """A missing value is the empty text; nothing else is interpreted."""
    if type(value) is Number:
        return str(value)
    if isinstance(value, str):
        return value if type(value) is str and value.isascii() else to_text(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | set):
        return [to_text(item) for item in value]
    return to_text(value)


def to_text(value: Any) -> str:
    if (type(value) is str and value.isascii()) or type(value) is Unlabelled:
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float | list) and (location := location_of(value)):
        return location
    if isinstance(value, dict | list | tuple):
        nested = Nested(_whole_characters(_to_json(value) if isinstance(value, dict) else str(value)))
        nested.value = value
        return nested
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return _whole_characters(str(value))


def _whole_characters(text: str) -> str:
    """JSON can hold half of an emoji, which no tokenizer takes."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_structure(cell: Any) -> Any:
    """The lists and objects in a cell. A CSV file holds them as JSON, or in Python's or NumPy's notation."""
    if isinstance(cell, str) and not isinstance(cell, Nested) and cell.lstrip().startswith(("[", "{")):
        for parse in (partial(json.loads, strict=False), _from_python, _from_numpy):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return _plain(parse(cell.strip()))
    return _plain(cell)


def _from_python(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python warns of a backslash that escapes nothing.
        return ast.literal_eval(text)


def _from_numpy(text: str) -> Any:
    """pandas saves a dataset's lists as `array([...], dtype=object)`, or with no commas."""
    return _from_python(re.sub(r"\barray(?=\(\[)|,\s*dtype=\w+(?=\))", "", re.sub(r"\}\s+\{", "}, {", text)))


def as_list(cell: Cell) -> list[str] | None:
    """The texts in a flat list, in any of those notations."""
    if isinstance(cell, list):
        return cell
    text = cell.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return [to_text(item) for item in json.loads(text, strict=False)]
    if _ITEM.sub("", text[1:-1]).replace(",", "").strip():
        return None
    with suppress(ValueError, SyntaxError):
        return [to_text(_from_python(item)) if "\\" in item else _unquoted(item) for item in _ITEM.findall(text)]
    return None


def _unquoted(item: str) -> str:
    return item[1:-1] if item[0] in "'\"" else item


def as_given(cell: Cell) -> Any:
    """With the objects in it as objects again."""
    return _plain(cell) if isinstance(cell, Nested | list) else cell


def with_types(cells: dict[str, Cell]) -> dict[str, Any]:
    """Numbers, booleans, lists and objects as the source has them. In a CSV file, all are texts."""
    given = dict(zip(cells, getattr(cells, "given", ()), strict=False))
    return {name: _plain(given.get(name, cell)) for name, cell in cells.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        if isinstance(value, Number):
            return int(value) if len(value) < 18 and value.isdecimal() else json.loads(value)
        return _plain(value.value) if isinstance(value, Nested) else to_text(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict) and not is_stored_file(value):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, int | float) else to_text(value)


def as_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else " ".join(cell)


def as_texts(cells: Sequence[Cell]) -> Sequence[str]:
    return [*map(as_text, cells)] if list in map(type, cells) else cast(Sequence[str], cells)


def as_number(cell: Cell) -> float | None:
    """The finite number that a cell holds, with a decimal point or comma."""
    try:
        number = float(cell.replace(",", ".")) if isinstance(cell, str) and "_" not in cell else math.nan
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def as_whole(value: Any) -> int | None:
    number = as_number(value) if isinstance(value, str) else value if isinstance(value, int | float) else None
    return int(number) if number is not None and abs(number) < 2**53 and number == int(number) else None


def in_chunks(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Few enough at a time to hold in memory, however long they are."""
    chunk: list[Item] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += characters(item)
        if len(chunk) == CHUNK or size > CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
