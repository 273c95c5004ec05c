"""A row as a model will get it, with the tokens that it is trained on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan

_CANDIDATES = 1000
_SHOWN = 240


class Preview(ABC):
    @abstractmethod
    def show(self, row: Examples) -> str: ...

    def row_to_show(self, scan: Scan, rows: Rows) -> int:
        """Its place among these."""
        return 0

    def example(self, scan: Scan) -> str:
        rows = np.arange(min(scan.size, _CANDIDATES))
        return self.show(next(scan.examples(rows[self.row_to_show(scan, rows) :][:1])))


@dataclass(frozen=True)
class DescribedRow(Preview):
    """For a row that is no text."""

    describe: Callable[[Examples], str]

    def show(self, row: Examples) -> str:
        return self.describe(row)


def marked(tokenizer: Any, ids: Any, marks: Sequence[str | None]) -> str:
    """A run of tokens with a mark stands in brackets, with the mark. Long runs lose their middles."""
    parts = []
    for mark, run in groupby(zip(ids.tolist(), marks, strict=False), key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False).strip(" ")
        text = f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}" if len(text) > _SHOWN else text
        parts.append(text if mark is None else f"⟦{text}{mark}⟧")
    return " ".join(parts).replace("\n", "\\n")
