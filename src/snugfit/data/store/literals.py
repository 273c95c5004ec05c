"""Special tokens that stand in a user's text, and are to be tokenized as the characters that they are.

`escape` puts a mark inside each, so the tokenizer finds no added token there, and `encode` takes the mark out again
before the text is cut into words. Unlike `split_special_tokens`, that leaves a chat template's own tokens whole, and
holds for a Unigram model, which has `</s>` in its vocabulary too.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Unicode keeps these two out of all text.
MARK = "\ufdd0\ufdef"


@dataclass(frozen=True)
class TokenRules:
    """The settings that say what a special token in a text is. A saved model keeps them."""

    special_tokens: bool | None = None
    data_version: int = 2

    @classmethod
    def of(cls, settings: Any) -> "TokenRules":
        return cls(settings.special_tokens, settings.data_version)

    @classmethod
    def stored(cls, manifest: Mapping[str, Any]) -> "TokenRules":
        """A model saved before format 6 names no version."""
        return cls(manifest.get("special_tokens"), manifest.get("data_version", 1 if "schema" in manifest else 2))

    @property
    def lets_through(self) -> bool:
        return self.data_version == 1 if self.special_tokens is None else self.special_tokens

    def literals(self, tokenizer: Any, further: Iterable[str] = ()) -> "Literals":
        return Literals(() if self.lets_through else {*special_tokens(tokenizer), *further})


class Literals:
    """The tokens that stay text."""

    def __init__(self, tokens: Iterable[str] = ()) -> None:
        self.tokens = frozenset(token for token in tokens if len(token.strip()) > 1)
        self._pattern = any_of(self.tokens)

    def without(self, *tokens: str) -> "Literals":
        return Literals(self.tokens - set(tokens))

    def first_in(self, text: str) -> str | None:
        return found[0] if self.tokens and (found := self._pattern.search(text)) else None

    def escape(self, text: str) -> str:
        if not self.tokens:
            return text
        return self._pattern.sub(lambda found: found[0][0] + MARK + self.escape(found[0][1:]), text)

    def escape_rows(self, rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
        if self.first_in("\n".join(chain.from_iterable(rows))) is None:
            return [*map(tuple, rows)]
        return [tuple(map(self.escape, row)) for row in rows]

    def escape_within(self, value: Any) -> Any:
        """Every string of a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape_within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(self.escape_within, value)]
        return self.escape(value) if isinstance(value, str) else value


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """It finds the longest."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


def special_tokens(tokenizer: Any) -> set[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return {*added, *tokenizer.all_special_tokens}


def unescape(text: str) -> str:
    return text.replace(MARK, "")


def unescaped_offsets(offsets: NDArray[Any], text: str) -> NDArray[Any]:
    """From places in an escaped text to those in the text as it was."""
    marks = [found.start() + place for found in re.finditer(MARK, text) for place in range(len(MARK))]
    return offsets - np.searchsorted(marks, offsets)


def encode(tokenizer: Any, *columns: Sequence[str], as_target: bool = False, **options: Any) -> Any:
    """The tokenizer's result for one column of escaped texts, or for a pair of them."""

    def call(*texts: Any, **further: Any) -> Any:
        if as_target:
            return tokenizer(text_target=texts[0], **options, **further)
        return tokenizer(*texts, **options, **further)

    if not any(MARK in text for column in columns for text in column):
        return call(*map(list, columns))
    if not tokenizer.is_fast:
        rows = [
            call(*map(unescape, row), split_special_tokens=any(MARK in text for text in row))
            for row in zip(*columns, strict=True)
        ]
        return {name: [row[name] for row in rows] for name in rows[0]}
    backend, own = tokenizer.backend_tokenizer, tokenizer.backend_tokenizer.pre_tokenizer
    backend.pre_tokenizer = _unmarking(tokenizer)
    try:
        return call(*map(list, columns))
    finally:
        backend.pre_tokenizer = own


def _unmarking(tokenizer: Any) -> Any:
    """The tokenizer's own pre-tokenizer, on the text without its marks."""
    from tokenizers import Regex, pre_tokenizers

    backend = tokenizer.backend_tokenizer
    steps = [pre_tokenizers.PreTokenizer.custom(_RemoveMarks())]
    steps += [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    # Where the model would put a special token together again, a word ends after its first character.
    if rejoined := [token for token in sorted(special_tokens(tokenizer)) if _is_one_piece(backend.model, token)]:
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in rejoined)
        steps.append(pre_tokenizers.Split(Regex(pattern), "merged_with_previous"))
    return pre_tokenizers.Sequence(steps)


class _RemoveMarks:
    def pre_tokenize(self, text: Any) -> None:
        text.normalize(lambda part: part.replace(MARK, ""))


def _is_one_piece(model: Any, token: str) -> bool:
    known = model.token_to_id(token)
    return len(token) > 1 and known is not None and [piece.id for piece in model.tokenize(token)] == [known]
