"""`evaluate --require`: scores that a model must reach."""

import math
import re
from collections.abc import Iterable

from snugfit.errors import SettingsError, did_you_mean, listing
from snugfit.tasks.registry import MINIMISE, direction_of


def requirements(given: Iterable[str]) -> list[tuple[str, float]]:
    found = []
    for text in given:
        name, _, value = text.rpartition("=")
        try:
            limit = float(value)
        except ValueError:
            limit = math.nan
        if not (name.strip() and math.isfinite(limit)):
            raise SettingsError(f"--require cannot be {text!r}. Give a score's name and a number, as macro_f1=0.9.")
        found.append((name.strip(), limit))
    return found


def unmet(required: list[tuple[str, float]], scores: dict[str, float]) -> list[str]:
    """A sentence for each. An error or a loss must stay at or under its number."""
    from snugfit.metrics import names_in, slices

    failures = []
    for name, limit in required:
        if name not in scores:
            raise SettingsError(
                f"--require names {name!r}, which is not among the scores.{did_you_mean(name, scores)} Give one of "
                f"{listing(names_in(scores))}, or any other key that --json prints."
            )
        metric = name.rpartition("/")[2] if slices.is_slice(name) else name.partition("/")[0]
        is_error = direction_of(re.sub("_(low|high)$", "", metric)) == MINIMISE
        if not (scores[name] <= limit if is_error else scores[name] >= limit):
            failures.append(
                f"{name} is {scores[name]:.6g}, and must be at {'most' if is_error else 'least'} {limit:g}."
            )
    return failures
