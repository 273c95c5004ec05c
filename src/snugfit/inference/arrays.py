"""Predictions as a Parquet file, or embeddings as a NumPy array. Both are written a block at a time."""

import json
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.errors import SettingsError

_ROWS = 2048
# It follows the array's data, where NumPy does not look, and shows that the file may be replaced.
_MARK = b"snugfit"


def write_npy(predictions: Iterable[dict[str, Any]], path: Path) -> None:
    """NumPy leaves room in a header for the number of rows to grow."""
    rows, count = iter(predictions), 0
    if "embedding" not in (first := next(rows)):
        raise SettingsError("A .npy file holds only embeddings. Give --out a .csv, .tsv, .jsonl or .parquet file.")
    header = {"descr": "<f4", "fortran_order": False}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header | {"shape": (0, len(first["embedding"]))})
        for prediction in chain([first], rows):
            file.write(np.array(prediction["embedding"], "<f4").tobytes())
            count += 1
        file.write(_MARK)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count, len(first["embedding"]))})


def is_own_npy(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-len(_MARK), 2)
        return file.read() == _MARK


def write_parquet(rows: Iterable[list[tuple[str, Any]]], path: Path) -> None:
    """The first row decides each column's type. What is neither a number nor an embedding is text, or JSON."""
    import pyarrow as arrow
    from pyarrow import parquet

    left = iter(rows)
    first = next(left)
    kinds = [
        arrow.list_(arrow.float32(), len(value))
        if name == "predicted_embedding"
        else arrow.float64()
        if isinstance(value, float) and name.startswith("predicted_")
        else arrow.string()
        for name, value in first
    ]
    schema = arrow.schema(zip([name for name, _ in first], kinds, strict=True), {_MARK: b"predictions"})
    left = chain([first], left)
    with parquet.ParquetWriter(path, schema) as writer:
        while block := [*islice(left, _ROWS)]:
            columns = [
                arrow.array([_text(value) if kind == arrow.string() else value for _, value in column], kind)
                for kind, column in zip(kinds, zip(*block, strict=True), strict=True)
            ]
            writer.write_batch(arrow.record_batch(columns, schema=schema))


def is_own_parquet(path: Path) -> bool:
    from pyarrow import parquet

    return _MARK in (parquet.read_schema(path).metadata or {})


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
