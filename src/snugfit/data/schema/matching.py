"""Match a file, or texts given in code, to the columns that a model was trained on."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from snugfit.config import Recipe
from snugfit.config.settings import SPAN_TASKS
from snugfit.data.checks.describe import describe_columns
from snugfit.data.conversations import holds_turns
from snugfit.data.formats.annotations import annotated
from snugfit.data.formats.grid import names_a_column
from snugfit.data.formats.plain_text import is_text, read_lines, read_plain_text, with_label_file
from snugfit.data.formats.readers import read_table
from snugfit.data.formats.sources import File, Source, file_of, settled
from snugfit.data.schema import Sample, Schema
from snugfit.data.schema.columns import choose_columns, text_columns
from snugfit.data.schema.names import WORD_NAMES
from snugfit.data.table import Table, to_text
from snugfit.errors import DataError, listing
from snugfit.tasks.labels import label_cells
from snugfit.tasks.language.schema import Outline, language_schema, source_columns, with_default_prompt
from snugfit.tasks.spans.schema import question_columns, question_schema, tagging_schema

log = logging.getLogger(__name__)
Columns = Sequence[str] | None
_SAMPLE = 2000
_NEED_TARGETS = ("seq2seq", "extractive-qa")


def open_table(
    source: Source, schema: Schema, header: bool | None, encoding: str | None, *, scored: bool = False,
    labels: File | None = None,
) -> Table:  # fmt: skip
    """A .txt file holds a text a line, unless each row needs more than one. `labels` has a label for each line."""
    source, needs_labels = settled(source), schema.labels or schema.label_columns or schema.task in _NEED_TARGETS
    if scored and needs_labels and (paired := with_label_file(source, labels, encoding)):
        return paired
    if is_text(source, (".txt",)) and not _holds_rows(source, schema, header, encoding):
        if scored and not needs_labels:
            return read_plain_text(source, encoding)
        takes_several = len(schema.text_columns) > 1 and (schema.labels or schema.prompt or schema.task in SPAN_TASKS)
        if not (scored or takes_several):
            return read_lines(source, encoding)
    table = read_table(source, header=header, expected=schema.text_columns + schema.label_columns, encoding=encoding)
    return annotated(table) if scored else table


def _holds_rows(source: Source, schema: Schema, header: bool | None, encoding: str | None) -> bool:
    """Whether standard input is a table, or a tagger's .txt file has a word a line."""
    file = file_of(source)
    if file and (file.holder or schema.task == "tagging"):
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
        separator = label_cells.any_separator(cells[columns[0]])
    return replace(schema, text_columns=_counted(table, schema, texts), label_columns=columns, separator=separator)


def match_spans(table: Table, schema: Schema, text: Columns, label: Columns) -> Schema:
    """The same for tagging and extractive-qa. A tagger trained on spans can be scored on words, and the reverse."""
    cells, names = _sample(table), tuple(schema.aliases.values()) or None
    if schema.task == "extractive-qa" or (
        _present(table, schema.text_columns) and _present(table, schema.label_columns)
    ):
        text, label = text or _present(table, schema.text_columns), label or _present(table, schema.label_columns)
    recipe = Recipe(
        task=schema.task, text=tuple(text or ()) or None, label=tuple(label or ()) or None, label_names=names
    )
    found = tagging_schema(table, cells, recipe) or question_schema(table, cells, recipe)
    assert found
    return replace(found, labels=schema.labels)


def match_span_texts(table: Table, schema: Schema, text: Columns) -> tuple[str, ...]:
    given = text or _present(table, schema.text_columns)
    if schema.task == "tagging":
        words = [name for name in table.columns if name.lower() in WORD_NAMES and not table.column("text")]
        return match_texts(table, replace(schema, text_columns=("text",)), given or words[:1])
    if found := question_columns(table, _sample(table), given, guess=True):
        return found
    raise DataError(
        f"The model reads a question and a passage, and {table.name} has {listing(table.columns, 20)}. "
        "Name the two with --text QUESTION --text PASSAGE."
    )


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


def _present(table: Table, columns: Sequence[str]) -> Columns:
    """Numbered columns are trusted only in a file that has no names either."""
    by_number = all(column.isdecimal() and column not in table.columns for column in columns)
    return columns if not by_number and all(map(table.column, columns)) else None


def _sample(table: Table) -> dict[str, Any]:
    return dict(Sample.of(replace(table, scan=lambda: islice(table.scan(), _SAMPLE))).cells)


def _counted(table: Table, schema: Schema, found: Sequence[str]) -> tuple[str, ...]:
    if schema.text_columns and len(found) != len(schema.text_columns):
        raise DataError(
            f"The model reads {listing(schema.text_columns)}, and {table.name} has text in {listing(found)}. "
            "Name the columns to use with --text."
        )
    return tuple(found)
