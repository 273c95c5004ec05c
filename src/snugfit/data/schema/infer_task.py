"""Which task a table is for."""

from collections.abc import Callable
from contextlib import suppress

from snugfit.config import Recipe
from snugfit.config.settings import LANGUAGE_TASKS, SPAN_TASKS
from snugfit.data.schema import Sample, Schema, infer_schema
from snugfit.data.schema.columns import Cells
from snugfit.data.table import Nested, Table
from snugfit.errors import DataError
from snugfit.tasks.language.schema import Outline, language_schema, prompted_columns
from snugfit.tasks.spans.schema import question_schema, tagging_schema, with_types


def understand(table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]) -> Schema:
    """The fields inside objects are looked at only if the columns themselves will not do."""
    wanted = (*prompted_columns(recipe.prompt, recipe.text), *(recipe.label or ()))
    named = {table.column(name) for name in wanted}
    split_by = table.require(recipe.split_by, "--split-by") if recipe.split_by else None
    cells = {name: values for name, values in sample.cells.items() if name != split_by or name in named}
    outer = {name: values for name, values in cells.items() if name not in table.fields or name in named}
    if not table.fields:
        return _infer(table, outer, sample, recipe, outline)
    objects = {name for name in cells if name not in named and any(isinstance(cell, Nested) for cell in cells[name])}
    with suppress(DataError):
        schema = _infer(table, outer, sample, recipe, outline)
        # A model that writes may be taught to write an object.
        takes_objects = schema.task in LANGUAGE_TASKS + SPAN_TASKS
        if not objects & {*schema.text_columns, *(() if takes_objects else schema.label_columns)}:
            return schema
    return _infer(table, {name: cells[name] for name in cells if name not in objects}, sample, recipe, outline)


def _infer(table: Table, cells: Cells, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]) -> Schema:
    if (tagged := tagging_schema(table, cells, recipe)) and (recipe.task or not outline().writes):
        return with_types(table, tagged)
    asked = question_schema(table, cells, recipe)
    if asked and (recipe.task or outline().form == "encoder"):
        return asked
    if asked and not outline().writes and question_schema(table, cells, recipe, needs_offsets=True):
        return asked
    if schema := language_schema(table, cells, recipe, outline) or asked:
        return schema
    return with_types(table, tagged) if tagged else infer_schema(table, recipe, Sample(cells, sample.rows))
