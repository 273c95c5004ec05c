"""A row's tokens and label, as `snugfit check` shows them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.data.store.tokens import Tokens
from snugfit.tasks.preview import Preview, marked


@dataclass(frozen=True)
class LabelPreview(Preview):
    schema: Schema
    tokenizer: Any
    tokenize: Callable[[Examples], tuple[Tokens, int]]

    def show(self, row: Examples) -> str:
        ids, target = self.tokenize(row)[0].ids, row.targets[0]
        names = np.atleast_1d(
            target if self.schema.spec.label_form == "numbers" else np.array(self.schema.labels)[target]
        )
        return f"{marked(self.tokenizer, ids, [None] * len(ids))} ⟦{', '.join(map(str, names))}⟧"
