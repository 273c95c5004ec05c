"""Whether a table's labels are classes or numbers, and which they are."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from snugfit.config import Recipe
from snugfit.data.checks import limits
from snugfit.data.schema import Schema, label_cells, values
from snugfit.data.schema.columns import choose_columns, given_columns, informative, label_evidence, label_options
from snugfit.data.schema.label_cells import bit, clean, looks_multiple
from snugfit.data.schema.matching import Columns, counted, first_cells, present
from snugfit.data.schema.names import CLASS_NAMES
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Cell, Table, Unlabelled, as_number, as_text
from snugfit.errors import DataError, SettingsError, listing, plural
from snugfit.tasks.registry import spec_of

log = logging.getLogger(__name__)
_MOST_NUMBERED_CLASSES = 20
_MOST_READINGS = 4


def label_readings(table: Table, sample: Sample, recipe: Recipe) -> Iterator[Reading]:
    """The first is that of `infer_schema`, which asks where two columns are as likely."""
    cells = sample.cells
    texts, given = given_columns(table, recipe.text, recipe.label)
    if given:
        least = Evidence.VALUES if values.are_labels(cells[given[0]]) else Evidence.WEAK
        options = [(max(least, label_evidence(table, given[0], cells[given[0]])), tuple(given))]
    else:
        options = label_options(table, {name: cells[name] for name in cells if name not in texts})
    if not options:
        yield Reading(recipe.task or "classification", (), Evidence.NONE, partial(infer_schema, table, recipe, sample))
    for evidence, columns in options[:_MOST_READINGS]:
        task = recipe.task or _task_of({name: cells[name] for name in columns})
        yield Reading(task, columns, evidence, partial(infer_schema, table, recipe, sample))


def infer_schema(table: Table, recipe: Recipe, sample: Sample | None = None) -> Schema:
    """For a table of labels."""
    sample = sample or Sample.of(table)
    texts, columns = choose_columns(table, sample.cells, recipe.text, recipe.label)
    cells, has_all = {name: sample.cells[name] for name in columns}, True
    is_numeric = recipe.task and spec_of(recipe.task).label_form == "numbers"
    if len(columns) == 1 and len(cells[columns[0]]) < sample.rows and not is_numeric:
        cells[columns[0]], has_all = _with_the_rest(table, columns[0], cells[columns[0]])
    named = recipe.label_names and len(columns) == 1 and not label_cells.looks_multiple(cells[columns[0]])
    task = recipe.task or ("classification" if named else _task_of(cells))
    form = spec_of(task).label_form
    if form == "class" and len(columns) > 1:
        raise DataError(f"Classification takes one label column, not {listing(columns)}. Give --label once.")
    if form == "numbers" or len(columns) > 1:
        if recipe.label_names:
            raise DataError(f"--label-names does not apply: the outputs take their names from {listing(columns)}.")
        return Schema(task, texts, columns, columns)
    column, separator = cells[columns[0]], None
    if form == "classes":
        separator = label_cells.any_separator(column)
        _refuse_vectors(table, column, separator)
    found: set[str] = set()
    for cell in column if has_all else (row[columns[0]] for _, row in table.scan()):
        found.update(label_cells.split(cell, separator) if form == "classes" else [label_cells.clean(as_text(cell))])
        label_cells.require_few(len(found), table.name, columns[0])
    labels = label_cells.in_order(found - {""})
    if not (recipe.keep_labels and labels):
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
            f"The labels of {table.name} are lists of 0 and 1, with no label names. List the labels that apply to "
            "each row, or give each label a 0/1 column of its own."
        )


def _require_two(table: Table, column: str, labels: list[str]) -> None:
    if len(labels) < 2:
        raise DataError(
            f"Column {column!r} of {table.name} has {f'only one class, {labels[0]!r}' if labels else 'no labels'}. A "
            "classifier needs at least two classes: add rows of another class, or name another column with --label."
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
        f"--label-names gives {plural(len(names), 'name')}, which cannot cover the labels {listing(found, 30)}. Give "
        "one name per line, for the labels numbered from 0 or from 1."
    )


def _task_of(columns: dict[str, Sequence[Cell]]) -> str:
    if len(columns) > 1:
        flags = all(
            bit(cell) is not None or cell == "" for cells in columns.values() for cell in {*map(as_text, cells)}
        )
        return "multi-label" if flags else "regression"
    [(name, cells)] = columns.items()
    if looks_multiple(cells) and not _has_decimal_commas(cells):
        return "multi-label"
    distinct = {clean(as_text(cell)) for cell in cells} - {""}
    numbers = [number for label in distinct if (number := as_number(label)) is not None]
    if len(numbers) < 0.8 * len(distinct) or len(distinct) <= 2:
        return "classification"
    if not all(number.is_integer() for number in numbers):
        return "regression"
    numbered_in_turn = min(numbers) in (0, 1) and max(numbers) < len(numbers) + 1 and len(cells) >= 3 * len(numbers)
    named_as_class = name.lower() in CLASS_NAMES and len(cells) >= 3 * len(numbers)
    anonymous = name.isdecimal() or name.lower() in ("target", "y")
    few = len(numbers) <= _MOST_NUMBERED_CLASSES
    return "classification" if few or named_as_class or (anonymous and numbered_in_turn) else "regression"


def match_schema(table: Table, schema: Schema, text: Columns = None, label: Columns = None) -> Schema:
    """The schema with this table's own names for the columns."""
    text, label = text or present(table, schema.text_columns), label or present(table, schema.label_columns)
    if not label and len(schema.label_columns) > 1:
        label = schema.label_columns
    cells = first_cells(table)
    named = [*map(table.column, (*(text or ()), *(label or ())))]
    texts, columns = choose_columns(table, informative(table, cells, named), text, label)
    if not (text and label):
        log.info(f"{table.name}: text from {listing(texts)}, labels from {listing(columns)}.")
    outputs, form = len(schema.labels), schema.spec.label_form
    if len(columns) not in {"class": [1], "classes": [1, outputs], "numbers": [outputs]}[str(form)]:
        raise DataError(
            f"The label columns {listing(columns)} do not match the model's outputs {listing(schema.labels)}. Name "
            "the right columns with --label."
        )
    separator = schema.separator
    if form == "classes" and not separator and not any(set(name) & set("|;,") for name in schema.labels):
        separator = label_cells.any_separator(cells[columns[0]])
    return replace(schema, text_columns=counted(table, schema, texts), label_columns=columns, separator=separator)


