"""Each word's tokens, remembered, so that a large file's rows are put together from them instead of tokenized.

This holds only for a tokenizer that never looks across a space, and only for words that cannot change what a space
means. All other rows, and those that may be truncated, are left to the tokenizer.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from snugfit.data.store import Array
from snugfit.data.store.literals import MARK, any_of

Word = str | tuple[str]
"""A text's first word is in a tuple, since it may have other tokens there."""
_MOST_WORDS, _LONGEST_WORD, _WORDS_A_CALL = 2**17, 48, 2048
# A new word costs about three times what the tokenizer takes for a word in a text.
_NEW_WORD_COST, _WORDS_ON_TRIAL = 3, 200_000
_ANCHOR = "a"
_UNUSABLE = 0
_PRINTABLE = "".join(map(chr, range(33, 127)))
_BY_CHARACTER = {"Precompiled", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Strip"}
_SPARE_SPACES = ({"Regex": " {2,}"}, {"Regex": r"\s{2,}|[\n\r\t]"})
_FRAMES = {"TemplateProcessing", "BertProcessing", "RobertaProcessing", "ByteLevel"}


class Lexicon:
    """For one tokenizer, which must not change meanwhile. `is_on` turns false once too few words repeat."""

    def __init__(self, tokenizer: Any, is_usable: Callable[[str], bool]) -> None:
        self.is_on = True
        self._tokenizer = tokenizer
        self._is_usable = is_usable
        self._saved = _WORDS_ON_TRIAL
        self._forget()

    @classmethod
    def of(cls, tokenizer: Any) -> "Lexicon | None":
        """None unless the tokenizer is known to treat each word by itself."""
        calls = [getattr(tokenizer, name, None) for name in ("__call__", "_encode_plus")]
        is_stock = all(getattr(call, "__module__", "").startswith("transformers.tokenization_utils") for call in calls)
        if not (is_stock and tokenizer.is_fast and (is_usable := _usable_words(tokenizer.backend_tokenizer))):
            return None
        # There, an empty row decides the types of the rows that it is tokenized with.
        if "token_type_ids" in tokenizer.model_input_names and not tokenizer.num_special_tokens_to_add():
            return None
        return cls(tokenizer, is_usable)

    def assemble(self, texts: Sequence[tuple[str, ...]], max_length: int) -> tuple[Array, Array, Array]:
        """The ids, types and lengths of single texts or pairs. A row that is left to the tokenizer has length 0."""
        if len(self._entries) > _MOST_WORDS:
            self._forget()
        frame = self._frame(len(texts[0]))
        # Each row is a run of spans: a part of the frame, a text, a part of the frame, and so on.
        sizes = np.empty((len(texts), len(frame)), np.int64)
        is_done, columns = np.ones(len(texts), bool), []
        for place, column in enumerate(zip(*texts, strict=True)):
            entries, counts = self._look_up(column)
            firsts = counts.cumsum() - counts
            sizes[:, 2 * place + 1] = np.add.reduceat(self._sizes[entries], firsts)
            is_done &= (np.minimum.reduceat(entries, firsts) != _UNUSABLE) & (sizes[:, 2 * place + 1] > 0)
            columns.append((entries, counts))
        sizes[:, ::2] = [len(ids) for ids, _ in frame[::2]]
        is_done &= sizes.sum(1) < max_length
        sizes[~is_done] = 0
        spans = np.tile(np.arange(len(frame), dtype=np.int8), len(texts)).repeat(sizes.ravel())
        ids, types, done = np.empty(len(spans), np.int32), np.empty(len(spans), np.int8), int(is_done.sum())
        for place, (own_ids, own_types) in enumerate(frame):
            here = spans == place
            if place % 2:
                entries, counts = columns[place // 2]
                entries = entries[is_done.repeat(counts)]
                ids[here], types[here] = self._spelt(entries), own_types[0]
                # Looking a word up costs about a tenth of tokenizing it.
                self._saved += len(entries) - int(counts.sum()) // 10
            else:
                ids[here], types[here] = np.tile(own_ids, done), np.tile(own_types, done)
        self.is_on &= self._saved > 0
        return ids, types, sizes.sum(1)

    def _forget(self) -> None:
        self._entries: dict[Word, int] = {}
        self._ids = np.empty(0, np.int32)
        self._starts, self._sizes = np.zeros(1, np.int64), np.zeros(1, np.int64)

    def _frame(self, columns: int) -> list[tuple[Array, Array]]:
        """The ids and types before, of and after each text of a one-word row."""
        encoded = self._tokenizer(*[[_ANCHOR]] * columns, verbose=False)
        ids = np.array(encoded["input_ids"][0], np.int32)
        types = np.array(encoded["token_type_ids"][0] if "token_type_ids" in encoded else 0 * ids, np.int8)
        segments = np.array(encoded.encodings[0].sequence_ids)
        places = [np.flatnonzero(segments == column) for column in range(columns)]
        borders = [border for own in places for border in (own[0], own[-1] + 1)]
        return [*zip(np.split(ids, borders), np.split(types, borders), strict=True)]

    def _look_up(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """The entries of all the words, and how many each text has."""
        words: list[Any] = " ".join(texts).split(" ")
        counts = np.fromiter(map(str.count, texts, repeat(" ")), np.int64, len(texts)) + 1
        for first in (counts.cumsum() - counts).tolist():
            words[first] = (words[first],)
        entries = np.fromiter(map(self._entries.get, words, repeat(-1)), np.int64, len(words))
        if len(places := np.flatnonzero(entries < 0)):
            new = [words[place] for place in places.tolist()]
            self._learn([*dict.fromkeys(new)])
            entries[places] = [*map(self._entries.get, new, repeat(_UNUSABLE))]
        return entries, counts

    def _learn(self, words: Sequence[Word]) -> None:
        usable: list[Word] = []
        for word in words:
            if len(text := word if isinstance(word, str) else word[0]) <= _LONGEST_WORD:
                self._entries[word] = len(self._sizes) + len(usable) if self._is_usable(text) else _UNUSABLE
                usable += [word] if self._entries[word] != _UNUSABLE else []
        rows = [*self._tokenized(usable)]
        sizes = np.array([*map(len, rows)], np.int64)
        self._starts = np.concatenate([self._starts, len(self._ids) + sizes.cumsum() - sizes])
        self._sizes = np.concatenate([self._sizes, sizes])
        self._ids = np.concatenate([self._ids, np.fromiter(chain.from_iterable(rows), np.int32)])
        self._saved -= _NEW_WORD_COST * len(usable)

    def _tokenized(self, words: Sequence[Word]) -> Iterator[list[int]]:
        """A word that is not first is tokenized after another."""
        backend = self._tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        skipped = len(backend.encode(_ANCHOR, add_special_tokens=False))
        for at in range(0, len(words), _WORDS_A_CALL):
            part = words[at : at + _WORDS_A_CALL]
            texts = [f"{_ANCHOR} {word}" if isinstance(word, str) else word[0] for word in part]
            for word, found in zip(part, backend.encode_batch_fast(texts, add_special_tokens=False), strict=True):
                yield found.ids[skipped:] if isinstance(word, str) else found.ids

    def _spelt(self, entries: Array) -> Array:
        sizes = self._sizes[entries]
        return self._ids[(self._starts[entries] - sizes.cumsum() + sizes).repeat(sizes) + np.arange(sizes.sum())]


def _usable_words(backend: Any) -> Callable[[str], bool] | None:
    """Which words have the same tokens whatever usable words stand around them."""
    if getattr(backend.model, "dropout", None) or getattr(backend.model, "alpha", None):
        return None
    if not (fits := _fitting_words(backend)) or not len(backend.encode(_ANCHOR, add_special_tokens=False)):
        return None
    added = backend.get_added_tokens_decoder().values()
    normalize = backend.normalizer.normalize_str if backend.normalizer is not None else str
    raw = {MARK[0], *(token.content for token in added)}
    normalized = {normalize(token.content) for token in added if token.normalized}
    # A run of spaces cannot occur where the empty word is unusable.
    if any(" " in token and (fits("") or "  " not in token) for token in raw | normalized):
        return None
    in_raw, in_normalized = any_of(raw).search, any_of(normalized).search

    def is_usable(word: str) -> bool:
        return fits(word) and not in_raw(word) and not (normalized and in_normalized(normalize(word)))

    return is_usable if is_usable(_ANCHOR) else None


def _fitting_words(backend: Any) -> Callable[[str], bool] | None:
    normalizers, splitters, frames = map(_steps, (backend.normalizer, backend.pre_tokenizer, backend.post_processor))
    normalizing, splitting = {step["type"] for step in normalizers}, [step["type"] for step in splitters]
    framing = [step for step in frames if step["type"] != "ByteLevel"]
    if len(framing) > 1 or not all(step["type"] in _FRAMES and _has_texts_in_order(step) for step in framing):
        return None
    if splitting == ["BertPreTokenizer"] and normalizing <= {"BertNormalizer"}:
        return lambda word: True
    if splitting == ["ByteLevel"] and splitters[0].get("use_regex", True) and normalizing <= {"NFC"}:
        return lambda word: word != "" and word.isprintable()
    if splitting in (["Metaspace"], ["WhitespaceSplit", "Metaspace"]) and splitters[-1].get("split", True):
        is_local = all(step["type"] in _BY_CHARACTER or step.get("pattern") in _SPARE_SPACES for step in normalizers)
        probe = f"{_PRINTABLE} {_ANCHOR}"
        if is_local and (not normalizers or backend.normalizer.normalize_str(probe) in (probe, probe.lower())):
            return lambda word: word != "" and word.isascii() and word.isprintable()
    return None


def _has_texts_in_order(frame: dict[str, Any]) -> bool:
    """Each once."""
    if frame["type"] != "TemplateProcessing":
        return True
    named = [[part["Sequence"]["id"] for part in frame[form] if "Sequence" in part] for form in ("single", "pair")]
    return named == [["A"], ["A", "B"]]


def _steps(stage: Any) -> list[dict[str, Any]]:
    """A sequence inside a sequence stays one step, of a type that nothing accepts."""
    if stage is None:
        return []
    try:
        state = json.loads(stage.__getstate__())
    except Exception:  # All that tokenizers raises for a step that is written in Python.
        return [{"type": "custom"}]
    return next(part for part in state.values() if isinstance(part, list)) if state["type"] == "Sequence" else [state]
