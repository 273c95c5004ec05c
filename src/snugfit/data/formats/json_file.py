"""JSON Lines and lists of rows, which are streamed, and documents that hold their rows some other way."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import count
from typing import IO, Any

from snugfit.data.checks import limits
from snugfit.data.formats import layouts
from snugfit.data.formats.grid import Record, grid_table
from snugfit.data.formats.records import from_records, read_object
from snugfit.data.formats.retrieval import read_judged_json
from snugfit.data.formats.text_file import TextFile
from snugfit.data.table import Number, Origin, Table, to_text
from snugfit.errors import DataError

# Numbers stay as they were written, like every other cell.
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)
# A row with no list or object in it needs no `Number`, and is parsed in a third of the time.
_FLAT_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_BETWEEN = re.compile(r"[\s,]*")
_LINES = {".jsonl", ".ndjson"}
_FIX = "Give one list of objects, or one object per line."


def is_json(file: TextFile) -> bool:
    return bool(file.file.suffixes & {".json", *_LINES} or re.match(r'\s*(\{"|\{\s*\n\s*"|\[\s*\{\s*")', file.head))


def read_json(file: TextFile, header: bool | None, expected: Collection[str]) -> Table:
    if re.match(r"\s*\[\s*[\[{\]]", file.head):
        return _read_list(file, header, expected)
    with file.reading() as text:
        filled = (line for line in iter(partial(text.readline, limits.ROW), "") if line.strip())
        first, second = next(filled, ""), next(filled, "")
    is_spread = first.strip() == "{" or len(first) == limits.ROW or first.rstrip().endswith(("[", "{", ","))
    is_squad = '"paragraphs"' in first[:2000] and '"data"' in first[:2000]
    if not (is_spread or is_squad or (first and not second and not file.file.suffixes & _LINES)):
        return from_records(file.name, partial(_lines, file), "line")
    values = _values(file, in_list=False)
    document = next(values)[1]
    if next(values, None) is not None:
        return from_records(file.name, partial(_values, file, in_list=False))
    if judged := read_judged_json(document, file.name):
        return judged
    rows = layouts.rows_in(document, file.name, file.file.part) if isinstance(document, Mapping) else document
    return read_object(rows if isinstance(rows, Mapping | list) else [rows], file.name)


def _read_list(file: TextFile, header: bool | None, expected: Collection[str]) -> Table:
    """Of objects, of SQuAD's articles, or of rows of cells."""
    items = partial(_values, file, in_list=True)
    first = next(items(), (0, None))[1]
    if layouts.is_squad({"data": [first]}):
        return read_object({"data": [article for _, article in items()]}, file.name)
    if not isinstance(first, list) or any(isinstance(cell, dict | list) for cell in first):
        return from_records(file.name, items)

    def records() -> Iterator[Record]:
        for number, row in items():
            if limits.is_too_deep(row):
                raise limits.too_deep(f"{file.name}, row {number}")
            yield number, [*map(to_text, row if isinstance(row, list) else [row])]

    return grid_table(Origin(file.name), records, header, expected, "Give every row the same number of cells.")


def _lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            is_flat = "[" not in line and line.rfind("{") == 0
            try:
                yield number, (_FLAT_DECODER if is_flat else _DECODER).decode(line)
            except json.JSONDecodeError as error:
                raise DataError(
                    f"{file.name}, line {number}, is not valid JSON: {error.msg}. Each line must be one whole object."
                ) from None
            except RecursionError:
                raise limits.too_deep(f"{file.name}, line {number}") from None


def _values(file: TextFile, *, in_list: bool) -> Iterator[tuple[int, Any]]:
    """The items of the file's one list, or the values that follow one another in it."""
    with file.reading() as text:
        buffer = _Buffer(text, file.name, limits.ROW if in_list else limits.DOCUMENT)
        if in_list and buffer.next_sign():
            buffer.at += 1
        for number in count(1):
            if (sign := buffer.next_sign()) in ("", "]"):
                break
            yield number, buffer.value()
        buffer.at += len(sign)
        if sign != "]" * in_list or buffer.next_sign():
            raise buffer.error("the list is not closed" if not sign else "there is more after the list", buffer.at)


class _Buffer:
    def __init__(self, text: IO[str], name: str, most: int) -> None:
        self.text = text
        self.name = name
        self.most = most
        self.held = ""
        self.at = 0
        self.line = 1

    def next_sign(self) -> str:
        """Empty at the end of the file."""
        while (match := _BETWEEN.match(self.held, self.at)) and match.end() == len(self.held):
            self.at = match.end()
            if not self._read_on():
                return ""
        self.at = match.end() if match else self.at
        return self.held[self.at]

    def value(self) -> Any:
        while True:
            try:
                value, self.at = _DECODER.raw_decode(self.held, self.at)
                return value
            except json.JSONDecodeError as error:
                is_cut_short = error.pos > len(self.held) - 20 or error.msg.startswith("Unterminated")
                failure = self.error(error.msg, error.pos)
                if not (is_cut_short and self._read_on()):
                    raise failure from None
            except RecursionError:
                raise limits.too_deep(f"{self.name}, line {self._line_of(self.at)}") from None

    def error(self, fault: str, place: int) -> DataError:
        return DataError(f"{self.name}, line {self._line_of(place)}, is not valid JSON: {fault}. {_FIX}")

    def _line_of(self, place: int) -> int:
        return self.line + self.held.count("\n", 0, place)

    def _read_on(self) -> bool:
        self.line, self.held, self.at = self._line_of(self.at), self.held[self.at :], 0
        if len(self.held) > self.most:
            raise DataError(
                f"{self.name}, line {self.line}: one JSON value is longer than the limit of {self.most:,} characters. "
                + _FIX
            )
        more = self.text.read(min(max(2**20, 8 * len(self.held)), self.most + 1 - len(self.held)))
        self.held += more
        return bool(more)
