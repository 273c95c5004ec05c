"""The rewards of GRPO: the user's functions with TRL's signature, a few that are built in, and reward models."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from snugfit.config import Execution
from snugfit.data.conversations import Conversation
from snugfit.data.examples import Examples
from snugfit.data.hashes import normalised
from snugfit.data.schema.names import TARGET_NAMES
from snugfit.data.table import to_text
from snugfit.errors import ModelError, SettingsError, SnugfitError, listing, shortened
from snugfit.inference.running import open_predictor
from snugfit.metrics import Array
from snugfit.metrics.extra import imported
from snugfit.tasks.alignment.schema import REWARD
from snugfit.tasks.alignment.scores import Rewarded

_FORM = "It must take completions and any of prompts and the columns as keywords, and return a number for each"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d(?:[\d,]*\d)?(?:\.\d+)?")
_MARKED = re.compile(r"\\boxed\{([^{}]*)\}|<answer>([^<]*)</answer>|####([^\n]*)")


@dataclass
class Samples:
    """Each answer with its row: the `conversations` that the model read, and `prompts` as the file has them."""

    conversations: list[str] = field(default_factory=list)
    prompts: list[Any] = field(default_factory=list)
    columns: list[dict[str, Any]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.texts)

    def add(self, rows: Examples, texts: Sequence[str], ids: Sequence[list[int]]) -> None:
        """Each row has equally many of these answers."""
        each = len(texts) // len(rows.texts)
        for (conversation,), (prompt, columns) in zip(rows.texts, rows.targets, strict=True):
            self.conversations += [conversation] * each
            self.prompts += [prompt] * each
            self.columns += [columns] * each
        self.texts += texts
        self.ids += ids

    def arguments(self) -> dict[str, Any]:
        """As in TRL, the answer to a list of turns is a list of turns. A function may change its copy."""
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(self.prompts, self.texts, strict=True)
        ]
        columns = {name: [own.get(name) for own in self.columns] for name in self.columns[0]}
        return deepcopy(columns | {"prompts": self.prompts, "completions": completions, "completion_ids": self.ids})

    def unrewarded(self) -> Rewarded:
        return Rewarded(self.texts, np.array([*map(len, self.ids)]), self.columns, None, {})


Scoring = Callable[[Samples, Any], Any]
"""Takes the samples and TRL's `trainer_state`."""


def is_function(name: str) -> bool:
    return bool(re.fullmatch(r"\w+\(\)", name))


@dataclass(frozen=True)
class Rewards:
    scorings: dict[str, Scoring]
    weights: Array

    @classmethod
    def of(
        cls, names: Sequence[str], given: Sequence[object], weights: Sequence[float] | None, execution: Execution
    ) -> "Rewards":
        """`names` are those that a run stores, and `given` what the user gave for them, if anything."""
        found: dict[str, Scoring] = {}
        for name, own in zip(names, given or names, strict=True):
            short, scoring = _resolved(name, own, execution)
            found[f"{short}_{len(found) + 1}" if short in found else short] = scoring
        return cls(found, np.array(weights or [1.0] * len(names)))

    def rewarded(self, samples: Samples, state: Any = None) -> Rewarded:
        """A reward of None does not apply to that answer. One to which none applies has a total of NaN."""
        state = state or SimpleNamespace(global_step=0, max_steps=0)
        parts = {name: _checked(name, scoring, samples, state) for name, scoring in self.scorings.items()}
        table = np.stack([*parts.values()], 1)
        totals = np.where(np.isnan(table).all(1), np.nan, np.nan_to_num(table) @ self.weights)
        return Rewarded(samples.texts, np.array([*map(len, samples.ids)]), samples.columns, totals, parts)


