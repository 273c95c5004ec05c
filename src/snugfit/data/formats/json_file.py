"""JSON Lines and lists of rows, which are streamed, and documents that hold their rows some other way."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import ijson  # type: ignore[import-untyped]

from snugfit.data.checks import limits
from snugfit.data.formats import layouts
from snugfit.data.formats.grid import Record, grid_table
from snugfit.data.formats.records import from_records, read_object
from snugfit.data.formats.text_file import TextFile
from snugfit.data.table import Number, Origin, Table, to_text
from snugfit.errors import DataError

# Numbers stay as they were written, like every other cell.
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)
# ijson's C backend garbles half of an emoji, and crashes the process on a number of over 4,300 digits.
_IJSON = ijson.get_backend("python")
_NESTS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_SIGN = re.compile(r"[^\s,]")
_LINES = {".jsonl", ".ndjson"}
_FIX = "Give one list of objects, or one object a line."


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

    return grid_table(Origin(file.name), records, header, expected, "Give every row the same cells.")


def _lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            try:
                yield number, _DECODER.decode(line)
            except json.JSONDecodeError as error:
                raise DataError(
                    f"{file.name}, line {number}, is not valid JSON: {error.msg}. Each line must be one whole object."
                ) from None
            except RecursionError:
                raise limits.too_deep(f"{file.name}, line {number}") from None


def _values(file: TextFile, *, in_list: bool) -> Iterator[tuple[int, Any]]:
    """The items of the file's one list, or the values that follow one another in it."""
    number = 0
    try:
        for number, value in _streamed(file, in_list):
            yield number, value
    except (ijson.JSONError, ValueError):
        # ijson takes no NaN, stray comma or tab in a string, and its errors name no line.
        yield from islice(enumerate(_read_whole(file, in_list, number + 1), 1), number, None)


def _streamed(file: TextFile, in_list: bool) -> Iterator[tuple[int, Any]]:
    """Built from events, because `ijson.items` has no bound on the size or the depth of an item."""
    most = limits.ROW if in_list else limits.DOCUMENT
    builder, number, depth, size = ijson.ObjectBuilder(), 1, 0, 0

    def blocks() -> Iterator[bytes]:
        nonlocal size
        with file.reading() as text:
            while block := text.read(2**16):
                if (size := size + len(block)) > most:
                    raise DataError(
                        f"{file.name}, row {number}, is longer than the limit of {most:,} characters. {_FIX}"
                    )
                yield block.encode()

    events = _IJSON.basic_parse(ijson.from_iter(blocks()), multiple_values=not in_list)
    for event, value in islice(events, 1 if in_list else 0, None):
        if (depth := depth + _NESTS.get(event, 0)) > 2 * limits.NESTING:
            raise limits.too_deep(f"{file.name}, row {number}")
        if depth >= 0:
            builder.event(event, Number(value) if event == "number" else value)
        if depth == 0:
            yield number, builder.value
            builder, number, size = ijson.ObjectBuilder(), number + 1, 0


def _read_whole(file: TextFile, in_list: bool, bad_row: int) -> Iterator[Any]:
    with file.reading() as opened:
        text = opened.read(limits.DOCUMENT + 1)
    if len(text) > limits.DOCUMENT:
        raise DataError(f"{file.name}, row {bad_row}, is not valid JSON. {_FIX}")
    place = text.index("[") + 1 if in_list else 0
    try:
        while (sign := _SIGN.search(text, place)) and sign[0] != "]":
            value, place = _DECODER.raw_decode(text, sign.start())
            yield value
        if in_list and not sign:
            raise json.JSONDecodeError("the list is not closed", text, len(text))
        if more := _SIGN.search(text, sign.end() if sign and in_list else place):
            raise json.JSONDecodeError("there is more after the list", text, more.start())
    except json.JSONDecodeError as error:
        raise DataError(f"{file.name}, line {error.lineno}, is not valid JSON: {error.msg}. {_FIX}") from None
    except RecursionError:
        raise limits.too_deep(file.name) from None
