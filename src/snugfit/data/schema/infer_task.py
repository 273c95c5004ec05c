"""Which task a table is for: each task offers its readings, and the one with the most evidence is chosen."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from snugfit.config import Recipe
from snugfit.data.checks.findings import Finding, report
from snugfit.data.schema import Schema, unsupported
from snugfit.data.schema.columns import informative
from snugfit.data.schema.names import USUAL_NAMES
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.preferences import refuse_half_of_pairs
from snugfit.data.schema.prompts import prompted_columns
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.schema.values import Cells
from snugfit.data.table import Table
from snugfit.errors import DataError, listing
from snugfit.tasks.registry import all_specs, spec_of

_MOST_OTHERS = 3


def infer_task(table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]) -> Schema:
    """The fields inside objects are looked at only if the columns themselves will not do."""
    named = [*map(table.column, (*prompted_columns(recipe.prompt, recipe.text), *(recipe.label or ())))]
    options = {"--split-by": recipe.split_by, "--weight": recipe.weight}
    used = [table.require(column, option) for option, column in options.items() if column]
    refuse_half_of_pairs(table, sample.cells, recipe)
    media = unsupported.media_columns({name: sample.cells[name] for name in table.columns if name not in named})
    left_out = {*media, *(field for field in table.fields if field.partition(".")[0] in media), *used} - {*named}
    cells = informative(table, {name: sample.cells[name] for name in sample.cells if name not in left_out}, named)

    def infer(cells: Cells) -> Schema:
        readings = _readings(table, Sample(cells, sample.rows), recipe, outline)
        if readings[0].evidence <= Evidence.VALUES and not (recipe.label or recipe.text):
            unsupported.refuse_media(table, media)
        try:
            schema = readings[0].schema()
        except DataError:
            unsupported.refuse_media(table, {} if recipe.text else media)
            raise
        report([*_doubts(table, schema, readings, recipe), *unsupported.unused_media(table, media, recipe)])
        return schema

    if table.fields:
        with suppress(DataError):
            return infer({name: cells[name] for name in cells if name not in table.fields or name in named})
    return infer(cells)


def _readings(table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]) -> list[Reading]:
    """The most likely first. A tie goes to the later task of the registry, whose layout is the more particular."""
    specs = [spec_of(recipe.task)] if recipe.task else all_specs()
    askers = {type(spec).readings: spec for spec in specs}.values()  # Tasks that share the method are asked once.
    offered = [reading for spec in reversed(askers) for reading in spec.readings(table, sample, recipe, outline)]
    structured = {reading.targets for reading in offered if reading.is_structured}
    kept = [one for one in offered if one.targets not in structured or not spec_of(one.task).has_array_targets]
    return sorted(kept, key=lambda reading: -reading.evidence)


def _doubts(table: Table, schema: Schema, readings: list[Reading], recipe: Recipe) -> Iterator[Finding]:
    best, notes = readings[0], []
    if others := [other for other in readings[1:] if _is_close(best, other, recipe)][:_MOST_OTHERS]:
        taken = f"{schema.task}, on {listing(schema.label_columns or schema.text_columns)}"
        notes.append(
            f"the task is inferred as {taken}. If you meant something else, give "
            f"{'; or '.join(one.flags for one in others)}"
        )
    usual = [name for name in schema.text_columns if name.lower() in USUAL_NAMES]
    if usual and len(usual) < len(schema.text_columns) and not (recipe.text or recipe.prompt):
        notes.append(
            f"the text is taken from {listing(schema.text_columns)}. To use only one column, give --text {usual[0]}"
        )
    yield from (Finding("assumption", "note", f"{table.name}: {note}.", table.name) for note in notes)


def _is_close(best: Reading, other: Reading, recipe: Recipe) -> bool:
    if not other.evidence or len(other.targets) > 10:
        return False
    is_next = best.evidence - other.evidence <= 1
    if other.targets == best.targets:
        return is_next and not recipe.task and best.evidence <= Evidence.TARGET_NAME and not best.is_structured
    return (is_next and other.evidence > Evidence.WEAK) or other.evidence >= Evidence.TARGET_NAME
