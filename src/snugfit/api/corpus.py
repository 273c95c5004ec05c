"""A run's data: read, checked, split and shown, before any model is touched."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugfit.api.start import Start
from snugfit.batching import Rows
from snugfit.data.examples import Examples, read_examples, stream_examples
from snugfit.data.readers import Source, read_table
from snugfit.data.schema import Schema, infer_schema
from snugfit.data.split import hold_out
from snugfit.data.table import Table
from snugfit.errors import FolderError, listing
from snugfit.inference.inputs import match_schema, open_table
from snugfit.runs.record import unpack_rows
from snugfit.tasks import TASKS, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """`examples` holds the training file's rows, then the evaluation file's if there is one."""

    schema: Schema
    task: Task
    examples: Examples
    train_rows: Rows
    eval_rows: Rows
    fingerprints: dict[str, Any]
    test: tuple[Table, Schema] | None
    test_size: int


def read_corpus(data: Source, evaluation: Source, test: Source, start: Start) -> Corpus:
    recipe = start.recipe
    table = read_table(data, header=recipe.header, expected=(recipe.text or ()) + (recipe.label or ()))
    schema = infer_schema(table, recipe)
    _require_same_columns(start, schema)
    task, examples = TASKS[schema.task](schema.labels), read_examples(table, schema)
    size = len(examples.texts)
    fingerprints = {"training": examples.fingerprint(schema), "evaluation": None}
    held = read_examples(*_open(evaluation, schema, recipe.header)) if evaluation is not None else None
    if held:
        fingerprints["evaluation"] = held.fingerprint(schema)
    start.require_same_data(fingerprints)
    if held:
        examples = Examples(examples.texts + held.texts, np.concatenate([examples.targets, held.targets]))
        eval_rows = np.arange(size, len(examples.texts))
    elif start.previous:
        eval_rows = unpack_rows(start.previous.held_out)
    else:
        eval_rows = hold_out(task.strata(examples.targets), recipe.eval_size, recipe.seed)[1]
    opened = None if test is None else _open(test, schema, recipe.header)
    test_size = sum(len(part.texts) for part in stream_examples(*opened)) if opened else 0
    train_rows = np.setdiff1d(np.arange(size), eval_rows)
    corpus = Corpus(schema, task, examples, train_rows, eval_rows, fingerprints, opened, test_size)
    _show(table, corpus)
    return corpus


def _open(source: Source, schema: Schema, header: bool | None) -> tuple[Table, Schema]:
    table = open_table(source, schema, header)
    return table, match_schema(table, schema)


def _require_same_columns(start: Start, schema: Schema) -> None:
    if start.previous is None:
        return
    before = start.previous.recipe
    for option, then, now in (
        ("--text", before.text, schema.text_columns),
        ("--label", before.label, schema.label_columns),
    ):
        if then != now:
            raise FolderError(
                f"Cannot resume with another recipe: {option} was {listing(then or ())} and is now {listing(now)}. "
                "Give the old value, or none."
            )


def _show(table: Table, corpus: Corpus) -> None:
    schema, targets = corpus.schema, corpus.examples.targets[corpus.train_rows]
    sizes = {"train": len(corpus.train_rows), "evaluate": len(corpus.eval_rows), "test": corpus.test_size}
    log.info(f"Data:    {table.name}; " + ", ".join(f"{size:,} rows to {use}" for use, size in sizes.items() if size))
    unused = [column for column in table.columns if column not in schema.text_columns + schema.label_columns]
    log.info(
        f"Task:    {schema.task}; text from {listing(schema.text_columns)}, labels from {listing(schema.label_columns)}"
        + (f"; not used: {listing(unused)}" if unused else "")
        + ("" if table.named else "; the first row is data, not a header")
    )
    if schema.task == "regression":
        log.info(f"Labels:  from {targets.min():g} to {targets.max():g}, mean {targets.mean():.4g}")
        return
    counts = targets.sum(0) if targets.ndim > 1 else np.bincount(targets, minlength=len(schema.labels))
    shown = [f"{label} ({count:,})" for label, count in zip(schema.labels, counts, strict=True)]
    log.info(f"Labels:  {', '.join(shown[:12])}" + (f" and {len(shown) - 12} more" if len(shown) > 12 else ""))
