"""What every language task provides. Training, evaluation and prediction all go through it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.checks.findings import warn
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.data.store.lexicon import Lexicon
from snugfit.data.store.literals import Literals, TokenRules, encode
from snugfit.data.store.sequences import Encoded, Sequences
from snugfit.data.store.tokens import Tokens, portions
from snugfit.errors import DataError, ModelError, is_or_are, plural
from snugfit.metrics import text as text_metrics
from snugfit.models.source import Model, ModelSource
from snugfit.utils.rng import RngKey


class ContextTooLong(DataError):
    """A prompt leaves no room for an answer."""


@dataclass(frozen=True)
class Limits:
    """The settings that decide a row's tokens."""

    max_length: int
    max_target_length: int | None = None
    mask_share: float = 0.15
    keep: str = "head"
    special_tokens: bool | None = None
    data_version: int = 2
    source_language: str | None = None
    target_language: str | None = None


class LanguageProblem(ABC):
    usual_length: ClassVar[int] = 512
    usual_target_length: ClassVar[int] = 0
    """Where the target has a limit of its own."""
    lexicon: Lexicon | None = None
    """Set while a large file is encoded."""

    def __init__(self, source: ModelSource, schema: Schema, limits: Limits) -> None:
        self.source = source
        self.tokenizer = source.tokenizer
        self.schema = schema
        self.limits = limits
        self.rules = TokenRules.of(limits)
        self.cuts_prompts = True

    @classmethod
    def for_training(cls, source: ModelSource, schema: Schema, recipe: Recipe) -> "LanguageProblem":
        most, usual = None, cls.usual_target_length
        if usual:
            most = source.max_length(recipe.max_target_length, usual, "--max-target-length")
        named = {setting.name: getattr(recipe, setting.name) for setting in fields(Limits)}
        named |= {"max_length": source.max_length(recipe.max_length, cls.usual_length), "max_target_length": most}
        return cls(source, schema, Limits(**named))

    @cached_property
    def literals(self) -> Literals:
        return self.rules.literals(self.tokenizer)

    @property
    def text_metric_names(self) -> tuple[str, ...]:
        return text_metrics.NAMES.get(str(self.schema.kind), ())

    @property
    def metric_names(self) -> tuple[str, ...]:
        return (*text_metrics.TOKEN_NAMES, *self.text_metric_names)

    @abstractmethod
    def encode(self, examples: Examples) -> Encoded: ...

    @abstractmethod
    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        """Each row's text that the model reads, and any that it generates, as the tokenizer gets them."""

    def steer(self, model: Model) -> None:  # noqa: B027
        """Put in its configs what it needs to generate such targets."""

    def counts(self, sequences: Sequences) -> Rows:
        """The targets that `batch` gives each row."""
        return sequences.counts

    def batch(self, sequences: Sequences, rng_key: RngKey | None) -> Sequences:
        return sequences

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> tuple[Tokens, int]:
        """What the model reads before it generates, and how many were truncated. A decoder keeps the end."""
        rows = [row or [self.end] for row in self._prompts(texts, places)]
        positions = self.source.positions or 2**31
        if not self.cuts_prompts:
            if (longest := max(map(len, rows))) >= positions:
                raise ContextTooLong(
                    f"The prompt has {longest:,} tokens, and this model's context holds {positions:,}, including the "
                    "answer. Send a shorter prompt."
                )
            return Tokens.of(rows), 0
        most = min(self.limits.max_length, positions - 1)
        kept = min(most, positions * 3 // 4)  # A prompt that must be cut anyway leaves room for an answer.
        return Tokens.of([row[-kept:] if len(row) > most else row for row in rows]), sum(
            len(row) > most for row in rows
        )

    def _prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        return [
            self.opening(text) + ids
            for text, ids in zip(texts, self.plain_ids(self.bare(texts, closes=False)), strict=True)
        ]

    def opening(self, text: str) -> list[int]:
        """The tokens before a text. It may bring a start token that the tokenizer would not add."""
        start = self._ends[0] if self.rules.data_version > 1 else None
        return self.frame[0] or (
            [self.tokenizer.convert_tokens_to_ids(start)] if start and text.startswith(start) else []
        )

    def bare(self, texts: Sequence[str], *, opens: bool = True, closes: bool = True) -> list[str]:
        """Escaped, and without the start and end tokens that preformatted texts bring, since each gets one anyway."""
        start, end = self._ends if self.rules.data_version > 1 else ("", "")
        return [self.literals.escape(_between(text, start * opens, end * closes)) for text in texts]

    @cached_property
    def _ends(self) -> tuple[str, str]:
        tokenizer = self.tokenizer
        return tokenizer.bos_token or tokenizer.cls_token or "", tokenizer.eos_token or tokenizer.sep_token or ""

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def spell(self, token: int) -> str:
        """As it stands after another token. By itself, it would lose a leading space with some tokenizers."""
        before = self.tokenizer.decode([self.end])
        return self.tokenizer.decode([self.end, token]).removeprefix(before)

    @cached_property
    def end(self) -> int:
        """The id of the token that ends a text."""
        for known in (self.tokenizer.eos_token_id, getattr(self.source.config, "eos_token_id", None)):
            if known is not None:
                return known[0] if isinstance(known, list) else known
        raise ModelError(
            f"{self.source.name} has no end-of-text token, so it could never stop generating. Choose another --model."
        )

    def stops(self, model: Model) -> list[int]:
        """The ids at which generation ends."""
        own = model.generation_config.eos_token_id
        return list(dict.fromkeys([*([own] if isinstance(own, int) else own or ()), self.end]))

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        own = np.flatnonzero(np.logical_not(encoded["special_tokens_mask"]))
        return (encoded["input_ids"][: own[0]], encoded["input_ids"][own[-1] + 1 :]) if len(own) else ([], [])

    def plain_ids(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Of texts that are escaped already."""
        for start, end in portions([(text,) for text in texts]):
            yield from encode(self.tokenizer, texts[start:end], add_special_tokens=False, verbose=False)["input_ids"]


def _between(text: str, start: str, end: str) -> str:
    """HTML has `<s>` and `</s>` too, so an end token that closes such a pair inside the text stays."""
    if start and text.startswith(start):
        text = text.removeprefix(start)
    elif start and start != end and text.count(start) >= text.count(end):
        return text
    return text.rstrip().removesuffix(end).rstrip(" ") if end and text.rstrip().endswith(end) else text


def in_pieces(pieces: Sequence[Sequence[Any]]) -> tuple[list[Any], Rows]:
    """Each row's first piece, then all further ones; and the row of each."""
    further = [(row, piece) for row, parts in enumerate(pieces) for piece in parts[1:]]
    owners = np.array([*range(len(pieces)), *(row for row, _ in further)])
    return [*(parts[0] for parts in pieces), *(piece for _, piece in further)], owners


def report_cuts(limits: Limits, rows: int, cut: int, cut_targets: int = 0, idle: int = 0) -> None:
    """`idle` counts the rows with no target."""
    if cut:
        warn(
            "truncated",
            cut,
            f"{cut:,} of {plural(rows, 'row')} {is_or_are(cut)} longer than {limits.max_length} tokens and "
            f"{is_or_are(cut)} truncated. To keep more, train with a higher --max-length.",
        )
    if cut_targets:
        warn(
            "truncated",
            cut_targets,
            f"{cut_targets:,} of {plural(rows, 'target')} {is_or_are(cut_targets)} longer than "
            f"{limits.max_target_length} tokens and {is_or_are(cut_targets)} truncated. To keep more, raise "
            "--max-target-length.",
        )
    if idle:
        warn(
            "no-target",
            idle,
            f"{idle:,} of {plural(rows, 'row')} {is_or_are(idle)} left with no target token, and {is_or_are(idle)} "
            "ignored by the loss. Such a row is empty, or its prompt alone fills --max-length.",
        )
