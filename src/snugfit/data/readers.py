"""Any supported source as a Table."""

import json
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit.data import layouts
from snugfit.data.delimited import read_delimited
from snugfit.data.table import Number, Row, Table, to_cell
from snugfit.data.text_file import TextFile
from snugfit.errors import DataError, did_you_mean, listing

Source = Any
"""A path, a list of dicts, a dict of lists, a DataFrame or a `datasets` data set."""

Records = Callable[[], Iterable[tuple[int, Any]]]
# Numbers stay as they were written, like every other cell.
_parse_json = partial(json.loads, parse_int=Number, parse_float=Number, strict=False)


def read_table(source: Source, *, header: bool | None = None, expected: Collection[str] = ()) -> Table:
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        try:
            table = _read_file(path, header, expected)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(_unreadable(path, error)) from None
    else:
        table = _read_object(source)
    if next(table.scan(), None) is None:
        raise DataError(f"{table.name} is empty: it has no rows of data. Check that it is the one that you meant.")
    return table


def read_lines(path: Path) -> Table:
    """A file with one text a line. Blank lines are rows too, so that outputs line up with inputs."""
    try:
        file = TextFile.at(path)
    except OSError as error:
        raise DataError(_unreadable(path, error)) from None

    def scan() -> Iterator[Row]:
        return ((number, {"text": line.rstrip("\n")}) for number, line in enumerate(file.lines(), 1))

    return Table(str(path), ("text",), scan, "line", named=False)


def _unreadable(path: Path, error: Exception) -> str:
    if path.is_dir():
        return f"{path} is a folder. Give one of the files in it: {listing(sorted(p.name for p in path.iterdir()))}."
    if isinstance(error, FileNotFoundError):
        hint = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
        return f"There is no file {path}.{hint} Check the path, which starts from {Path.cwd()}."
    return f"Cannot read {path}: {error}. Check that the file is whole and that you may read it."


def _read_file(path: Path, header: bool | None, expected: Collection[str]) -> Table:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise DataError(f"{path} is a pipe or a device, which can be read only once. Save it to a file first.")
    with path.open("rb") as raw:
        if raw.read(4) == b"PAR1":
            return _from_records(str(path), partial(_parquet_records, path))
    file = TextFile.at(path)
    start = next((line.strip() for line in file.lines() if line.strip()), "")
    is_json = bool({".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes[-2:]})
    if is_json and (start.startswith("[") or start == "{"):
        return _read_object(_json_document(file), str(path))
    if is_json or start.startswith('{"'):
        if '"paragraphs"' in start[:2000] and '"data"' in start[:2000]:
            return _read_object(_json_document(file), str(path))
        return _from_records(str(path), partial(_json_lines, file), "line")
    return read_delimited(file, header, expected)


def _json_document(file: TextFile) -> Any:
    try:
        return _parse_json("".join(file.lines()))
    except json.JSONDecodeError as error:
        raise DataError(
            f"{file.path}, line {error.lineno}, is not valid JSON: {error.msg}. "
            "Give one list of objects, or one object a line."
        ) from None


def _json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            try:
                yield number, _parse_json(line)
            except json.JSONDecodeError as error:
                raise DataError(
                    f"{file.path}, line {number}, is not valid JSON: {error.msg}. Each line must be one whole object."
                ) from None


def _parquet_records(path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet  # Only Parquet users pay for its memory.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from enumerate((row for batch in file.iter_batches(1024) for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}. Export or download it again.") from None


def _read_object(source: Any, name: str = "the data") -> Table:
    if hasattr(source, "features") and hasattr(source, "with_format"):
        return _from_records(name, partial(_dataset_records, source.with_format(None)))
    if layouts.is_squad(source):
        return _from_records(name, partial(layouts.squad_questions, source, name), "question")
    if hasattr(source, "to_dicts"):
        source = source.to_dicts()
    elif hasattr(source, "notna"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    elif isinstance(source, Mapping):
        columns = list(source.values())
        if not all(isinstance(column, list | tuple) and len(column) == len(columns[0]) for column in columns):
            raise DataError(
                f"{name} holds {listing(source)}, which are not columns of one length. "
                "If they are splits, give one of them, such as data['train']."
            )
        source = [dict(zip(source, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if not isinstance(source, Iterable):
        raise DataError(f"Cannot read a {type(source).__name__}. Give a file, a list of dicts or a DataFrame.")
    rows = list(source)
    return _from_records(name, lambda: enumerate(rows, 1))


def _dataset_records(dataset: Any) -> Iterator[tuple[int, Any]]:
    """Numbered classes take the names that the data set has for them; -1 marks a row with no label."""
    features = {column: getattr(feature, "feature", feature) for column, feature in (dataset.features or {}).items()}
    names = {column: dict(enumerate(kind.names)) for column, kind in features.items() if hasattr(kind, "int2str")}
    for number, row in enumerate(dataset, 1):
        for column, known in names.items():
            value = row[column]
            row[column] = [known.get(item) for item in value] if isinstance(value, list) else known.get(value)
        yield number, row


def _from_records(name: str, records: Records, unit: str = "row") -> Table:
    columns: dict[Any, str] = {}
    for number, record in layouts.spread(records()):
        if not isinstance(record, Mapping):
            raise DataError(
                f"{name}, {unit} {number}, is a {type(record).__name__} with no column names. "
                'Write each row like {"text": "...", "label": "..."}.'
            )
        columns |= {key: str(key) for key in record if key not in columns}

    def scan() -> Iterator[Row]:
        for number, record in layouts.spread(records()):
            yield number, {column: to_cell(record.get(key)) for key, column in columns.items()}

    return Table(name, tuple(columns.values()), scan, unit)
