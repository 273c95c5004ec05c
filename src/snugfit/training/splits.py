"""A run's data: read, checked, split and shown, before any model is touched."""

import logging
import math
from dataclasses import replace
from functools import cache

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data import split
from snugfit.data.checks.describe import describe
from snugfit.data.checks.findings import report
from snugfit.data.checks.near_duplicates import near_duplicates
from snugfit.data.formats.sources import Source
from snugfit.data.load import LoadedData, load_data
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.schema.outline import Outline
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import blocks, release
from snugfit.data.unlabelled import unseen_rows
from snugfit.errors import DataError, FolderError, SettingsError, listing, plural
from snugfit.models.saved_source import saved_outline
from snugfit.models.source import ModelSource
from snugfit.runs.record import unpack_rows
from snugfit.training.few_shot import FOLDS, is_few_shot
from snugfit.training.start import RunStart
from snugfit.training.validation import check_recipe

log = logging.getLogger(__name__)
_LARGEST_USUAL_BATCH, _ENOUGH_TO_VALIDATE = 32, 300


def read_splits(
    data: Source, evaluation: Source, test: Source, start: RunStart, model: str | None = None
) -> DatasetSplits:
    """`model` stands in for the recipe's, in a later stage."""
    recipe, name = start.recipe, model or start.recipe.model
    outline = cache(lambda: _outline(start.pinned(name)) if name else Outline())
    most = _rows_to_draw(recipe, holds_out=evaluation is None)[0]
    if start.previous:
        most = (start.previous.data["training"] or {}).get("drawn")
    found = load_data(data, evaluation, test, recipe, outline, most)
    training = found.training
    check_recipe(recipe, training.schema.task)
    _require_same_columns(start, training.schema)
    report(finding for finding in found.findings if finding.level == "error")
    splits = split_data(found, start)
    _show(splits, recipe)
    check_labels(splits)
    release(*training.arrays.values())
    return splits


def split_data(found: LoadedData, start: RunStart) -> DatasetSplits:
    recipe, training, held = start.recipe, found.training, found.evaluation
    spare = _rows_to_draw(recipe, holds_out=held is None)[1]
    fingerprints = {
        "training": training.fingerprint | ({"drawn": found.drawn} if found.drawn else {}),
        "evaluation": held.fingerprint if held else None,
    }
    fingerprints |= {"unlabelled": found.unlabelled.fingerprint} if found.unlabelled else {}
    start.require_same_data(fingerprints)
    few_shot = bool(start.previous.recipe.few_shot) if start.previous else is_few_shot(found, recipe)
    if few_shot:
        eval_rows = np.empty(0, np.int64)
    elif held:
        eval_rows = np.arange(training.size, training.size + held.size)
    elif start.previous:
        eval_rows = unpack_rows(start.previous.held_out)
    elif recipe.fold:
        eval_rows = _fold(training, recipe)
    else:
        eval_rows = _held_out(
            training, recipe, spare / found.drawn if found.drawn else held_out_share(recipe, training)
        )
    is_trained = np.ones(training.size, bool)
    is_trained[eval_rows[eval_rows < training.size]] = False
    parts = [part.fingerprint(found.test.schema)["sha256"][:8] for part in found.test.examples()] if found.test else []
    scored = {"eval": "eval", "test": "test " + "".join(parts)}
    splits = DatasetSplits(found, np.flatnonzero(is_trained), eval_rows, fingerprints, scored, few_shot)
    if found.unlabelled:
        splits = replace(splits, unlabelled_rows=unseen_rows(found.unlabelled, [*filter(None, (training, held))]))
    return splits


def held_out_share(recipe: Recipe, scan: Scan | None = None) -> float:
    """Of the rows, to hold out. Past a few hundred, a row is worth more in training."""
    if recipe.eval_size is not None:
        return recipe.eval_size
    if not (scan and scan.size and recipe.data_version > 3):
        return 0.25
    return scan.schema.spec.held_out or min(0.25, max(0.1, _ENOUGH_TO_VALIDATE / scan.size))


def _outline(model: str) -> Outline:
    return saved_outline(model) or ModelSource.open(model).outline


def _rows_to_draw(recipe: Recipe, holds_out: bool) -> tuple[int | None, int]:
    """From an iterable that may be endless: all that the run can use, and how many of them to hold out."""
    if not recipe.max_steps:
        return None, 0
    trained = recipe.max_steps * (recipe.batch_size or _LARGEST_USUAL_BATCH) + recipe.shuffle_buffer
    held = holds_out * min(
        math.ceil(trained * held_out_share(recipe) / (1 - held_out_share(recipe))), recipe.eval_cap or trained
    )
    return trained + held, held


