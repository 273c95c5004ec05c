"""A row's tokens and targets, as `snugfit check` shows them."""

from dataclasses import dataclass

import numpy as np

from snugfit.data.examples import Examples
from snugfit.data.store.sequences import NO_TARGET
from snugfit.tasks.language.problem import LanguageProblem
from snugfit.tasks.preview import Preview, marked


@dataclass(frozen=True)
class LanguagePreview(Preview):
    problem: LanguageProblem

    def show(self, row: Examples) -> str:
        batch = self.problem.batch(self.problem.encode(row).sequences.take(np.zeros(1, np.int64)), None)
        ids, targets = batch.inputs.ids, batch.targets.ids
        if batch.source:
            ids, targets = np.append(batch.source.ids, targets), np.append([NO_TARGET] * len(batch.source.ids), targets)
        elif self.problem.schema.task != "masked-lm":
            ids, targets = np.append(ids, targets[-1:][targets[-1:] != NO_TARGET]), np.append(NO_TARGET, targets)
        return marked(self.problem.tokenizer, ids, [None if target == NO_TARGET else "" for target in targets])
