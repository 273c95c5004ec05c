"""A row's tokens and label, as `snugfit check` shows them."""

from typing import Any

import numpy as np

from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan
from snugfit.data.store.tokens import tokenize
from snugfit.models.source import ModelSource
from snugfit.tasks.preview import Preview, marked


class LabelPreview(Preview):
    def __init__(self, scan: Scan, source: ModelSource, recipe: Recipe) -> None:
        self.schema, self.tokenizer, self.keep = scan.schema, source.tokenizer, recipe.keep
        self.max_length = source.max_length(recipe.max_length)

    def measure(self, examples: Examples) -> tuple[Any, int]:
        tokens, cut = tokenize(self.tokenizer, examples.texts, self.max_length, self.keep)
        return tokens.lengths, cut

    def show(self, row: Examples) -> str:
        ids, target = tokenize(self.tokenizer, row.texts, self.max_length, self.keep)[0].ids, row.targets[0]
        names = np.atleast_1d(
            target if self.schema.spec.label_form == "numbers" else np.array(self.schema.labels)[target]
        )
        return f"{marked(self.tokenizer, ids, [None] * len(ids))} ⟦{', '.join(map(str, names))}⟧"