def _held_out(scan: Scan, recipe: Recipe, share: float) -> Rows:
    groups = scan.arrays.get("groups", scan.arrays["texts"])
    if not share:
        return np.empty(0, np.int64)
    strata = split.strata_of(scan.arrays["classes"])
    rows = (
        split.hold_out_latest(groups, share)
        if scan.dated
        else split.hold_out(strata, share, recipe.data_seed, groups)[1]
    )
    if (recipe.split_by or scan.grouped_by) and not len(rows) and not len(rows := split.hold_out_group(groups, share)):
        raise DataError(
            f"Every row has the same {recipe.split_by!r}, so --split-by cannot split the data. Name another column."
        )
    if not len(rows) and len(rows := split.hold_out(strata, share, recipe.data_seed)[1]):
        log.warning(
            f"{scan.origin.name} has too few different texts, so the validation data overlaps with the training data "
            "and its scores are too optimistic. For fair scores, give --eval a file of other texts."
        )
    return rows


def _fold(scan: Scan, recipe: Recipe) -> Rows:
    number, count = map(int, str(recipe.fold).split("/"))
    if scan.dated:
        raise SettingsError(
            f"{recipe.split_by!r} holds dates, so cross-validation folds would train on rows later than those they "
            "score. Leave out --split-by, or do not use folds."
        )
    groups = scan.arrays.get("groups", scan.arrays["texts"])
    folds = split.folds_of(split.strata_of(scan.arrays["classes"]), count, recipe.data_seed, groups)
    if (found := len(np.unique(folds))) < count:
        raise DataError(
            f"{scan.origin.name} has too few different texts or groups for {count} folds: only {found}. Use fewer "
            "folds, or add rows."
        )
    return np.flatnonzero(folds == number - 1)


def _require_same_columns(start: RunStart, schema: Schema) -> None:
    if start.previous is None:
        return
    before = start.previous.recipe
    for option, then, now in (
        ("--text", before.text, schema.text_columns),
        ("--label", before.label, schema.label_columns),
    ):
        if (then or ()) != now:
            raise FolderError(
                f"Cannot resume with different settings: {option} was {listing(then or ())} and is now "
                f"{listing(now)}. Give the old value, or leave the option out."
            )


def _show(splits: DatasetSplits, recipe: Recipe) -> None:
    training = splits.data.training
    sizes = {"training": len(splits.train_rows), "validation": len(splits.eval_rows), "testing": splits.test_size}
    uses = ", ".join(f"{plural(size, 'row')} for {use}" for use, size in sizes.items() if size)
    log.info(f"Data:    {training.origin.name}; {uses}")
    if splits.is_few_shot:
        log.info(f"Split:   few-shot, so none; the validation scores are from {FOLDS}-fold cross-validation")
    if other := splits.data.unlabelled:
        repeats = other.size - len(splits.unlabelled_rows)
        left_out = f"; {repeats:,} that repeat a training or validation text are left out" * bool(repeats)
        log.info(f"Texts:   {other.origin.name}; {plural(len(splits.unlabelled_rows), 'unlabelled row')}{left_out}")
    if splits.data.drawn:
        log.info(f"Stream:  reading the first {splits.data.drawn:,} rows, enough for --max-steps and --shuffle-buffer")
    if (column := recipe.split_by or training.grouped_by) and len(splits.eval_rows) and not splits.data.evaluation:
        how = (
            "the latest rows are held out for validation"
            if training.dated
            else "rows with the same value stay in the same split"
        )
        log.info(f"Split:   by {column!r}; {how}")
    for line in describe(training, most_labels=12):
        log.info(line)
    report(splits.data.findings)
    if not splits.data.evaluation:
        report(
            near_duplicates((training, splits.train_rows), (training, splits.eval_rows), "training", "validation row")
        )


def check_labels(splits: DatasetSplits) -> None:
    training = splits.data.training
    if training.schema.labels and training.counts and len(splits.train_rows) < training.size:
        trained = np.zeros(len(training.counts), bool)
        for block in blocks(training.arrays["classes"], splits.train_rows):
            trained[block if block.ndim == 1 else block.any(0)] = True
        if lost := [
            name for (name, count), seen in zip(training.counts.items(), trained, strict=True) if count and not seen
        ]:
            log.warning(f"The split leaves no training row labelled {listing(lost)}. Add rows, or give --eval.")
