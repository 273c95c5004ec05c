"""The settings that a user gave, from keywords or a config file, told apart from the defaults."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit.config import trainer_config, values
from snugfit.config.settings import Execution, Generation, Recipe, parsed
from snugfit.errors import SettingsError, did_you_mean, listing
from snugfit.utils import launchers

RECIPE = tuple(setting.name for setting in fields(Recipe))
EXECUTION = tuple(setting.name for setting in fields(Execution))
GENERATION = tuple(setting.name for setting in fields(Generation))
_TRAINER_NAMES = trainer_config.SAME | {
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
    "lr_scheduler_type": "schedule",
    "num_beams": "beams",
}


@dataclass(frozen=True)
class UserSettings:
    """Checked values, by the kind that they belong to. `own_metric` and `own_loss` are the user's functions, or where
    to find them. `own_rewards` are all the rewards as they were given."""

    recipe: dict[str, Any]
    execution: dict[str, Any]
    own_metric: object = None
    own_loss: object = None
    own_rewards: tuple[object, ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any], allowed: Collection[str] = RECIPE + EXECUTION) -> "UserSettings":
        _require_known(settings, allowed)
        metric, own_metric = named_function(settings.get("metric"), "own_metric")
        loss, own_loss = named_function(settings.get("loss"), "own_loss")
        rewards = listed_rewards(settings.get("reward"))
        settings = {**settings, "metric": metric, "loss": loss, "reward": [*map(reward_name, rewards)] or None}

        def checked(kind: type, names: Collection[str]) -> dict[str, Any]:
            chosen = {name: value for name, value in settings.items() if name in names and value is not None}
            parsed = kind(**chosen)
            return {name: getattr(parsed, name) for name in chosen}

        return cls(checked(Recipe, RECIPE), checked(Execution, EXECUTION), own_metric, own_loss, rewards)


def named_function(given: Any, nameless: str) -> tuple[Any, object]:
    """Its name, and what was given if that is the user's own. A run stores only the name, so it can run no code."""
    if callable(given):
        name = getattr(getattr(given, "func", given), "__name__", "")
        return name if name.isidentifier() else nameless, given
    return (given.rpartition(":")[2], given) if isinstance(given, str) and ":" in given else (given, None)


def listed_rewards(given: Any) -> tuple[object, ...]:
    return () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)


def reward_name(given: Any) -> Any:
    """What a run stores. A function becomes NAME(), which no built-in reward is called."""
    is_function = callable(given) or (isinstance(given, str) and re.fullmatch(r"(?!regex=).+:\w+", given))
    return f"{named_function(given, 'own_reward')[0]}()" if is_function else given


def generation_of(settings: Mapping[str, Any]) -> Generation | None:
    """None if none was given."""
    _require_known(settings, GENERATION)
    return Generation(**settings) if any(value is not None for value in settings.values()) else None


def _require_known(settings: Mapping[str, Any], allowed: Collection[str]) -> None:
    for name in settings:
        if name not in allowed:
            hint = did_you_mean(_TRAINER_NAMES.get(name, name), allowed)
            raise SettingsError(f"Unknown setting {name!r}.{hint} The settings are {listing(allowed, 99)}.")


def with_config(path: str | PathLike[str] | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from a YAML, JSON or TOML file, under those given directly. If those have a `data`, it must be named."""
    stored = {} if path is None else _read_config(Path(path).expanduser())
    if trainer_config.is_trainers(stored, RECIPE + EXECUTION):
        place = launchers.place()
        given = parsed("processes", values.whole(1), settings.get("processes") or stored.get("processes"))
        stored = trainer_config.translated(stored, RECIPE + EXECUTION, given or (place.size if place else 1))
    if isinstance(names := stored.get("data"), list) and all(isinstance(name, str) for name in names):
        stored["data"] = list(map(Path, names))
    found = stored | {name: value for name, value in settings.items() if value is not None or name not in stored}
    if "data" in settings and found["data"] is None:
        raise SettingsError(
            "No data is given. Name it as the first argument, or as 'data' in the file given to --config."
        )
    return found


def _read_config(path: Path) -> dict[str, Any]:
    # Imported here, since --help waits for this file's imports.
    import tomllib

    import yaml

    parse: Any = {".toml": tomllib.loads, ".json": json.loads}.get(path.suffix.lower(), yaml.safe_load)
    try:
        content = parse(path.read_text(encoding="utf-8-sig")) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read the config file {path}: {error}. Give a YAML, JSON or TOML file.") from None
    if not isinstance(content, dict):
        raise SettingsError(f"{path} holds no settings. Write one per line, such as 'batch_size: 32'.")
    return {str(name).replace("-", "_"): value for name, value in content.items()}
