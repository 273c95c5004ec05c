"""All of a run's data, read and checked. `train`, `plan` and `check` start here."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from snugfit.config import Recipe
from snugfit.data.bad_rows import offering_to_skip, usable_rows
from snugfit.data.checks import faults
from snugfit.data.checks.findings import Finding, gathering
from snugfit.data.checks.near_duplicates import near_duplicates
from snugfit.data.formats.annotations import annotated
from snugfit.data.formats.named_splits import split_for_testing, validation_split
from snugfit.data.formats.plain_text import read_table_or_text
from snugfit.data.formats.sources import Source, identity, label_file, settled
from snugfit.data.formats.spool import Spool
from snugfit.data.scan import Grouping, Scan, weight_of, write_scan
from snugfit.data.schema import Schema
from snugfit.data.schema.dates import clock_for
from snugfit.data.schema.infer_task import infer_task
from snugfit.data.schema.matching import open_table
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.sample import Sample
from snugfit.data.store import StoreWriter
from snugfit.data.store.cache import cached
from snugfit.data.table import Row, Table, Unlabelled, as_text
from snugfit.data.unlabelled import unlabelled_table
from snugfit.data.version import reading_as
from snugfit.errors import SettingsError
from snugfit.tasks.registry import spec_of
from snugfit.utils import rng as keys

log = logging.getLogger(__name__)
_READING = ("label_names", "header", "encoding", "sample", "split_by", "skip_bad_rows", "data_version", "weight")
_INFERRING = ("model", "task", "text", "label", "prompt", "max_target_length", "method", "reward")


@dataclass(frozen=True)
class LoadedData:
    """`drawn` counts the rows taken from an iterable that had more. `test_table` is read again to be scored."""

    training: Scan
    evaluation: Scan | None
    test: Scan | None
    test_table: Table | None
    findings: list[Finding]
    drawn: int | None
    unlabelled: Scan | None = None


def load_data(
    data: Source, evaluation: Source, test: Source, recipe: Recipe, outline: Callable[[], Outline], most: int | None
) -> LoadedData:
    """`most` is the number of rows to draw from an iterable that has no length."""
    if recipe.split_by and evaluation is not None:
        raise SettingsError(
            "--split-by chooses validation rows from the training data, and --eval gives them in another file. Give "
            "only one of the two."
        )
    if recipe.fold and evaluation is not None:
        raise SettingsError("Cross-validation takes its validation rows from the training data. Leave out --eval.")
    if evaluation is not None:
        evaluation = validation_split(evaluation) or evaluation
    elif not (recipe.split_by or recipe.fold or recipe.eval_size == 0):
        evaluation = validation_split(data)
    test = split_for_testing(data) if test is None else test
    with reading_as(recipe.data_version):
        return _load(settled(data, most), evaluation, test, recipe, outline, most)


def _load(
    data: Source, evaluation: Source, test: Source, recipe: Recipe, outline: Callable[[], Outline], most: int | None
) -> LoadedData:
    training = _training(data, recipe, outline)
    findings, scans, table = [*training.findings], list[Scan | None](), None
    for source in (evaluation, test):
        table, scan = (None, None) if source is None else _other(source, training.schema, recipe)
        if scan:
            findings += [*scan.findings, *faults.faults_within(scan)]
            for use, earlier in zip(("training", "validation"), (training, *scans), strict=False):
                if earlier:
                    findings += faults.faults_between(earlier, scan, use)
                    findings += near_duplicates((earlier, np.arange(earlier.size)), (scan, np.arange(scan.size)), use)
        scans.append(scan)
    drawn = most if isinstance(data, Spool) and not data.ended else None
    unlabelled = None
    if recipe.unlabelled and recipe.teacher and training.size and training.schema.spec.has_array_targets:
        unlabelled = scanned(*unlabelled_table(recipe, training.schema))
        findings += unlabelled.findings
    return LoadedData(training, scans[0], scans[1], table, findings, drawn, unlabelled)


def _training(data: Source, recipe: Recipe, outline: Callable[[], Outline]) -> Scan:
    """Only a large file's scan is kept."""
    content = identity(data, label_file(data, recipe.label))
    settings, asked = (json.dumps([getattr(recipe, name) for name in names]) for names in (_READING, _INFERRING))
    key = [content, settings, recipe.sample and recipe.data_seed] if content and not recipe.keep_labels else None

    def serves(facts: dict[str, Any]) -> bool:
        """A resume names what the first run inferred. Files that a table only names may have changed."""
        schema = Schema.from_json(facts["schema"])
        if schema.spec.medium:
            return False
        inferred = schema.task, schema.text_columns, schema.label_columns, schema.prompt
        return facts["asked"] == asked or inferred == (recipe.task, recipe.text, recipe.label or (), recipe.prompt)

    stored, found = cached(key, lambda writer: _read(data, recipe, outline, writer) | {"asked": asked}, serves)
    if found:
        log.info("Rows:    loaded from the cache")
    scan = Scan.of(stored)
    others = [*scan.schema.spec.assumptions(scan, recipe), *faults.faults_of_labels(scan, recipe.keep_labels)]
    others += faults.faults_within(scan)
    return replace(scan, findings=_own_findings(scan) + others)


