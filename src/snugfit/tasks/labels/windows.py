"""`--keep all`: a long text as several windows, whose outputs are averaged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.store import Array
from snugfit.data.store.literals import encode
from snugfit.data.store.tokens import Tokens, portions
from snugfit.errors import ModelError, SettingsError

ALL = "all"


def in_windows(tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int) -> tuple[Tokens, Rows]:
    """The windows, and each one's row. A text's windows are equally long, and each has the special tokens."""
    if len(texts[0]) > 1:
        raise SettingsError("--keep all takes one text column. Join the columns, or give --keep head-tail.")
    if not tokenizer.is_fast:
        raise ModelError("This model's tokenizer can keep only the start of a long text. Leave out --keep.")
    ids, types, counts = list[Array](), list[Array](), []
    for start, end in portions(texts):
        encoded = encode(tokenizer, [text for (text,) in texts[start:end]], return_attention_mask=False, verbose=False)
        for place, row in enumerate(encoded["input_ids"]):
            # A tokenizer that adds no special tokens gives nothing for an empty text.
            own, parts = np.array(row or [tokenizer.pad_token_id], np.int32), [np.arange(max(1, len(row)))]
            if len(row) > max_length:
                parts = _places(np.array(encoded.encodings[place].sequence_ids) == 0, max_length)
            kinds = np.array(encoded["token_type_ids"][place] if row and "token_type_ids" in encoded else 0 * own)
            ids += [own[part] for part in parts]
            types += [kinds[part] for part in parts]
            counts.append(len(parts))
    tokens = Tokens(np.concatenate(ids), np.concatenate(types).astype(np.int8), np.array([*map(len, ids)], np.int64))
    return tokens, np.arange(len(texts)).repeat(counts)


def _places(is_text: Array, max_length: int) -> list[Rows]:
    text, special = np.flatnonzero(is_text), np.flatnonzero(~is_text)
    before, after = special[special < text[0]], special[special > text[0]]
    parts = np.array_split(text, -(-len(text) // max(1, max_length - len(special))))
    return [np.concatenate([before, part, after]) for part in parts]


@dataclass(frozen=True)
class TextWindows:
    """`owners` has each window's row, in order. Without it, each row is its one window."""

    owners: Rows | None = None

    @cached_property
    def counts(self) -> Rows:
        assert self.owners is not None
        return np.bincount(self.owners)

    @cached_property
    def _starts(self) -> Rows:
        return self.counts.cumsum() - self.counts

    def firsts(self, rows: Rows) -> Rows:
        return rows if self.owners is None else self._starts[rows]

    def of(self, rows: Rows) -> Rows:
        if self.owners is None:
            return rows
        counts = self.counts[rows]
        return np.arange(counts.sum()) + (self._starts[rows] - counts.cumsum() + counts).repeat(counts)

    def means(self, measure: Callable[[Rows], Sequence[Array]], rows: Rows) -> Sequence[Array]:
        """`measure` gives arrays with a row for each window."""
        found = measure(self.of(rows))
        if self.owners is None:
            return found
        counts = self.counts[rows]
        return [(np.add.reduceat(one, counts.cumsum() - counts).T / counts).T.astype(one.dtype) for one in found]
