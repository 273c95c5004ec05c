"""Parquet and Arrow files. Only those who use them pay for importing pyarrow."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from snugfit.data.formats.hub import with_names
from snugfit.data.formats.sources import File
from snugfit.data.version import is_first_version
from snugfit.errors import DataError

MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
# A binary cell may hold a whole image or clip.
_BATCH, _BINARY_BATCH = 1024, 32


def columnar_rows(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow.ipc
    import pyarrow.parquet

    with file.path.open("rb") as raw:
        kind = "Parquet" if (start := raw.read(4)) == b"PAR1" else "Arrow"
        raw.seek(0)
        try:
            if kind == "Parquet":
                reader = pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=2**20)
                schema = reader.schema_arrow
                batches = reader.iter_batches(_rows_at_once(schema), use_threads=False)
            elif start == b"ARRO":
                reader = pyarrow.ipc.open_file(raw)
                schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(raw)
                schema = batches.schema
            names = _class_names(schema)
            if kind == "Parquet":
                # Runs on Parquet files are stored with their classes as numbers. Tags mean nothing without names.
                numbered = {c: range(len(known)) for c, known in names.items() if "O" not in known}
                if "tokens" not in schema.names:
                    names = {c: names[c] for c in names if c not in numbered} | ({} if is_first_version() else numbered)
            for batch in batches:
                yield from with_names(rows_of(batch), names)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise DataError(f"Cannot read {file.name} as {kind}: {error}. Export or download it again.") from None


def rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    """Of an Arrow table or batch."""
    batch.validate(full=True)  # A damaged offset would be read past its buffer.
    nested = {field.name: field.type for field in batch.schema if re.search("struct<|arrow.json", str(field.type))}
    for start in range(0, batch.num_rows, size := _rows_at_once(batch.schema)):
        for row in batch.slice(start, size).to_pylist():
            if nested and not is_first_version():
                row |= {name: _decoded(row[name], kind) for name, kind in nested.items()}
            yield row


def _rows_at_once(schema: Any) -> int:
    return _BINARY_BATCH if any("binary" in str(field.type) for field in schema) else _BATCH


def _decoded(value: Any, kind: Any) -> Any:
    """Arrow holds JSON as text, and gives each object the keys of all the others in its column, with nulls."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and kind.num_fields:
        return {one.name: _decoded(value[one.name], one.type) for one in kind if value[one.name] is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _class_names(schema: Any) -> dict[str, Any]:
    """As the `datasets` library notes them."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
        return {column: kind["names"] for column, kind in inner.items() if "names" in kind and column in schema.names}
    return {}