def with_known_labels(schema: Schema, known: Sequence[str]) -> Schema:
    """The model's labels keep their places."""
    if len(known) < 2:
        raise SettingsError(
            "--keep-labels needs a --model that is a trained classifier, such as an earlier run. Give one, or leave "
            "out --keep-labels."
        )
    if len(schema.label_columns) > 1:
        raise SettingsError(
            "--keep-labels cannot add labels to a table with a column for each. Add a column of zeros for each label."
        )
    return replace(schema, labels=tuple(dict.fromkeys([*known, *schema.labels])))


def with_unknown_labels(table: Table, schema: Schema) -> Schema:
    found, (column, *others) = set[str](), map(table.column, schema.label_columns)
    for _, cells in table.scan() if column and not others else ():
        if not isinstance(cell := cells[str(column)], Unlabelled):
            is_one = schema.spec.label_form == "class"
            found.update([clean(as_text(cell))] if is_one else label_cells.split(cell, schema.separator))
            label_cells.require_few(len(found), table.name, str(column))
    if unknown := label_cells.in_order(found - {"", *schema.labels, *schema.aliases}):
        log.warning(f"{table.name} has labels that the model lacks, which count as errors: {listing(unknown, 30)}.")
    return replace(schema, labels=(*schema.labels, *unknown))


def _has_decimal_commas(cells: Sequence[Cell]) -> bool:
    """Whether cells such as 3,5 are numbers. As two labels, what follows the comma would also stand before one."""
    if not all(isinstance(cell, str) and re.fullmatch(r"(-?\d+(,\d+)?)?", cell.strip()) for cell in cells):
        return False
    pairs = [as_text(cell).strip().split(",") for cell in cells]
    before = {pair[0] for pair in pairs}
    after = [pair[1] for pair in pairs if len(pair) > 1]
    return (
        any(pair[0] == pair[-1] for pair in pairs if len(pair) > 1)
        or sum(part not in before for part in after) > len(after) / 4
    )
