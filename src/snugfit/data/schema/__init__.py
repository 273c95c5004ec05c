"""What a table means: its task, its columns and its labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from snugfit.config import Recipe
from snugfit.data.checks import limits
from snugfit.data.schema.columns import Cells, choose_columns
from snugfit.data.table import Cell, Row, Table, as_text, in_chunks
from snugfit.errors import DataError, listing
from snugfit.tasks.labels import label_cells
from snugfit.utils.messages import Counting

log = logging.getLogger(__name__)
_SAMPLE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Schema:
    """`labels` are the model's outputs in order. `aliases` maps a label's number in the file to its name.

    In a language task there are no labels, and each label column holds references. `prompt` is the template for what
    the model is given, and `kind` decides the scores: see `text_metrics.NAMES`. In tagging, `kind` is the table's
    form: `spans`, or one of `tags.scheme_of`.
    """

    task: str
    text_columns: tuple[str, ...]
    label_columns: tuple[str, ...]
    labels: tuple[str, ...]
    aliases: dict[str, str] = field(default_factory=dict)
    separator: str | None = None
    prompt: str | None = None
    kind: str | None = None

    @property
    def has_answers(self) -> bool:
        """Plain text has none."""
        return bool(self.labels or self.label_columns or self.kind)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        values: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}
        return cls(**values)


@dataclass(frozen=True)
class Sample:
    """A table's cells by column: all of them, or an even spread of a large one's. `rows` counts the whole."""

    cells: Cells
    rows: int

    @classmethod
    def of(cls, table: Table) -> "Sample":
        kept: list[dict[str, Cell]] = []
        every, size, counting = 1, 0, Counting("Read")
        for chunk in in_chunks(table.scan(), _bytes):
            taken = chunk[-counting.rows % every :: every]
            kept, size = kept + [cells for _, cells in taken], size + sum(map(_bytes, taken))
            if size > _SAMPLE_BYTES and len(kept) > 1:
                kept, every, size = kept[::2], 2 * every, size // 2
            counting.add(len(chunk))
        return cls({name: [cells[name] for cells in kept] for name in table.columns + table.fields}, counting.rows)


def _bytes(row: Row) -> int:
    return 200 + sum(60 + len(cell) * (1 if isinstance(cell, str) else 60) for cell in row[1].values())


def infer_schema(table: Table, recipe: Recipe, sample: Sample | None = None) -> Schema:
    """For a table of labels."""
    sample = sample or Sample.of(table)
    texts, columns = choose_columns(table, sample.cells, recipe.text, recipe.label)
    cells, has_all = {name: sample.cells[name] for name in columns}, True
    if len(columns) == 1 and len(cells[columns[0]]) < sample.rows and recipe.task != "regression":
        cells[columns[0]], has_all = _with_the_rest(table, columns[0], cells[columns[0]])
    named = recipe.label_names and len(columns) == 1 and not label_cells.looks_multiple(cells[columns[0]])
    task = recipe.task or ("classification" if named else label_cells.infer_task(cells))
    if task == "classification" and len(columns) > 1:
        raise DataError(f"Classification takes one label column, not {listing(columns)}. Give --label once.")
    if task == "regression" or len(columns) > 1:
        if recipe.label_names:
            raise DataError(f"--label-names does not apply: the outputs take their names from {listing(columns)}.")
        return Schema(task, texts, columns, columns)
    column, separator = cells[columns[0]], None
    if task == "multi-label":
        separator = label_cells.any_separator(column)
        _refuse_vectors(table, column, separator)
    found: set[str] = set()
    for cell in column if has_all else (row[columns[0]] for _, row in table.scan()):
        found.update(
            label_cells.split(cell, separator) if task == "multi-label" else [label_cells.clean(as_text(cell))]
        )
        label_cells.require_few(len(found), table.name, columns[0])
    labels = label_cells.in_order(found - {""})
    _require_two(table, columns[0], labels)
    if recipe.label_names:
        return Schema(task, texts, columns, recipe.label_names, _aliases(labels, recipe.label_names), separator)
    return Schema(task, texts, columns, tuple(labels), separator=separator)


def _with_the_rest(table: Table, column: str, sampled: Sequence[Cell]) -> tuple[list[Cell], bool]:
    """A sample may miss a rare label. Add one cell of each kind that it lacks, and say whether that was all."""
    cells, seen = list(sampled), set(map(str, sampled))
    for _, row in table.scan():
        if (text := str(row[column])) not in seen:
            if len(seen) > limits.LABELS:
                return cells, False
            seen.add(text)
            cells.append(row[column])
    return cells, True


def _refuse_vectors(table: Table, column: Sequence[Cell], separator: str | None) -> None:
    rows = [label_cells.split(cell, separator) for cell in column]
    if all(len(row) == len(rows[0]) > 2 and set(row) <= {"0", "1"} for row in rows):
        raise DataError(
            f"The labels of {table.name} are lists of 0 and 1, which name no label. "
            "List the labels that apply to each row, or give each label a 0/1 column of its own."
        )


def _require_two(table: Table, column: str, labels: list[str]) -> None:
    if len(labels) < 2:
        raise DataError(
            f"Column {column!r} of {table.name} has {f'only one class, {labels[0]!r}' if labels else 'no labels'}. "
            "A model needs at least two to tell apart: add rows of another, or name another column with --label."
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
