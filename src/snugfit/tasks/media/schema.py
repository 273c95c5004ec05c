"""Which column of a table holds images or audio, and which their labels, transcripts or conversations."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from snugfit.config import Recipe
from snugfit.data.conversations import has_images, holds_turns
from snugfit.data.schema import Schema, values
from snugfit.data.schema.matching import Columns, first_cells, present
from snugfit.data.schema.media import media_columns
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.schema.values import Cells
from snugfit.data.table import Cell, Table, as_structure, as_text, as_texts
from snugfit.errors import DataError, listing
from snugfit.tasks.labels.schema import label_readings

IMAGE_COLUMNS, PLACEHOLDER = ("images", "image"), "<image>"
LABEL_TASKS = {
    ("images", "classification"): "image-classification",
    ("images", "multi-label"): "image-multi-label",
    ("images", "regression"): "image-regression",
    ("audio", "classification"): "audio-classification",
}
_TRANSCRIPTS = ("transcription", "transcript", "sentence", "text", "normalized_text", "raw_text")
_SPEAKER = re.compile(r"(?i)(speaker|spk|client|actor)[_ ]?(id|name)?")
# Facts of a recording, which are no labels unless the user names them.
_OF_THE_FILE = re.compile(r"(?i)duration\w*|length|offset|sampl\w+_rate|width|height|(up|down)_votes")


def media_column(table: Table, sample: Sample, recipe: Recipe, medium: str, task: str) -> str | None:
    """None unless the table has one. If the task is named, it must."""
    is_named = recipe.task == task
    if recipe.text:
        return _only(table, recipe.text, medium) if is_named else None
    found = [name for name, kind in sample.media.items() if kind == medium]
    if is_named and not found:
        raise _no_column(table, medium)
    return next(iter(found), None)


def matched_column(table: Table, schema: Schema, text: Columns) -> str:
    """The one that a trained model is to read."""
    medium = str(schema.spec.medium)
    if given := text or present(table, schema.text_columns):
        return _only(table, given, medium)
    found = [name for name, kind in media_columns(first_cells(table)).items() if kind == medium]
    if not found and len(table.columns) > 1:
        raise _no_column(table, medium)
    return (found or table.columns)[0]


def speaker_column(schema: Schema, sample: Sample) -> str | None:
    """With fewer than three speakers, holding one out would leave too little to train on."""
    named = (name for name in sample.cells if _SPEAKER.fullmatch(name) and name not in schema.label_columns)
    return next((name for name in named if len({*as_texts(sample.cells[name])}) > 2), None)


def readings_of_labels(table: Table, sample: Sample, recipe: Recipe, column: str, medium: str) -> Iterator[Reading]:
    def for_media(reading: Reading, task: str) -> Schema:
        return replace(reading.schema(), task=task)

    cells = {name: own for name, own in _candidates(sample.cells, recipe).items() if name != column}
    for reading in label_readings(table, Sample(cells, sample.rows), replace(recipe, text=(column,))):
        task = recipe.task or LABEL_TASKS.get((medium, reading.task))
        if task and (recipe.task or reading.evidence):
            yield replace(reading, task=task, schema=partial(for_media, reading, task))


def readings_of_transcripts(table: Table, sample: Sample, recipe: Recipe, column: str) -> Iterator[Reading]:
    cells = {name: own for name, own in _candidates(sample.cells, recipe).items() if name != column}
    if name := _transcripts(table, cells, recipe.label, is_needed=bool(recipe.task)):
        is_prose = values.is_prose(sample.cells[name])
        evidence = Evidence.LABEL_NAME if name.lower() in _TRANSCRIPTS else Evidence.VALUES * is_prose or Evidence.WEAK
        yield Reading.of(Schema("speech-recognition", (column,), (name,), ()), Evidence(evidence))


def match_transcripts(table: Table, schema: Schema, text: Columns, label: Columns) -> Schema:
    column = matched_column(table, schema, text)
    cells = {name: own for name, own in first_cells(table).items() if name != column}
    name = _transcripts(table, cells, label or present(table, schema.label_columns), is_needed=True)
    return replace(schema, text_columns=(column,), label_columns=(str(name),))


def conversation_column(table: Table, cells: Cells, text: Columns, *, is_needed: bool) -> str | None:
    """Unless it `is_needed`, only one whose conversations show images."""
    named = [table.require(name, "--text") for name in text or ()]
    has_column = any(name in table.columns for name in IMAGE_COLUMNS)
    for name in named or cells:
        some = [cell for cell in values.spread(cells[name]) if holds_turns(cell)]
        if some and (is_needed or any(_shows_images(cell, has_column) for cell in some)):
            return name
    if is_needed:
        raise DataError(
            f"No column of {table.name} holds conversations, which image-chat needs. Give each row its turns under "
            '"messages", with parts such as {"type": "image", "image": "photo.jpg"}.'
        )
    return None


def _shows_images(cell: Cell, has_column: bool) -> bool:
    contents = (turn.get("content") for turn in as_structure(cell) if isinstance(turn, dict))
    return any(map(has_images, contents)) or (has_column and PLACEHOLDER in as_text(cell))


def _candidates(cells: Cells, recipe: Recipe) -> Cells:
    """For the target. The speaker is one only if nothing else can be."""
    kept = {name: own for name, own in cells.items() if not _OF_THE_FILE.fullmatch(name)}
    return cells if recipe.label else {name: kept[name] for name in kept if not _SPEAKER.fullmatch(name)} or kept


def _transcripts(table: Table, cells: Cells, label: Columns, *, is_needed: bool) -> str | None:
    if label and len(label) == 1:
        return table.require(label[0], "--label")
    named = [name for usual in _TRANSCRIPTS for name in cells if name.lower() == usual]
    found = [] if label else named or [name for name in cells if values.is_prose(cells[name])]
    if is_needed and not found:
        raise DataError(
            f"Cannot tell which column of {table.name} holds the transcripts. Its columns are "
            f"{listing(table.columns, 20)}. Name one with --label."
        )
    return next(iter(found), None)


def _only(table: Table, given: Columns, medium: str) -> str:
    assert given
    if len(given) > 1:
        raise DataError(f"The model reads one column of {medium}, not {listing(given)}. Give --text once.")
    return table.require(given[0], "--text")


def _no_column(table: Table, medium: str) -> DataError:
    return DataError(
        f"No column of {table.name} holds {medium}, or paths to such files. Its columns are "
        f"{listing(table.columns, 20)}. Name the right one with --text."
    )
