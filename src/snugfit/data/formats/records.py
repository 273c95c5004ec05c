"""Rows that are objects with named values, from a file or from Python, as a Table."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from snugfit.data.checks import limits
from snugfit.data.formats import layouts
from snugfit.data.formats.columnar import rows_of
from snugfit.data.formats.hub import dataset_rows, is_dataset
from snugfit.data.formats.spool import Spool
from snugfit.data.media.embedded import is_stored_file
from snugfit.data.table import Cell, Origin, Row, Table, TypedCells, to_cell, to_text
from snugfit.errors import DataError, listing

Records = Callable[[], Iterable[tuple[int, Any]]]
Path = tuple[Any, ...]
# Objects that are keyed by words would give fields without end.
_MOST_FIELDS, _DEEPEST_FIELD = 1000, 5
_ROWS_A_SLICE = 4096


def read_object(source: Any, name: str = "the data") -> Table:
    if is_dataset(source):
        return from_records(name, lambda: enumerate(dataset_rows(source), 1))
    if layouts.is_squad(source):
        rows = list(from_records(name, partial(layouts.squad_questions, source, name), "question").scan())
        return Table(name, tuple(rows[0][1]) if rows else (), lambda: iter(rows), unit="question")
    if hasattr(source, "to_dicts") or hasattr(source, "notna") or hasattr(source, "to_pylist"):
        return from_records(name, lambda: enumerate(_frame_rows(source), 1))
    if isinstance(source, Mapping):
        columns = list(source.values())
        if not all(isinstance(column, list | tuple) and len(column) == len(columns[0]) for column in columns):
            raise DataError(
                f"{name} holds {listing(source)}, which are not columns of one length. "
                "If they are splits, give one of them, such as data['train']."
            )
        source = [dict(zip(source, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if not isinstance(source, Iterable):
        raise DataError(f"Cannot read a {type(source).__name__}. Give a file, a list of dicts or a DataFrame.")
    kept = source if isinstance(source, Spool) else list(source)
    return from_records(name, lambda: enumerate(kept, 1))


def _frame_rows(frame: Any) -> Iterator[Any]:
    """Of pandas, Polars or Arrow."""
    for start in range(0, len(frame), _ROWS_A_SLICE):
        if hasattr(frame, "notna"):
            part = frame.iloc[start : start + _ROWS_A_SLICE]
            yield from part.astype(object).where(part.notna(), None).to_dict("records")
        else:
            part = frame.slice(start, _ROWS_A_SLICE)
            yield from part.to_dicts() if hasattr(part, "to_dicts") else rows_of(part)


def from_records(name: str, records: Records, unit: str = "row") -> Table:
    columns, fields = _names(records, Origin(name, unit=unit))

    def scan() -> Iterator[Row]:
        for number, record in layouts.spread(records()):
            values = [*map(record.get, columns)]
            cells: dict[str, Cell]
            if _are_plain(values):
                cells = dict(zip(columns.values(), values, strict=True))
            else:
                cells = typed = TypedCells(zip(columns.values(), map(to_cell, values), strict=True))
                typed.given = values
            for path, field in fields.items():
                cells[field] = to_cell(_inside(record, path))
            yield number, cells

    return Table(name, tuple(columns.values()), scan, fields=tuple(dict.fromkeys(fields.values())), unit=unit)


def _names(records: Records, origin: Origin) -> tuple[dict[Any, str], dict[Path, str]]:
    """The columns and the fields that any record has. This is also where the limits are checked."""
    columns: dict[Any, str] = {}
    fields: dict[Path, str] = {}
    for number, record in layouts.spread(records()):
        if not isinstance(record, Mapping):
            raise DataError(
                f"{origin.where(number)}, is a {type(record).__name__} with no column names. "
                'Write each row like {"text": "...", "label": "..."}.'
            )
        if record.keys() <= columns.keys() and _are_plain(record.values()):
            continue
        for key, value in record.items():
            if key not in columns:
                columns[key] = to_text(str(key))
                limits.check_columns(len(columns), origin.name)
            if isinstance(value, str):
                if len(value) > limits.CELL:
                    raise limits.too_long(origin.where(number))
            elif limits.is_too_deep(value):
                raise limits.too_deep(origin.where(number))
            elif isinstance(value, dict) and key != "answers" and not is_stored_file(value):
                _add_fields(fields, (key,), value)
    return columns, {path: field for path, field in fields.items() if field not in columns}


def _are_plain(values: Collection[Any]) -> bool:
    """Whether they are cells as they are, and within the limits."""
    return {*map(type, values)} == {str} and len(joined := "".join(values)) <= limits.CELL and joined.isascii()


def _add_fields(fields: dict[Path, str], parent: Path, value: dict[Any, Any]) -> None:
    for key, item in value.items():
        path = (*parent, key)
        if isinstance(item, dict) and len(path) < _DEEPEST_FIELD:
            _add_fields(fields, path, item)
        elif path not in fields and len(fields) < _MOST_FIELDS:
            fields[path] = ".".join(map(str, path))


def _inside(value: Any, path: Path) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
