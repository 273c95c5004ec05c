"""The token store: every row's tokens end to end, with no padding. Its arrays may be mapped from disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.data.checks.findings import warn
from snugfit.data.store import blocks, gather, release
from snugfit.data.store.lexicon import Lexicon
from snugfit.data.store.literals import encode
from snugfit.errors import ModelError, is_or_are, plural

# The tokenizer's own objects take about a hundred bytes a character, so it gets little at a time.
_CHARACTERS_A_CALL = 50_000
_CHARACTERS_A_LOOKUP = 400_000
_ROWS_A_BLOCK = 4096
# No text needs more than this for a token, so the middle of a longer one need not be tokenized.
_CHARACTERS_A_TOKEN = 200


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

    def with_ids(self, ids: NDArray[np.int32]) -> "Tokens":
        """The same rows with other ids."""
        other = Tokens(ids, self.types, self.lengths)
        vars(other)["starts"] = self.starts
        return other

    def census(self) -> NDArray[np.int64]:
        """How often each id occurs."""
        counts = np.zeros(1, np.int64)
        for block in blocks(self.ids):
            found = np.bincount(block, minlength=len(counts))
            found[: len(counts)] += counts
            counts = found
        return counts

    def count_in_rows(self, wanted: Callable[[NDArray[np.int32]], NDArray[np.bool_]]) -> NDArray[np.int64]:
        counts = np.empty(len(self.lengths), np.int64)
        for at in range(0, len(counts), _ROWS_A_BLOCK):
            starts, lengths = self.starts[at : at + _ROWS_A_BLOCK], self.lengths[at : at + _ROWS_A_BLOCK]
            found = wanted(self.ids[starts[0] : starts[-1] + lengths[-1]])
            counts[at : at + _ROWS_A_BLOCK] = np.add.reduceat(found, starts - starts[0], dtype=np.int64)
            release(self.ids)
        return counts

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {"ids": self.ids, "types": self.types, "lengths": self.lengths}

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]], prefix: str = "") -> "Tokens":
        return cls(*(arrays[prefix + name] for name in ("ids", "types", "lengths")))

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
        return Tokens(gather(self.ids, places), gather(self.types, places), lengths)


def _positions(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def portions(texts: Sequence[tuple[str, ...]], characters: int = _CHARACTERS_A_CALL) -> Iterator[tuple[int, int]]:
    """Where each call of the tokenizer starts and ends."""
    sizes = np.cumsum([sum(map(len, row)) + 20 for row in texts]) // characters
    return pairwise([0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(texts)])


def tokenize(
    tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int, keep: str = "head"
) -> tuple[Tokens, int]:
    """Return the tokens, and how many rows were truncated. `keep` is the part of each long text that stays."""
    if keep != "head" and not tokenizer.is_fast:
        raise ModelError("This model's tokenizer can keep only the start of a long text. Leave out --keep.")
    if not texts:
        return Tokens.of([]), 0
    ids, types, lengths, truncated = [], [], [], 0
    most = _CHARACTERS_A_TOKEN * max(max_length, 512)
    texts = [tuple(f"{t[:most]} {t[-most:]}" if len(t) > 2 * most else t for t in row) for row in texts]
    for start, end in portions(texts):
        encoded = _encode(tokenizer, texts[start:end], max_length)
        # A tokenizer that adds no special tokens gives nothing for an empty text.
        rows = [row or [tokenizer.pad_token_id] for row in encoded["input_ids"]]
        if full := [place for place, row in enumerate(rows) if len(row) == max_length]:
            wholes = _encode(
                tokenizer, [texts[start + place] for place in full], max_length + 1 if keep == "head" else None
            )
            truncated += sum(len(row) > max_length for row in wholes["input_ids"])
            for whole, place in enumerate(full if keep != "head" else ()):
                rows[place] = _kept(encoded.encodings[place], wholes.encodings[whole], keep)
        ids.append(np.fromiter(chain(*rows), np.int32))
        row_types = np.fromiter(chain(*encoded.get("token_type_ids", ())), np.int8)
        types.append(row_types if len(row_types) == len(ids[-1]) else np.zeros(len(ids[-1]), np.int8))
        lengths.append(np.array([len(row) for row in rows], np.int64))
    return Tokens(np.concatenate(ids), np.concatenate(types), np.concatenate(lengths)), truncated


def tokenize_by_words(
    lexicon: Lexicon | None, tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int, keep: str = "head"
) -> tuple[Tokens, int]:
    """What `tokenize` returns, from the lexicon for the rows that it can put together."""
    if not (lexicon and lexicon.is_on and len(texts[0]) <= 2):
        return tokenize(tokenizer, texts, max_length, keep)
    parts, truncated = [], 0
    for start, end in portions(texts, _CHARACTERS_A_LOOKUP):
        rows = texts[start:end]
        # `tokenize` may shorten such a text.
        if max(map(len, chain.from_iterable(rows))) > _CHARACTERS_A_TOKEN * 512:
            tokens, cut = tokenize(tokenizer, rows, max_length, keep)
        else:
            tokens, cut = _completed(Tokens(*lexicon.assemble(rows, max_length)), tokenizer, rows, max_length, keep)
        parts.append(tokens)
        truncated += cut
    return Tokens.joined(parts), truncated


def _completed(
    known: Tokens, tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int, keep: str
) -> tuple[Tokens, int]:
    """With the tokenizer's result for each row that has no tokens."""
    if not len(left := np.flatnonzero(known.lengths == 0)):
        return known, 0
    rest, truncated = tokenize(tokenizer, [texts[row] for row in left.tolist()], max_length, keep)
    order = np.arange(len(texts))
    order[left] = len(texts) + np.arange(len(left))
    return Tokens.joined([known, rest]).take(order), truncated


def _kept(short: Any, whole: Any, keep: str) -> list[int]:
    """Each text has as many tokens as the tokenizer left it, taken from its end, or half from either end."""
    ids = np.array(short.ids)
    for segment in (0, 1):
        places = np.flatnonzero(np.array(short.sequence_ids) == segment)
        own = np.array(whole.ids)[np.array(whole.sequence_ids) == segment]
        head = len(places) // 2 * (keep == "head-tail")
        ids[places] = np.concatenate([own[:head], own[len(own) - len(places) + head :]])
    return ids.tolist()


def report_truncated(truncated: int, rows: int, max_length: int) -> None:
    if truncated:
        warn(
            "truncated",
            truncated,
            f"{truncated:,} of {plural(rows, 'row')} {is_or_are(truncated)} longer than {max_length} tokens and "
            f"{is_or_are(truncated)} truncated. To keep more, train with a higher --max-length or a long-context "
            "model. --keep head-tail keeps both ends of a text, and --keep all reads all of it.",
        )


def _encode(tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int | None) -> Any:
    """A second column is the model's second segment; further ones follow it, between separator tokens."""
    joint = f" {tokenizer.sep_token} " if tokenizer.sep_token else "\n"
    second = [[joint.join(row[1:]) for row in texts]] if len(texts[0]) > 1 else []
    first = [row[0] for row in texts]
    cut = {"truncation": True, "max_length": max_length} if max_length else {"verbose": False}
    return encode(tokenizer, first, *second, return_attention_mask=False, **cut)
