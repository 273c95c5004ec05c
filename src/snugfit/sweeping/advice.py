"""Optuna's choice of the next trial, and of when to give one up.

Its study is rebuilt from the ledger each time, so a resumed sweep chooses as an unbroken one would.
"""

import warnings
from collections.abc import Callable
from typing import Any

import optuna

from snugfit.config.search_space import grid, size_of
from snugfit.runs.ledger import Ledger, Trial

_RANDOM_TRIALS, _TRIALS_BEFORE_PRUNING, _DRAWS = 4, 2, 30


def next_settings(ledger: Ledger, seed: int, most: float) -> dict[str, Any] | None:
    """None once all have been tried. A space that `most` trials can cover is gone through in order."""
    tried = [trial.settings for trial in ledger.trials]
    has_range = any("low" in dimension for dimension in ledger.search.values())
    if has_range or size_of(ledger.search) > most:
        for rng_key in range(_DRAWS):
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS if rng_key < _DRAWS / 2 else 2**31,
                seed=(seed + _DRAWS * len(tried) + rng_key) % 2**32,
            )
            drawn = _study(ledger, sampler).ask(_distributions(ledger)).params
            if (settings := {name: _rounded(ledger.search[name], value) for name, value in drawn.items()}) not in tried:
                return settings
    return None if has_range else next((settings for settings in grid(ledger.search) if settings not in tried), None)


def pruner(ledger: Ledger, trial: Trial) -> Callable[[], bool]:
    """Returns whether the trial's curve is under the median of the finished ones', at its latest point."""

    def should_stop() -> bool:
        asked = _study(ledger, optuna.samplers.RandomSampler()).ask()
        for place, score in dict(trial.curve).items():
            asked.report(ledger.sign * score, place)
        return asked.should_prune()

    return should_stop


def _rounded(dimension: dict[str, Any], value: Any) -> Any:
    """So that it can be typed."""
    if "low" in dimension and isinstance(value, float):
        return min(max(float(f"{value:.2g}"), dimension["low"]), dimension["high"])
    return value


def _study(ledger: Ledger, sampler: Any) -> Any:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    median = optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_PRUNING)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=median)
    optuna.logging.set_verbosity(level)
    # To the sampler, a pruned trial with no curve is the worst kind.
    states = {"finished": "COMPLETE", "pruned": "PRUNED", "failed": "PRUNED"}
    for trial in (trial for trial in ledger.trials if trial.state in states):
        with warnings.catch_warnings(action="ignore"):
            past = optuna.trial.create_trial(
                state=optuna.trial.TrialState[states[trial.state]],
                value=None if trial.score is None else ledger.sign * trial.score,
                params=trial.settings,
                distributions={name: one for name, one in _distributions(ledger).items() if name in trial.settings},
                intermediate_values={place: ledger.sign * score for place, score in trial.curve},
            )
        study.add_trial(past)
    return study


def _distributions(ledger: Ledger) -> dict[str, Any]:
    kinds = optuna.distributions

    def of(choices: list[Any] | None = None, low: float = 0, high: float = 0) -> Any:
        kind = kinds.IntDistribution if isinstance(low, int) else kinds.FloatDistribution
        return kinds.CategoricalDistribution(choices) if choices else kind(low, high, log=0 < 5 * low <= high)

    return {name: of(**dimension) for name, dimension in ledger.search.items()}
