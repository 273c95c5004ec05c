"""Match a file, or texts given in code, to the columns that a model was trained on."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from snugfit.data.formats.annotations import annotated
from snugfit.data.formats.grid import names_a_column
from snugfit.data.formats.named_splits import split_for_testing
from snugfit.data.formats.plain_text import is_text, read_lines, read_plain_text, with_label_file
from snugfit.data.formats.readers import read_table
from snugfit.data.formats.sources import File, Source, file_of, settled
from snugfit.data.schema import Schema
from snugfit.data.schema.columns import informative, text_columns
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Table, to_text
from snugfit.errors import DataError, listing, plural

log = logging.getLogger(__name__)
Columns = Sequence[str] | None
_SAMPLE = 2000


def open_table(
    source: Source, schema: Schema, header: bool | None, encoding: str | None, *, scored: bool = False,
    labels: File | None = None,
) -> Table:  # fmt: skip
    """A .txt file holds a text a line, unless each row needs more than one. `labels` has a label for each line."""
    source, needs_labels = settled(source), schema.labels or schema.label_columns or schema.spec.needs_targets
    source = (scored and split_for_testing(source)) or source
    if scored and needs_labels and (paired := with_label_file(source, labels, encoding)):
        return paired
    if is_text(source, (".txt",)) and not _holds_rows(source, schema, header, encoding):
        if scored and not needs_labels:
            return read_plain_text(source, encoding)
        takes_several = len(schema.text_columns) > 1 and schema.spec.needs_every_text(schema)
        if not (scored or takes_several):
            return read_lines(source, encoding)
    known = (*schema.labels, *schema.aliases) if scored and schema.spec.label_form == "class" else None
    expected = schema.text_columns + schema.label_columns
    table = read_table(source, header=header, expected=expected, encoding=encoding, labels=known)
    return annotated(table, schema.spec.label_form == "classes") if scored else table


def _holds_rows(source: Source, schema: Schema, header: bool | None, encoding: str | None) -> bool:
    """Whether standard input is a table, or a tagger's .txt file has a word a line."""
    file = file_of(source)
    if file and (file.holder or schema.spec.reads_words):
        with suppress(DataError):
            table = read_table(source, header=header, expected=schema.text_columns, encoding=encoding)
            is_known = names_a_column(list(table.columns), schema.text_columns) or not table.quoted
            return bool(header or (table.named and is_known)) if file.holder else "tags" in table.columns
    return False


def plain_texts(inputs: Sequence[Any], schema: Schema) -> list[tuple[str, ...]]:
    texts = [tuple(map(to_text, item if isinstance(item, tuple | list) else [item])) for item in inputs]
    wanted = len(schema.text_columns) or len(texts[0])
    for number, row in enumerate(texts, 1):
        if len(row) != wanted:
            raise DataError(
                f"The model takes {plural(wanted, 'text')} per row ({listing(schema.text_columns)}), and input "
                f"{number} has {len(row)}. Give each row as a tuple, or repeat --input for each of its texts."
            )
    return texts


def match_texts(table: Table, schema: Schema, text: Columns) -> tuple[str, ...]:
    if given := text or present(table, schema.text_columns):
        return counted(table, schema, [table.require(column, "--text") for column in given])
    cells = {name: values for name, values in first_cells(table).items() if name not in schema.label_columns}
    found = counted(table, schema, text_columns(table, informative(table, cells) or cells or first_cells(table)))
    if len(table.columns) > len(found):
        log.info(f"{table.name}: text from {listing(found)}.")
    return found


def present(table: Table, columns: Sequence[str]) -> Columns:
    """Numbered columns are trusted only in a file that has no names either."""
    by_number = all(column.isdecimal() and column not in table.columns for column in columns)
    return columns if not by_number and all(map(table.column, columns)) else None


def first_cells(table: Table) -> dict[str, Any]:
    return dict(Sample.of(replace(table, scan=lambda: islice(table.scan(), _SAMPLE))).cells)


def counted(table: Table, schema: Schema, found: Sequence[str]) -> tuple[str, ...]:
    if schema.text_columns and len(found) != len(schema.text_columns):
        raise DataError(
            f"The model reads {listing(schema.text_columns)}, and {table.name} has text in {listing(found)}. "
            "Name the columns to use with --text."
        )
    return tuple(found)