def _read(data: Source, recipe: Recipe, outline: Callable[[], Outline], writer: StoreWriter) -> dict[str, Any]:
    with gathering() as said:
        table = read_table_or_text(data, recipe, outline)
        table = annotated(table, bool(recipe.task and spec_of(recipe.task).label_form == "classes"))
        recipe = replace(recipe, label=None) if label_file(data, recipe.label) else recipe
        sample = Sample.of(table)
        schema = infer_task(table, sample, recipe, outline)
        if recipe.keep_labels:
            schema = schema.spec.keeping_labels(schema, outline().labels)
        grouping, rows = _grouping(table, sample, recipe) or _usual_grouping(schema, sample), sample.rows
        has_unlabelled = any(Unlabelled in map(type, sample.cells[name]) for name in schema.label_columns)
        del sample
        if recipe.skip_bad_rows or has_unlabelled:
            table = _kept_rows(table, schema, recipe, grouping)
            rows = sum(1 for _ in table.scan())
        if recipe.sample and recipe.sample < rows:
            said.append(Finding("sample", "note", f"--sample uses {recipe.sample:,} of {rows:,} rows.", table.name))
            picked = keys.sample(rows, recipe.sample, recipe.data_seed, keys.SAMPLE)
            writer.append({"picked": picked})
            table, rows = table.only(picked), recipe.sample
        facts = write_scan(table, schema, writer, grouping, rows, _weight(table, recipe))
    return facts | {"findings": [*map(asdict, said), *facts["findings"]]}


def kept_indices(table: Table, schema: Schema, recipe: Recipe) -> list[int]:
    """Which rows of the training table `load_data` keeps."""
    grouping = _grouping(table, Sample.of(table), recipe) if recipe.split_by else None
    return [index for index, _ in _usable(table, schema, recipe, grouping)]


def _kept_rows(table: Table, schema: Schema, recipe: Recipe, grouping: Grouping | None = None) -> Table:
    return replace(table, scan=lambda: (row for _, row in _usable(table, schema, recipe, grouping)))


def _usable(table: Table, schema: Schema, recipe: Recipe, grouping: Grouping | None) -> Iterator[tuple[int, Row]]:
    weight = _weight(table, recipe)

    def check(row: Row) -> object:
        return grouping and grouping.moment(table, row), weight and weight_of(table, weight, row)

    return usable_rows(table, schema, recipe.skip_bad_rows, check)


def _weight(table: Table, recipe: Recipe) -> str | None:
    return table.require(recipe.weight, "--weight") if recipe.weight else None


def _grouping(table: Table, sample: Sample, recipe: Recipe) -> Grouping | None:
    if not recipe.split_by:
        return None
    column = table.require(recipe.split_by, "--split-by")
    return Grouping(column, clock_for(column, [*map(as_text, sample.cells[column])], table.name))


def _usual_grouping(schema: Schema, sample: Sample) -> Grouping | None:
    column = schema.spec.group_column(schema, sample)
    return Grouping(column, None) if column else None


def scanned(table: Table, schema: Schema) -> Scan:
    return Scan.of(cached(None, lambda writer: write_scan(table, schema, writer))[0])


def _other(source: Source, schema: Schema, recipe: Recipe) -> tuple[Table, Scan]:
    with gathering() as said:
        table = open_table(source, schema, recipe.header, recipe.encoding, scored=True)
        schema = schema.spec.match(table, schema, None, None, Outline())
        table = _kept_rows(table, schema, replace(recipe, weight=None)) if recipe.skip_bad_rows else table
        scan = scanned(table, schema)
    return table, replace(scan, findings=said + _own_findings(scan))


def _own_findings(scan: Scan) -> list[Finding]:
    return offering_to_skip(scan.findings) if scan.size else scan.findings
