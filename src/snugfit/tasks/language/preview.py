"""A row's tokens and targets, as `snugfit check` shows them."""

from typing import Any

import numpy as np

from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan
from snugfit.data.store.sequences import NO_TARGET
from snugfit.models.source import ModelSource
from snugfit.tasks.language.spec import problem_class
from snugfit.tasks.preview import Preview, marked


class LanguagePreview(Preview):
    def __init__(self, scan: Scan, source: ModelSource, recipe: Recipe) -> None:
        self.problem = problem_class(scan.schema).for_training(source, scan.schema, recipe)
        self.max_length = self.problem.limits.max_length

    def measure(self, examples: Examples) -> tuple[Any, int]:
        encoded = self.problem.encode(examples)
        return encoded.sequences.lengths[:, 0], max(encoded.cut, encoded.cut_targets)

    def show(self, row: Examples) -> str:
        batch = self.problem.batch(self.problem.encode(row).sequences.take(np.zeros(1, np.int64)), None)
        ids, targets = batch.inputs.ids, batch.targets.ids
        if batch.source:
            ids, targets = np.append(batch.source.ids, targets), np.append([NO_TARGET] * len(batch.source.ids), targets)
        elif self.problem.schema.task != "masked-lm":
            ids, targets = np.append(ids, targets[-1:][targets[-1:] != NO_TARGET]), np.append(NO_TARGET, targets)
        return marked(self.problem.tokenizer, ids, [None if target == NO_TARGET else "" for target in targets])
