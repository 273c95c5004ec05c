"""The rules in a base model's generation config that would forbid what it is being trained to generate."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import GenerationConfig

from snugfit.batching import Rows
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.errors import ModelError
from snugfit.models.hub import fetch, quietly
from snugfit.models.source import ModelSource
from snugfit.utils import rng as keys

_MOST_ROWS = 2000


@dataclass(frozen=True)
class _Target:
    """`ids` are all that the decoder reads and generates, and it generates those from `start` on."""

    source: list[int]
    ids: list[int]
    start: int

    def grams(self, size: int) -> list[tuple[int, ...]]:
        """Those that a generated token completes."""
        return _grams(self.ids[max(0, self.start - size + 1) :], size)

    def repeats(self, size: int) -> bool:
        own = self.grams(size)
        return len(set(own)) < len(own) or not set(own).isdisjoint(_grams(self.ids[: self.start], size))


_BREAKS: dict[str, Callable[[_Target, Any], bool]] = {
    "min_length": lambda target, least: len(target.ids) - 1 < least,
    "min_new_tokens": lambda target, least: len(target.ids) - target.start - 1 < least,
    "no_repeat_ngram_size": _Target.repeats,
    "encoder_no_repeat_ngram_size": lambda target, size: bool({*target.grams(size)} & {*_grams(target.source, size)}),
    "bad_words_ids": lambda target, words: any(tuple(word) in target.grams(len(word)) for word in words),
    "suppress_tokens": lambda target, ids: not set(ids).isdisjoint(target.ids[target.start :]),
    "begin_suppress_tokens": lambda target, ids: target.ids[target.start] in ids,
    "forced_bos_token_id": lambda target, first: target.start == 1 and target.ids[1] != first,
}


def broken_rules(config: Any, sequences: Sequences, rows: Rows) -> dict[str, Any]:
    """Those that a target breaks, with their values. Of many rows, it reads a sample and the shortest."""
    values = {name: getattr(config, name, None) for name in _BREAKS}
    rules = {name: value for name, value in values.items() if value or (name.endswith("_id") and value == 0)}
    if not rules:
        return {}
    shortest = rows[[sequences.counts[rows].argmin(), sequences.inputs.lengths[rows].argmin()]]
    targets = _targets(sequences.take(np.union1d(rows[keys.sample(len(rows), _MOST_ROWS, 0, keys.SAMPLE)], shortest)))
    return {name: value for name, value in rules.items() if any(_BREAKS[name](target, value) for target in targets)}


def generation_config(source: ModelSource) -> Any:
    """As the model will have it, but without its weights. An older model has the rules in its config.json."""
    if not source.folder.joinpath("generation_config.json").is_file() and not source.weight_bytes:
        with suppress(ModelError):
            fetch(source.pinned, GenerationConfig.from_pretrained)
    for name in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError, TypeError), quietly():
            return GenerationConfig.from_pretrained(source.folder, name, local_files_only=True)
    return GenerationConfig()


def _targets(batch: Sequences) -> list[_Target]:
    """One for each run of trained tokens, such as a turn."""
    found = []
    sources = [row.tolist() for row in batch.source.rows()] if batch.source else [[]] * len(batch.inputs.lengths)
    for source, inputs, targets in zip(sources, batch.inputs.rows(), batch.targets.rows(), strict=True):
        ids = [*inputs.tolist(), int(targets[-1])]
        edges = np.flatnonzero(np.diff(targets != NO_TARGET, prepend=False, append=False)) + 1
        found += [_Target(source, ids[:end], start) for start, end in edges.reshape(-1, 2).tolist()]
    return found


def _grams(ids: list[int], size: int) -> list[tuple[int, ...]]:
    return list(zip(*(ids[place:] for place in range(size)), strict=False))
