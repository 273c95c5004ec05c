"""Which task a table is for: each task offers its readings, and the one with the most evidence is chosen."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from snugfit.config import Recipe
from snugfit.data.checks.findings import Finding, report
from snugfit.data.schema import Schema
from snugfit.data.schema.columns import informative
from snugfit.data.schema.media import media_columns, refuse_media, unused_media
from snugfit.data.schema.names import TEXT_NAMES, USUAL_NAMES
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.preferences import refuse_half_of_pairs
from snugfit.data.schema.prompts import prompted_columns
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.schema.values import Cells, is_written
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
    media = media_columns({name: sample.cells[name] for name in table.columns if name not in named})
    left_out = {*media, *(field for field in table.fields if field.partition(".")[0] in media), *used} - {*named}
    cells = informative(table, {name: sample.cells[name] for name in sample.cells if name not in left_out}, named)

    def infer(cells: Cells) -> Schema:
        readings = _readings(table, Sample(cells, sample.rows, media), recipe, outline)
        if media and not (spec_of(readings[0].task).medium and readings[0].evidence == Evidence.SETTING):
            readings = _of_one_kind(table, cells, readings, media, recipe)
        schema = readings[0].schema()
        used = (*schema.text_columns, *schema.spec.extra_columns)
        unused = {name: kind for name, kind in media.items() if name not in used}
        report([*_doubts(table, schema, readings, recipe), *unused_media(table, unused, recipe)])
        return schema

    if table.fields:
        with suppress(DataError):
            return infer({name: cells[name] for name in cells if name not in table.fields or name in named})
    return infer(cells)


def _of_one_kind(
    table: Table, cells: Cells, readings: list[Reading], media: dict[str, str], recipe: Recipe
) -> list[Reading]:
    """Those of the table's text, if it has a text with a clear target. Otherwise those of its images or audio."""
    of_media = [reading for reading in readings if spec_of(reading.task).medium]
    of_text = [reading for reading in readings if reading not in of_media]
    if recipe.text or not of_text:
        return of_text or of_media
    if of_text[0].evidence > Evidence.VALUES or recipe.label:
        with suppress(DataError):
            schema = of_text[0].schema()
            if not of_media or any(
                name.lower() in TEXT_NAMES or is_written(cells[name]) for name in schema.text_columns
            ):
                return [replace(of_text[0], schema=lambda: schema), *of_text[1:]]
    if not of_media:
        refuse_media(table, media, recipe.task)
    return of_media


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
