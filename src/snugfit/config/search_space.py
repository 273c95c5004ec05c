"""The settings that a sweep varies, each over a list of values or a range."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from snugfit.config import Recipe, flag
from snugfit.config.given import RECIPE, UserSettings
from snugfit.errors import SettingsError

Space = dict[str, dict[str, Any]]
"""For each setting, its `choices`, or its `low` and `high`."""
# These decide the rows that are scored, or the score, so trials that differed in them could not be compared.
_FIXED = {"task", "text", "label", "label_names", "prompt", "header", "encoding", "sample", "shuffle_buffer"}
_FIXED |= {"eval_size", "split_by", "fold", "split_seed", "metric", "eval_cap", "few_shot"}
USUAL = ("lr", "batch_size", "epochs", "warmup")


def space_of(given: Mapping[str, Any] | Sequence[str] | str | None) -> Space:
    """From texts such as `lr=1e-5..1e-3` or `model=a,b`; or a dict of such texts, lists, or (low, high) tuples."""
    if not isinstance(given, Mapping):
        texts = [given] if isinstance(given, str) else given or ()
        given = {name: values for name, _, values in (str(text).partition("=") for text in texts)}
    named = {name.strip().lstrip("-").replace("-", "_"): values for name, values in given.items()}
    UserSettings.of(dict.fromkeys(named), RECIPE)
    return {name: _dimension(name, values) for name, values in named.items()}


def _dimension(name: str, values: Any) -> dict[str, Any]:
    if name == "time":
        raise SettingsError("--time limits the whole sweep, so it cannot be searched. Search epochs or max-steps.")
    if name in _FIXED:
        raise SettingsError(
            f"{flag(name)} decides what is scored, so it must be the same in every trial. Take it out of --search."
        )
    if isinstance(values, str):
        parts = [part.strip() for part in values.split(",") if part.strip()]
        values = tuple(values.split("..")) if ".." in values and name != "model" else parts
    if not (isinstance(values, list | tuple) and values):
        raise SettingsError(f"--search has no values for {name}. Write it as lr=1e-5..1e-3 or batch-size=16,32.")
    words = {"true": True, "false": False, "none": None}
    read: list[Any] = [words.get(value.lower(), value) if isinstance(value, str) else value for value in values]
    parsed = [asdict(Recipe(**{name: value}))[name] for value in read]
    if any(isinstance(value, tuple | dict) for value in parsed):
        raise SettingsError(f"--search takes numbers, names and switches, and {name} is a list. Give it as a flag.")
    if isinstance(values, list) or len(values) != 2 or isinstance(parsed[0], bool):
        return {"choices": list(dict.fromkeys(parsed))}
    if not (all(isinstance(value, int | float) for value in parsed) and parsed[0] < parsed[1]):
        raise SettingsError(f"The range of {name} needs two numbers, the lower first. For choices, give a list.")
    return {"low": parsed[0], "high": parsed[1]}


def around(recipe: Recipe, fixed: Mapping[str, Any]) -> Space:
    """For a sweep that is given no space. `recipe` is the settled one of its first trial."""
    lr, batch, epochs = recipe.lr or 0, recipe.batch_size or 1, recipe.epochs or 0
    space: Space = {
        "lr": {"low": lr / 3, "high": lr * 4},
        "batch_size": {"choices": sorted({max(1, batch // 2), batch, 2 * batch})},
        "epochs": {"choices": sorted({float(math.ceil(epochs * share)) for share in (2 / 3, 5 / 3)} | {epochs})},
        "warmup": {"choices": sorted({0.0, recipe.warmup})},
    }
    # A trial that is given its rate would lose these defaults.
    defaults = {"head_factor": recipe.head_factor, "fit_head": recipe.fit_head}
    kept = {name: {"choices": [value]} for name, value in defaults.items() if value and name not in fixed}
    return {name: space[name] for name in left_open(fixed)} | kept


def left_open(fixed: Mapping[str, Any]) -> list[str]:
    return [name for name in USUAL if name not in fixed and not (name == "epochs" and "max_steps" in fixed)]


def size_of(space: Space) -> float:
    return math.prod(len(dimension["choices"]) if "choices" in dimension else math.inf for dimension in space.values())


def grid(space: Space) -> Iterator[dict[str, Any]]:
    """Of a space that has no range."""
    for values in itertools.product(*(dimension["choices"] for dimension in space.values())):
        yield dict(zip(space, values, strict=True))
