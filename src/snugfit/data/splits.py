"""A run's data, and which rows of it train and which validate."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.load import LoadedData
from snugfit.data.schema import Schema
from snugfit.data.store import Array
from snugfit.data.table import Origin, to_text
from snugfit.utils import rng as keys


@dataclass(frozen=True)
class DatasetSplits:
    """Rows are numbered through the training file, then through the validation file if there is one.

    `scored` has a key for each split. The test's changes with its content, since a resume may bring another.
    A few-shot run has no `eval_rows`. `unlabelled_rows` are numbered in their own file.
    """

    data: LoadedData
    train_rows: Array
    eval_rows: Array
    fingerprints: dict[str, Any]
    scored: dict[str, str]
    is_few_shot: bool = False
    unlabelled_rows: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def schema(self) -> Schema:
        return self.data.training.schema

    @property
    def size(self) -> int:
        return self.data.training.size + (self.data.evaluation.size if self.data.evaluation else 0)

    @property
    def test_size(self) -> int:
        return self.data.test.size if self.data.test else 0

    @property
    def file_names(self) -> dict[str, str]:
        scans = {"training": self.data.training, "evaluation": self.data.evaluation, "test": self.data.test}
        return {split: file_name(scan.origin) for split, scan in scans.items() if scan}

    def examples(self, rows: Array | None = None) -> Iterator[Examples]:
        """All, or these, which are in order."""
        training, evaluation = self.data.training, self.data.evaluation
        border = 0 if rows is None else int(rows.searchsorted(training.size))
        yield from training.examples(None if rows is None else rows[:border])
        if evaluation:
            yield from evaluation.examples(None if rows is None else rows[border:] - training.size)

    def unlabelled_examples(self) -> Iterator[Examples]:
        if self.data.unlabelled:
            yield from self.data.unlabelled.examples(self.unlabelled_rows)

    def watched_rows(self, recipe: Recipe) -> Array:
        """Those that are evaluated during training."""
        if not 0 < recipe.eval_cap < len(self.eval_rows):
            return self.eval_rows
        return self.eval_rows[keys.sample(len(self.eval_rows), recipe.eval_cap, recipe.data_seed, keys.WATCHED)]

    def in_file(self, rows: Array) -> Array:
        """The places of training rows before any --sample. An unlabelled row has -1."""
        is_labelled, picked = rows < self.data.training.size, self.data.training.arrays.get("picked")
        return np.where(is_labelled, rows if picked is None else picked[rows * is_labelled], -1)


def file_name(origin: Origin) -> str:
    """Without its folders, since a run folder holds no absolute path."""
    return to_text(origin.name).replace("\\", "/").rpartition("/")[2]
