"""Stored runs, scored on another test file for a report."""

import json
import logging
from dataclasses import asdict, replace
from hashlib import sha256

from snugfit.config import Generation
from snugfit.data.formats.sources import Source, settled
from snugfit.data.load import scanned
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import open_table
from snugfit.data.splits import file_name
from snugfit.data.table import Table, as_text
from snugfit.errors import FolderError
from snugfit.inference.run import Run
from snugfit.inference.scoring import assess_in_slices, slices_of, with_unknown_labels
from snugfit.metrics.text import TOKEN_NAMES
from snugfit.reporting.stored import StoredRun
from snugfit.runtime import threads
from snugfit.training.review import split_details
from snugfit.utils.messages import showing_messages

log = logging.getLogger(__name__)


def scored_on(runs: list[StoredRun], test: Source, slice_by: str | int | None) -> list[StoredRun]:
    """One model is loaded at a time."""
    for run in (run for run in runs if run.record.status != "finished" or not run.record.schema):
        raise FolderError(
            f"{run.path} has no finished text model to score on --test. Finish it with --resume, or leave it out."
        )
    test = settled(test)
    with showing_messages(quiet=False):
        return [_scored(run, test, slice_by) for run in runs]


def _scored(run: StoredRun, test: Source, slice_by: str | int | None) -> StoredRun:
    log.info(f"Scoring {run.name} ...")
    opened, metric = Run(run.path), run.record.recipe.metric
    predictor = opened._predictor
    table = open_table(test, predictor.schema, None, None, scored=True)
    schema, slices = predictor.match(table, None, None), slices_of(table, slice_by)
    schema = with_unknown_labels(table, schema, "wrong" if "keep_labels" in schema.spec.settings else None)
    how = Generation() if schema.spec.generates and schema.kind and metric not in TOKEN_NAMES else None
    with threads.chosen():
        found = assess_in_slices(predictor, table, schema, how, opened._extra_metric(None, schema), slices)
    details = split_details(found, scanned(table, schema), None) | {"key": _key(table, schema)}
    return replace(
        run,
        record=replace(run.record, schema=asdict(schema), files=run.record.files | {"test": file_name(table)}),
        metrics=run.metrics | {"test": found.scores},
        details=run.details | {"test": details},
    )


def _key(table: Table, schema: Schema) -> str:
    """The same for runs that answer the same rows, whichever labels they know and whichever texts they read."""
    digest = sha256(json.dumps([schema.task, schema.label_columns]).encode())
    for _, cells in table.scan():
        digest.update(json.dumps([as_text(cells[column]) for column in table.columns]).encode())
    return digest.hexdigest()
