"""A run's data: read, checked, split and shown, before any model is touched."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from snugfit.api.checks import check_recipe
from snugfit.api.start import Start
from snugfit.batching import Rows
from snugfit.data.examples import Examples, read_examples, stream_examples
from snugfit.data.language import Outline, language_schema
from snugfit.data.pairs import CHAT_EXTRAS
from snugfit.data.plain_text import read_table_or_text
from snugfit.data.readers import Source
from snugfit.data.schema import Schema, cells_by_column, infer_schema
from snugfit.data.split import hold_out
from snugfit.data.table import Table
from snugfit.errors import FolderError, listing
from snugfit.inference.inputs import describe_columns, match_pairs, match_schema, open_table
from snugfit.models.source import ModelSource
from snugfit.runs.record import unpack_rows
from snugfit.tasks import TASKS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """`examples` holds the training file's rows, then the evaluation file's if there is one.

    `scored` has a key for each split. The test's changes with its content, since a resume may bring another.
    """

    schema: Schema
    examples: Examples
    train_rows: Rows
    eval_rows: Rows
    fingerprints: dict[str, Any]
    test: tuple[Table, Schema] | None
    test_size: int
    scored: dict[str, str]


def read_corpus(data: Source, evaluation: Source, test: Source, start: Start, model: str | None = None) -> Corpus:
    """`model` stands in for the recipe's, in a later stage."""
    recipe, name = start.recipe, model or start.recipe.model
    outline = cache(lambda: ModelSource.open(name).outline if name else Outline())
    table = read_table_or_text(data, recipe, outline)
    cells = cells_by_column(table)
    schema = language_schema(table, cells, recipe, outline) or infer_schema(table, recipe, cells)
    del cells
    check_recipe(recipe, schema.task)
    _require_same_columns(start, schema)
    examples = read_examples(table, schema)
    size = len(examples.texts)
    fingerprints = {"training": examples.fingerprint(schema), "evaluation": None}
    held = read_examples(*_open(evaluation, schema, recipe.header)) if evaluation is not None else None
    if held:
        fingerprints["evaluation"] = held.fingerprint(schema)
    start.require_same_data(fingerprints)
    if held:
        examples = Examples.joined([examples, held])
        eval_rows = np.arange(size, len(examples.texts))
    elif start.previous:
        eval_rows = unpack_rows(start.previous.held_out)
    else:
        eval_rows = hold_out(_strata(schema, examples), recipe.eval_size, recipe.seed)[1]
    opened = None if test is None else _open(test, schema, recipe.header)
    parts = [part.fingerprint(schema) for part in stream_examples(*opened)] if opened else []
    scored = {"eval": "eval", "test": "test " + "".join(part["sha256"][:8] for part in parts)}
    train_rows, test_size = np.setdiff1d(np.arange(size), eval_rows), sum(part["rows"] for part in parts)
    corpus = Corpus(schema, examples, train_rows, eval_rows, fingerprints, opened, test_size, scored)
    _show(table, corpus)
    return corpus


def _strata(schema: Schema, examples: Examples) -> Sequence[Hashable]:
    if schema.task in TASKS:
        return TASKS[schema.task](schema.labels).strata(examples.targets)
    return [bool(references) for references in examples.targets]


def _open(source: Source, schema: Schema, header: bool | None) -> tuple[Table, Schema]:
    table = open_table(source, schema, header, scored=True)
    if schema.task in TASKS:
        return table, match_schema(table, schema)
    return table, match_pairs(table, schema, None, None, Outline())


def _require_same_columns(start: Start, schema: Schema) -> None:
    if start.previous is None:
        return
    before = start.previous.recipe
    for option, then, now in (
        ("--text", before.text, schema.text_columns),
        ("--label", before.label, schema.label_columns),
    ):
        if (then or ()) != now:
            raise FolderError(
                f"Cannot resume with another recipe: {option} was {listing(then or ())} and is now {listing(now)}. "
                "Give the old value, or none."
            )


def _show(table: Table, corpus: Corpus) -> None:
    schema, targets = corpus.schema, corpus.examples.targets[corpus.train_rows]
    sizes = {"train": len(corpus.train_rows), "evaluate": len(corpus.eval_rows), "test": corpus.test_size}
    log.info(f"Data:    {table.name}; " + ", ".join(f"{size:,} rows to {use}" for use, size in sizes.items() if size))
    unused = [column for column in table.columns if column not in schema.text_columns + schema.label_columns]
    unused = [column for column in unused if not (schema.task == "chat" and column in CHAT_EXTRAS)]
    log.info(
        f"Task:    {schema.task}; {describe_columns(schema)}"
        + (f"; not used: {listing(unused)}" if unused else "")
        + ("" if table.named or len(table.columns) == 1 else "; the first row is data, not a header")
    )
    if schema.prompt:
        log.info(f"Prompt:  {schema.prompt!r}")
    if schema.task not in TASKS:
        return
    if schema.task == "regression":
        log.info(f"Labels:  from {targets.min():g} to {targets.max():g}, mean {targets.mean():.4g}")
        return
    counts = targets.sum(0) if targets.ndim > 1 else np.bincount(targets, minlength=len(schema.labels))
    shown = [f"{label} ({count:,})" for label, count in zip(schema.labels, counts, strict=True)]
    log.info(f"Labels:  {', '.join(shown[:12])}" + (f" and {len(shown) - 12} more" if len(shown) > 12 else ""))
