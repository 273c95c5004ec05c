"""A table as a model will get it: the rows that it truncates, and the tokens that it is trained on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.checks.describe import spread_of
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan
from snugfit.utils import rng as keys

# A share is then known to within half a point.
_MOST_ROWS = 50_000
_SHOWN = 240


class Preview(ABC):
    max_length: int

    @abstractmethod
    def measure(self, examples: Examples) -> tuple[Any, int]:
        """The tokens in each row as it is trained, and the rows that are truncated."""

    @abstractmethod
    def show(self, row: Examples) -> str: ...

    def row_to_show(self, scan: Scan, rows: Rows) -> int:
        """Its place among these."""
        return 0

    def summary(self, scan: Scan, seed: int) -> tuple[dict[str, int], dict[str, Any]]:
        """The spread of the rows' tokens, and the fields of `Check` that need a model."""
        rows = keys.sample(scan.size, _MOST_ROWS, seed, keys.SAMPLE)
        lengths, cuts = zip(*map(self.measure, scan.examples(rows)), strict=True)
        example = self.show(next(scan.examples(rows[self.row_to_show(scan, rows) :][:1])))
        fields = {"max_length": self.max_length, "truncated": sum(cuts) / len(rows), "example": example}
        return spread_of(np.concatenate(lengths)), fields


def marked(tokenizer: Any, ids: Any, marks: Sequence[str | None]) -> str:
    """A run of tokens with a mark stands in brackets, with the mark. Long runs lose their middles."""
    parts = []
    for mark, run in groupby(zip(ids.tolist(), marks, strict=False), key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False).strip(" ")
        text = f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}" if len(text) > _SHOWN else text
        parts.append(text if mark is None else f"⟦{text}{mark}⟧")
    return " ".join(parts).replace("\n", "\\n")