def _checked(name: str, scoring: Scoring, samples: Samples, state: Any) -> Array:
    try:
        found = list(scoring(samples, state))
        values = np.array([np.nan if value is None else float(value) for value in found])
    except SnugfitError:
        raise
    except Exception as error:
        raise SettingsError(f"The reward {name} failed ({type(error).__name__}: {error}). {_FORM}.") from error
    if len(values) != len(samples):
        raise SettingsError(f"The reward {name} returned {len(values)} values for {len(samples)} answers. {_FORM}.")
    for value, given, text in zip(values, found, samples.texts, strict=True):
        if given is not None and not np.isfinite(value):
            raise SettingsError(
                f"The reward {name} returned {value} for the answer {shortened(text)!r}. Make it return a finite "
                "number, or None where it does not apply."
            )
    return values


def _resolved(name: str, own: object, execution: Execution) -> tuple[str, Scoring]:
    kind, _, argument = name.partition("=")
    if is_function(name):
        if own == name:
            raise SettingsError(f"A run does not store its reward {name}. Give every --reward again.")
        return name[:-2], partial(call, own if callable(own) else imported(str(own), REWARD))
    if kind == "exact":
        return kind, partial(_exact, argument)
    if name == "json":
        return name, lambda samples, _: [*map(_is_json, samples.texts)]
    if kind == "regex":
        try:
            pattern = re.compile(argument, re.DOTALL)
        except re.error as error:
            raise SettingsError(f"The reward {name!r} is not a regular expression ({error}). Correct it.") from None
        return kind, lambda samples, _: [bool(pattern.fullmatch(text)) for text in samples.texts]
    return re.sub(r"\W+", "_", Path(name).name), _of_model(name, execution)


def call(function: Callable[..., Any], samples: Samples, state: Any, **more: Any) -> Any:
    """A function with no **kwargs gets only the arguments that it names."""
    given, taken = samples.arguments() | {"trainer_state": state} | more, inspect.signature(function).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in taken.values()):
        given = {name: value for name, value in given.items() if name in taken}
    if not inspect.iscoroutine(found := function(**given)):
        return found
    with ThreadPoolExecutor(1) as pool:  # A notebook's own thread has an event loop already.
        return pool.submit(asyncio.run, found).result()


def _of_model(name: str, execution: Execution) -> Scoring:
    try:
        predictor = open_predictor(name, execution)
    except ModelError as error:
        raise SettingsError(
            f"The reward {name!r} is not FILE.py:FUNCTION, exact, regex=PATTERN or json, nor a model: {error}"
        ) from None
    if predictor.schema.task != REWARD:
        raise SettingsError(
            f"{name} is a {predictor.schema.task} model. Give a run that was trained with --task reward."
        )

    def scoring(samples: Samples, _: Any) -> list[float]:
        answered = [
            [*Conversation.from_text(prompt).turns, {"role": "assistant", "content": text}]
            for prompt, text in zip(samples.conversations, samples.texts, strict=True)
        ]
        return [found["score"] for found in predictor.predict_texts(answered, None)]

    return scoring


def _is_json(text: str) -> bool:
    """An object or an array, with nothing around it."""
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _exact(column: str, samples: Samples, _: Any) -> list[bool]:
    names = [*samples.columns[0]]
    usual = [name for stem in TARGET_NAMES for name in names if name.lower() == stem] or names * (len(names) == 1)
    if (column := column or next(iter(usual), "")) not in names:
        raise SettingsError(
            f"The reward exact needs a column of right answers, and the others are {listing(names) or 'none'}. "
            "Name it with --reward exact=COLUMN."
        )
    return [is_exact(text, to_text(own[column])) for text, own in zip(samples.texts, samples.columns, strict=True)]


def is_exact(text: str, reference: str) -> bool:
    """Each side's final answer is its last marked one, or else all of it. A number is held against the last number."""
    found, wanted = (
        next(filter(None, _MARKED.findall(one)[-1]), "") if _MARKED.search(one) else one for one in (text, reference)
    )
    if _NUMBER.fullmatch(wanted.strip()):
        numbers = [float(number.replace(",", "")) for number in (wanted, *_NUMBER.findall(found)[-1:])]
        return numbers[1:] == numbers[:1]
    return normalised(found).rstrip(".") == normalised(wanted).rstrip(".")
