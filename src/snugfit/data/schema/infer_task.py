"""Which task a table is for."""

from collections.abc import Callable
from contextlib import suppress

from snugfit.config import Recipe
from snugfit.data.schema import Schema
from snugfit.data.schema.columns import Cells
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.prompts import prompted_columns
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Nested, Table
from snugfit.errors import DataError
from snugfit.tasks.registry import all_specs, spec_of


def infer_task(table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]) -> Schema:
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
        # A target may be an object: spans, or what a generative model is taught to write.
        takes_objects = not schema.spec.has_array_targets
        if not objects & {*schema.text_columns, *(() if takes_objects else schema.label_columns)}:
            return schema
    return _infer(table, {name: cells[name] for name in cells if name not in objects}, sample, recipe, outline)


def _infer(table: Table, cells: Cells, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]) -> Schema:
    specs, sample = [spec_of(recipe.task)] if recipe.task else all_specs(), Sample(cells, sample.rows)
    # Tasks that share a method are asked once.
    for spec in {type(spec).recognise: spec for spec in specs}.values():
        if schema := spec.recognise(table, sample, recipe, outline):
            return schema
    return next(filter(None, (spec.guess(table, sample, recipe) for spec in reversed(specs))))
