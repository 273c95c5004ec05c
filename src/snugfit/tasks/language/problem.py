"""What every language task provides. Training, evaluation and prediction all go through it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.data.store.sequences import Encoded, Sequences
from snugfit.data.store.tokens import Tokens, portions
from snugfit.errors import ModelError
from snugfit.metrics import text as text_metrics
from snugfit.models.source import Model, ModelSource
from snugfit.utils.rng import RngKey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    """The part of a Recipe that decides a row's tokens."""

    max_length: int
    max_target_length: int | None = None
    mask_share: float = 0.15
    keep: str = "head"


class LanguageProblem(ABC):
    usual_length: ClassVar[int] = 512
    usual_target_length: ClassVar[int] = 0
    """Where the target has a limit of its own."""

    def __init__(self, source: ModelSource, schema: Schema, limits: Limits) -> None:
        self.source = source
        self.tokenizer = source.tokenizer
        self.schema = schema
        self.limits = limits

    @classmethod
    def for_training(cls, source: ModelSource, schema: Schema, recipe: Recipe) -> "LanguageProblem":
        most, usual = None, cls.usual_target_length
        if usual:
            most = source.max_length(recipe.max_target_length, usual, "--max-target-length")
        limits = Limits(source.max_length(recipe.max_length, cls.usual_length), most, recipe.mask_share, recipe.keep)
        return cls(source, schema, limits)

    @property
    def text_metric_names(self) -> tuple[str, ...]:
        return text_metrics.NAMES.get(str(self.schema.kind), ())

    @property
    def metric_names(self) -> tuple[str, ...]:
        return (*text_metrics.TOKEN_NAMES, *self.text_metric_names)

    @abstractmethod
    def encode(self, examples: Examples) -> Encoded: ...

    def counts(self, sequences: Sequences) -> Rows:
        """The targets that `batch` gives each row."""
        return sequences.counts

    def batch(self, sequences: Sequences, rng_key: RngKey | None) -> Sequences:
        return sequences

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> tuple[Tokens, int]:
        """What the model reads before it writes, and how many were truncated. A decoder keeps the end."""
        rows = [row or [self.end] for row in self._prompts(texts, places)]
        positions = self.source.positions or 2**31
        most = min(self.limits.max_length, positions - 1)
        kept = min(most, positions * 3 // 4)  # A prompt that must be cut anyway leaves room for an answer.
        return Tokens.of([row[-kept:] if len(row) > most else row for row in rows]), sum(
            len(row) > most for row in rows
        )

    def _prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        return [self.frame[0] + ids for ids in self.plain_ids(texts)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    @cached_property
    def end(self) -> int:
        """The id of the token that ends a text."""
        for known in (self.tokenizer.eos_token_id, getattr(self.source.config, "eos_token_id", None)):
            if known is not None:
                return known[0] if isinstance(known, list) else known
        raise ModelError(f"{self.source.name} has no end-of-text token, so it could not stop. Choose another --model.")

    def stops(self, model: Model) -> list[int]:
        """The ids at which writing ends."""
        own = model.generation_config.eos_token_id
        return list(dict.fromkeys([*([own] if isinstance(own, int) else own or ()), self.end]))

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        own = np.flatnonzero(np.logical_not(encoded["special_tokens_mask"]))
        return (encoded["input_ids"][: own[0]], encoded["input_ids"][own[-1] + 1 :]) if len(own) else ([], [])

    def plain_ids(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for start, end in portions([(text,) for text in texts]):
            yield from self.tokenizer(list(texts[start:end]), add_special_tokens=False, verbose=False)["input_ids"]


def in_pieces(pieces: Sequence[Sequence[Any]]) -> tuple[list[Any], Rows]:
    """Each row's first piece, then all further ones; and the row of each."""
    further = [(row, piece) for row, parts in enumerate(pieces) for piece in parts[1:]]
    owners = np.array([*range(len(pieces)), *(row for row, _ in further)])
    return [*(parts[0] for parts in pieces), *(piece for _, piece in further)], owners


def report_cuts(limits: Limits, rows: int, cut: int, cut_targets: int = 0, idle: int = 0) -> None:
    """`idle` counts the rows with no target."""
    if cut:
        log.warning(
            f"{cut:,} of {rows:,} rows are longer than {limits.max_length} tokens and are truncated. "
            "To keep more, train with a higher --max-length."
        )
    if cut_targets:
        log.warning(
            f"{cut_targets:,} of {rows:,} targets are longer than {limits.max_target_length} tokens and are truncated. "
            "To keep more, raise --max-target-length."
        )
    if idle:
        log.warning(
            f"{idle:,} of {rows:,} rows are left with no target token, and take no part in the loss. "
            "They are empty, or their prompt alone fills --max-length."
        )
