"""Match a file, or texts given in code, to the columns that a model was trained on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit.config import Recipe
from snugfit.data import labels
from snugfit.data.columns import choose_columns, text_columns
from snugfit.data.conversations import holds_turns
from snugfit.data.language import Outline, language_schema, source_columns, with_default_prompt
from snugfit.data.plain_text import read_plain_text
from snugfit.data.readers import Source, read_lines, read_table
from snugfit.data.schema import Schema, cells_by_column
from snugfit.data.table import Table, to_text
from snugfit.errors import DataError, listing

log = logging.getLogger(__name__)
Columns = Sequence[str] | None
_SAMPLE = 2000


def open_table(source: Source, schema: Schema, header: bool | None, *, scored: bool = False) -> Table:
    """A .txt file holds a text a line, unless each row needs more than one."""
    if isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".txt":
        if scored and not (schema.labels or schema.label_columns or schema.task == "seq2seq"):
            return read_plain_text(Path(source).expanduser())
        if not scored and (len(schema.text_columns) < 2 or not (schema.labels or schema.prompt)):
            return read_lines(Path(source).expanduser())
    return read_table(source, header=header, expected=schema.text_columns + schema.label_columns)


def plain_texts(inputs: Sequence[Any], schema: Schema) -> list[tuple[str, ...]]:
    texts = [tuple(map(to_text, item if isinstance(item, tuple | list) else [item])) for item in inputs]
    wanted = len(schema.text_columns) or len(texts[0])
    for number, row in enumerate(texts, 1):
        if len(row) != wanted:
            raise DataError(
                f"The model reads {wanted} texts a row ({listing(schema.text_columns)}), and input {number} has "
                f"{len(row)}. Give each row as a tuple, or repeat --input for each of its texts."
            )
    return texts


def match_texts(table: Table, schema: Schema, text: Columns) -> tuple[str, ...]:
    if given := text or _present(table, schema.text_columns):
        return _counted(table, schema, [table.require(column, "--text") for column in given])
    cells = {name: values for name, values in _sample(table).items() if name not in schema.label_columns}
    found = _counted(table, schema, text_columns(table, cells or _sample(table)))
    if len(table.columns) > len(found):
        log.info(f"{table.name}: text from {listing(found)}.")
    return found


def match_schema(table: Table, schema: Schema, text: Columns = None, label: Columns = None) -> Schema:
    """The schema with this table's own names for the columns."""
    text, label = text or _present(table, schema.text_columns), label or _present(table, schema.label_columns)
    if not label and len(schema.label_columns) > 1:
        label = schema.label_columns
    cells = _sample(table)
    texts, columns = choose_columns(table, cells, text, label)
    if not (text and label):
        log.info(f"{table.name}: text from {listing(texts)}, labels from {listing(columns)}.")
    outputs = len(schema.labels)
    if len(columns) not in {"classification": [1], "multi-label": [1, outputs], "regression": [outputs]}[schema.task]:
        raise DataError(f"{listing(columns)} do not match the model's {listing(schema.labels)}. Use --label.")
    separator = schema.separator
    if schema.task == "multi-label" and not separator and not any(set(name) & set("|;,") for name in schema.labels):
        separator = labels.any_separator(cells[columns[0]])
    return replace(schema, text_columns=_counted(table, schema, texts), label_columns=columns, separator=separator)


def match_pairs(table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
    """The same for a language task. A model that snugfit did not train takes its task from the table."""
    own_texts = _present(table, schema.text_columns)
    if own_texts and schema.kind and not (text or label) and all(map(table.column, schema.label_columns)):
        return schema
    cells = _sample(table)
    has_turns, task = any(holds_turns(values[0]) for values in cells.values()), schema.task
    if outline.form == "decoder" and not schema.text_columns:
        task = "chat" if has_turns or len(cells) > 1 else "causal-lm"
    recipe = Recipe(task=task, text=tuple(text or own_texts or ()) or None, label=tuple(label or ()) or None)
    found = language_schema(table, cells, recipe, lambda: outline)
    assert found
    if (found.text_columns, found.label_columns) != (recipe.text, recipe.label or ()):
        log.info(f"{table.name}: {describe_columns(found)}.")
    if not schema.text_columns or has_turns:
        return found
    texts = _counted(table, schema, found.text_columns) if schema.prompt else found.text_columns
    return replace(found, text_columns=texts, prompt=schema.prompt, kind=schema.kind or found.kind)


def match_requests(table: Table, schema: Schema, text: Columns, outline: Outline) -> Schema:
    """For a table that need have no targets."""
    cells = _sample(table)
    talks = [name for name in text or cells if holds_turns(cells[table.require(name, "--text")][0])]
    if talks and (schema.task == "chat" or (outline.form == "decoder" and not schema.text_columns)):
        return replace(schema, task="chat", text_columns=(talks[0],), prompt=None)
    given = text or _present(table, schema.text_columns)
    found = given or source_columns(
        table, {name: cells[name] for name in cells if name not in schema.label_columns} or cells
    )
    if not given and len(table.columns) > len(found):
        log.info(f"{table.name}: text from {listing(found)}.")
    matched = replace(schema, text_columns=_counted(table, schema, found) if schema.prompt else tuple(found))
    return matched if schema.text_columns else with_default_prompt(matched, lambda: outline)


def describe_columns(schema: Schema) -> str:
    kind = "labels" if schema.labels else "targets"
    others = f", {kind} from {listing(schema.label_columns)}" if schema.label_columns else ""
    return f"text from {listing(schema.text_columns)}{others}"


def _present(table: Table, columns: Sequence[str]) -> Columns:
    """Numbered columns are trusted only in a file that has no names either."""
    by_number = all(column.isdecimal() and column not in table.columns for column in columns)
    return columns if not by_number and all(map(table.column, columns)) else None


def _sample(table: Table) -> dict[str, Any]:
    return cells_by_column(replace(table, scan=lambda: islice(table.scan(), _SAMPLE)))


def _counted(table: Table, schema: Schema, found: Sequence[str]) -> tuple[str, ...]:
    if schema.text_columns and len(found) != len(schema.text_columns):
        raise DataError(
            f"The model reads {listing(schema.text_columns)}, and {table.name} has text in {listing(found)}. "
            "Name the columns to use with --text."
        )
    return tuple(found)
