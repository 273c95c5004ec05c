"""The token store: every row's tokens end to end, with no padding."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)
# The tokenizer's own objects take about a hundred bytes a character, so it gets little at a time.
_CHARACTERS_A_CALL = 50_000


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int32]
    types: NDArray[np.int8]
    lengths: NDArray[np.int64]

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Each token's place in its row."""
        return _positions(self.lengths)

    @classmethod
    def of(cls, rows: Sequence[Sequence[int] | NDArray[Any]]) -> "Tokens":
        ids = np.concatenate([np.empty(0, np.int32), *(np.asarray(row, np.int32) for row in rows)])
        return cls(ids, np.zeros(len(ids), np.int8), np.array([len(row) for row in rows], np.int64))

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in ("ids", "types", "lengths")))

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {"ids": self.ids, "types": self.types, "lengths": self.lengths}

    def rows(self) -> list[NDArray[np.int32]]:
        return np.split(self.ids, self.starts[1:])

    def padded(self, filler: int, *, left: bool = False) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The ids with a row for each row, and which of them are real."""
        real = np.arange(self.lengths.max()) < self.lengths[:, None]
        real = real[:, ::-1].copy() if left else real
        ids = np.full(real.shape, filler, np.int64)
        ids[real] = self.ids
        return ids, real

    def take(self, rows: NDArray[np.int64], limits: NDArray[np.int64] | None = None) -> "Tokens":
        """These rows; with `limits`, only so many tokens of each, the last being the row's own closing token."""
        whole = self.lengths[rows]
        lengths = whole if limits is None else np.minimum(whole, limits)
        places = np.repeat(self.starts[rows], lengths) + _positions(lengths)
        places[lengths.cumsum() - 1] += whole - lengths
        return Tokens(self.ids[places], self.types[places], lengths)


def _positions(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def portions(texts: Sequence[tuple[str, ...]]) -> Iterator[tuple[int, int]]:
    """Where each call of the tokenizer starts and ends."""
    sizes = np.cumsum([sum(map(len, row)) + 20 for row in texts]) // _CHARACTERS_A_CALL
    return pairwise([0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(texts)])


def tokenize(tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int) -> tuple[Tokens, int]:
    """Return the tokens, and how many rows were truncated."""
    ids, types, lengths, truncated = [], [], [], 0
    for start, end in portions(texts):
        encoded = _encode(tokenizer, texts[start:end], max_length)
        # A tokenizer that adds no special tokens gives nothing for an empty text.
        rows = [row or [tokenizer.pad_token_id] for row in encoded["input_ids"]]
        ids.append(np.fromiter(chain(*rows), np.int32))
        row_types = np.fromiter(chain(*encoded.get("token_type_ids", ())), np.int8)
        types.append(row_types if len(row_types) == len(ids[-1]) else np.zeros(len(ids[-1]), np.int8))
        lengths.append(np.array([len(row) for row in rows], np.int64))
        if full := [texts[start + i] for i in np.flatnonzero(lengths[-1] == max_length).tolist()]:
            truncated += sum(len(row) > max_length for row in _encode(tokenizer, full, max_length + 1)["input_ids"])
    return Tokens(np.concatenate(ids), np.concatenate(types), np.concatenate(lengths)), truncated


def report_truncated(truncated: int, rows: int, max_length: int) -> None:
    if truncated:
        log.warning(
            f"{truncated:,} of {rows:,} rows are longer than {max_length} tokens and are truncated. "
            "To keep more, train with a higher --max-length or a model for long texts."
        )


def _encode(tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int) -> Any:
    """A second column is the model's second segment; further ones follow it, between separator tokens."""
    joint = f" {tokenizer.sep_token} " if tokenizer.sep_token else "\n"
    second = [joint.join(row[1:]) for row in texts] if len(texts[0]) > 1 else None
    first = [row[0] for row in texts]
    return tokenizer(first, second, truncation=True, max_length=max_length, return_attention_mask=False)
