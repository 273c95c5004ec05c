"""What a table means: its task, its columns and its labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from snugfit.config import Recipe
from snugfit.data import labels as label_cells
from snugfit.data.columns import Cells, choose_columns
from snugfit.data.table import Cell, Table, as_text
from snugfit.errors import DataError, listing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schema:
    """`labels` are the model's outputs in order. `aliases` maps a label's number in the file to its name.

    In a language task there are no labels, and each label column holds references. `prompt` is the template for what
    the model is given, and `kind` decides the scores: see `text_metrics.NAMES`.
    """

    task: str
    text_columns: tuple[str, ...]
    label_columns: tuple[str, ...]
    labels: tuple[str, ...]
    aliases: dict[str, str] = field(default_factory=dict)
    separator: str | None = None
    prompt: str | None = None
    kind: str | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        values: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}
        return cls(**values)


def cells_by_column(table: Table) -> dict[str, list[Cell]]:
    rows = [row for _, row in table.scan()]
    return {column: [row[column] for row in rows] for column in table.columns}


def infer_schema(table: Table, recipe: Recipe, cells: Cells | None = None) -> Schema:
    """For a table of labels."""
    cells = cells or cells_by_column(table)
    texts, columns = choose_columns(table, cells, recipe.text, recipe.label)
    named = recipe.label_names and len(columns) == 1 and not label_cells.looks_multiple(cells[columns[0]])
    task = recipe.task or ("classification" if named else label_cells.infer_task({c: cells[c] for c in columns}))
    if task == "classification" and len(columns) > 1:
        raise DataError(f"Classification takes one label column, not {listing(columns)}. Give --label once.")
    if task == "regression" or len(columns) > 1:
        if recipe.label_names:
            raise DataError(f"--label-names does not apply: the outputs take their names from {listing(columns)}.")
        return Schema(task, texts, columns, columns)
    column = cells[columns[0]]
    if task == "multi-label":
        separator = label_cells.any_separator(column)
        found = [label for cell in column for label in label_cells.split(cell, separator)]
        _refuse_vectors(table, column, separator)
    else:
        separator, found = None, [label for cell in column if (label := label_cells.clean(as_text(cell)))]
    labels = label_cells.in_order(found)
    _check_labels(table, columns[0], labels, len(column))
    if recipe.label_names:
        return Schema(task, texts, columns, recipe.label_names, _aliases(labels, recipe.label_names), separator)
    return Schema(task, texts, columns, tuple(labels), separator=separator)


def _refuse_vectors(table: Table, column: Sequence[Cell], separator: str | None) -> None:
    rows = [label_cells.split(cell, separator) for cell in column]
    if all(len(row) == len(rows[0]) > 2 and set(row) <= {"0", "1"} for row in rows):
        raise DataError(
            f"The labels of {table.name} are lists of 0 and 1, which name no label. "
            "List the labels that apply to each row, or give each label a 0/1 column of its own."
        )


def _check_labels(table: Table, column: str, labels: list[str], rows: int) -> None:
    if len(labels) < 2:
        raise DataError(
            f"Column {column!r} of {table.name} has {f'only one class, {labels[0]!r}' if labels else 'no labels'}. "
            "A model needs at least two to tell apart: add rows of another, or name another column with --label."
        )
    if len(labels) > max(20, rows / 2):
        log.warning(f"Column {column!r} has {len(labels):,} labels in {rows:,} rows. If it is wrong, use --label.")
    if alike := label_cells.look_alikes(labels):
        log.warning(
            f"Labels {listing(alike)} look alike, and count as different. If they are not, spell them the same."
        )


def _aliases(found: list[str], names: Sequence[str]) -> dict[str, str]:
    """Numbers count from 0, or from 1 where the highest shows that they must."""
    if set(found) <= set(names):
        return {}
    for first in (0, 1):
        aliases = {str(number): name for number, name in enumerate(names, first)}
        if set(found) <= set(aliases):
            log.info(f"Label {first} is {names[0]!r}, label {first + len(names) - 1} is {names[-1]!r}.")
            return aliases
    raise DataError(
        f"--label-names gives {len(names)} names, which do not cover the labels {listing(found, 30)}. "
        "Give one name a line, for the labels numbered from 0 or from 1."
    )
