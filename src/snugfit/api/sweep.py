"""`snugfit.sweep`: many runs on one split, to find the best recipe or the spread of one."""

import json
import math
import time as clock
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from snugfit.api.training import Location, train
from snugfit.config import Recipe, flag, values
from snugfit.config.given import UserSettings, with_config
from snugfit.config.search_space import USUAL, Space, left_open, space_of
from snugfit.config.settings import parsed
from snugfit.config.typed import SweepSettings
from snugfit.data.formats.sources import Source, settled, short_name
from snugfit.data.splits import DatasetSplits
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.state import Callback
from snugfit.errors import FolderError, SettingsError, listing
from snugfit.inference.run import Run
from snugfit.runs.folder import RunFolder
from snugfit.runs.ledger import BEST, Ledger
from snugfit.runtime.devices import choose_device
from snugfit.training.splits import read_splits
from snugfit.training.start import RunStart
from snugfit.utils import files, launchers
from snugfit.utils.messages import showing_messages
from snugfit.utils.terminal import one_line

_USUAL_TRIALS = 12
_LIMITS = ("trials", "seeds", "folds")


@dataclass(frozen=True)
class Sweep:
    """What `sweep` returns. Print it for a table.

    Attributes:
        path: The sweep's folder.
        metric: The validation metric that ranks the trials.
        trials: A dict for each trial, with its `name`, `settings`, `state` and `score`.
        best: The best trial's `Run`. None if there was no search.
        settings: The best trial's values of the searched settings.
        summary: For `eval` and `test`, each metric's `mean`, `std` and number of `runs` over the seeds and folds.
        finished: False if the time ran out before the first trial or the last repeat ended.

    Example:
        ```python
        import snugfit

        model = "sentence-transformers/all-MiniLM-L6-v2"
        repeats = snugfit.sweep("support.csv", model=model, seeds=2, epochs=1, out="runs/seeds")
        print(repeats.summary["eval"]["accuracy"])
        ```
    """

    path: Path
    metric: str | None
    trials: list[dict[str, Any]]
    best: Run | None
    settings: dict[str, Any]
    summary: dict[str, dict[str, dict[str, float]]]
    finished: bool

    def __str__(self) -> str:
        lines = [f"{'':<10}{self.metric or '':>10}"] if self.trials else []
        for trial in self.trials:
            score = "" if trial["score"] is None else f"{trial['score']:.4f}"
            state = "best" if self.best and trial["settings"] == self.settings else trial["state"]
            lines.append(f"{trial['name']:<10}{score:>10}  {state:<9}{_as_flags(trial['settings'])}")
        for split, scores in self.summary.items():
            lines += ["", f"{split:<18}{'mean':>8}{'std':>9}{'runs':>6}"]
            for name, spread in scores.items():
                deviation = f"{spread['std']:.4f}" if spread["runs"] > 1 else "-"
                lines.append(f"{name:<18}{spread['mean']:>8.4f}{deviation:>9}{spread['runs']:>6}")
        return "\n".join(map(one_line, lines)).strip("\n")


def _as_flags(settings: dict[str, Any]) -> str:
    def one(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return flag(name if value else f"no_{name}")
        return f"{flag(name)} {value:g}" if isinstance(value, float) else f"{flag(name)} {value}"

    return " ".join(one(name, value) for name, value in settings.items() if value is not None)


def sweep(
    data: Source = None,
    *,
    eval: Source = None,
    test: Source = None,
    out: Location | None = None,
    config: Location | None = None,
    search: Mapping[str, Any] | Sequence[str] | None = None,
    trials: int | None = None,
    time: float | str | None = None,
    seeds: int | None = None,
    folds: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    **settings: Unpack[SweepSettings],
) -> Sweep:
    """Search for the best hyperparameters, or repeat a run over seeds and cross-validation folds, or both.

    With `seeds` or `folds`, the best settings are repeated after the search. If neither `search` nor `trials` is given
    with them, there is no search.

    Args:
        data: The training data, as in `train`. All trials share one validation split.
        eval: Validation data, on which trials are compared.
        test: Test data, which is scored for the best run and the repeats.
        out: The sweep's folder. By default it is named after the data, under `runs/`.
        config: A YAML, JSON or TOML file of settings. Arguments override it.
        search: For each setting to vary, a list of values or a `(low, high)` tuple. By default `lr`,
            `batch_size`, `epochs` and `warmup`, unless they are given.
        trials: The number of trials. By default 12, or as many as fit in `time`.
        time: A time limit for the whole sweep, in seconds or such as `"2h"`.
        seeds: Repeat with this many seeds.
        folds: Cross-validate with this many folds.
        resume: Continue the sweep in `out`. `trials` and `seeds` may be raised.
        overwrite: Replace an earlier sweep in `out`.
        callbacks: Functions that are called with a `Step` after every optimizer step of every run.
        quiet: Hide progress and information. Warnings are still shown.
        **settings: Any other field of `Recipe` or `Execution`, which all runs share.

    Returns:
        A `Sweep` with the trials, the best run and the spread of the repeats.

    Example:
        ```python
        import snugfit

        found = snugfit.sweep(
            "support.csv",
            model="sentence-transformers/all-MiniLM-L6-v2",
            search={"lr": (5e-5, 5e-4)},
            trials=2,
            epochs=1,
            out="runs/search",
        )
        print(found.settings, found.best.metrics["eval"]["macro_f1"])
        ```
    """
    if launchers.place() and settings.get("processes") != 1:
        raise SettingsError("A sweep cannot run under a launcher such as torchrun. Run it directly, with --processes.")
    began = clock.monotonic()
    own = {"data": data, "eval": eval, "test": test, "out": out, "search": search, "trials": trials, "time": time}
    arguments = with_config(config, {**own, "seeds": seeds, "folds": folds, **settings})
    data, eval, test, out = (arguments.pop(name) for name in ("data", "eval", "test", "out"))
    search, time = arguments.pop("search"), arguments.pop("time")
    limits = {name: parsed(name, values.whole(1 + (name == "folds")), arguments.pop(name)) for name in _LIMITS}
    given, space = UserSettings.of(arguments), space_of(search)
    seconds = parsed("time", values.duration, time) or given.execution.pop("stop_after", None)
    folder = RunFolder(out or Path("runs", f"{short_name(data)}-sweep"))
    with folder.claimed():
        earlier = _earlier(folder, resume, overwrite)
        ledger = _going_on(earlier, given, space, limits) if earlier and resume else _fresh(given, space, limits)
        sources = {"data": settled(data), "eval": settled(eval), "test": settled(test)}
        splits = _checked(ledger, given, sources)
        # These import torch, so they wait until the settings and the data have passed.
        from snugfit.sweeping.repeats import OUT_OF_FOLD, repeat
        from snugfit.sweeping.runner import SweepRunner

        if earlier and overwrite:
            for path in [*(folder.path / name for name in earlier.runs), *folder.path.glob(f"{OUT_OF_FOLD}*")]:
                files.remove(path)
        functions = {"metric": given.own_metric, "loss": given.own_loss, "reward": given.own_rewards}
        shared = {**given.execution, "quiet": quiet} | {name: own for name, own in functions.items() if own}
        sweep_runner = SweepRunner(
            folder.path, ledger, sources, shared, callbacks, began + (seconds or math.inf), train
        )
        ledger.write(folder.path)
        searches = bool(ledger.search or ledger.limits["trials"] or not sweep_runner.repeats)
        if searches:
            sweep_runner.search(ledger.limits["trials"] or (math.inf if seconds else _USUAL_TRIALS))
        finished = (not searches or ledger.best is not None) and repeat(sweep_runner, splits)
    best, winner = (Run(folder.path / BEST), ledger.best.settings) if ledger.best else (None, {})
    return Sweep(folder.path, ledger.metric, [*map(asdict, ledger.trials)], best, winner, ledger.summary, finished)


def _earlier(folder: RunFolder, resume: bool, overwrite: bool) -> Ledger | None:
    if resume and overwrite:
        raise SettingsError("--overwrite and --resume cannot be combined. Remove one of them.")
    earlier = Ledger.read(folder.path)
    if folder.entries() and not (earlier and (resume or overwrite)):
        advice = "Add --resume to continue that sweep, --overwrite to replace it, or choose" if earlier else "Choose"
        raise FolderError(
            f"{folder.path} is not empty: it holds {listing(folder.entries(), 4)}. {advice} another --out."
        )
    return earlier


def _fresh(given: UserSettings, space: Space, limits: dict[str, int | None]) -> Ledger:
    if both := sorted(space.keys() & given.recipe.keys()):
        raise SettingsError(f"{flag(both[0])} has a fixed value and is also in --search. Remove one of them.")
    if limits["folds"] and "fold" in given.recipe:
        raise SettingsError("--folds (every fold) and --fold (a single fold) cannot be combined. Remove one of them.")
    if not (space or left_open(given.recipe)) and (limits["trials"] or not (limits["seeds"] or limits["folds"])):
        raise SettingsError(
            f"There is nothing to search: {', '.join(map(flag, USUAL))} all have fixed values. "
            "Name the settings to vary with --search."
        )
    return Ledger(json.loads(json.dumps(given.recipe)), space, limits, {})


def _going_on(ledger: Ledger, given: UserSettings, space: Space, limits: dict[str, int | None]) -> Ledger:
    """What is not given again is as it was. There may be more trials and seeds."""
    before, now = (Recipe(**recipe) for recipe in (ledger.recipe, ledger.recipe | given.recipe))
    changes = [flag(name) for name in given.recipe if getattr(before, name) != getattr(now, name)]
    changes += ["--search"] * bool(space and space != ledger.search)
    changes += ["--folds"] * bool(limits["folds"] and ledger.limits["folds"] not in (None, limits["folds"]))
    if changes:
        raise FolderError(
            f"Cannot resume: the sweep was started with a different {', '.join(changes)}. "
            "Use the original value, or choose another --out."
        )
    ledger.limits |= {name: value for name, value in limits.items() if value}
    return ledger


def _checked(ledger: Ledger, given: UserSettings, sources: dict[str, Source]) -> DatasetSplits:
    """A mistake that would stop a later run stops the first."""
    first = {name: dimension.get("choices", [dimension.get("low")])[0] for name, dimension in ledger.search.items()}
    folds = {"fold": f"1/{ledger.limits['folds']}", "eval_size": None} if ledger.limits["folds"] else {}
    models = ledger.search.get("model", {}).get("choices", [ledger.recipe.get("model")])
    with showing_messages(quiet=True):
        for model in models:
            recipe: dict[str, Any] = {"few_shot": False} | ledger.recipe | first | folds | {"model": model}
            start = replace(RunStart.fresh(given), recipe=Recipe(**recipe))
            splits = read_splits(sources["data"], sources["eval"], sources["test"], start)
            from snugfit.training.run_spec import set_up

            set_up(
                start,
                splits,
                choose_device(start.execution.device),
                process_group=ProcessGroup(size=start.execution.processes or 1),
            )
    if not len(splits.eval_rows) or (folds and ledger.recipe.get("eval_size") == 0):
        raise SettingsError(
            "A sweep needs validation rows to compare runs, and there are none. Give --eval, or raise --eval-size."
        )
    if ledger.data not in ({}, splits.fingerprints):
        raise FolderError("Cannot resume: the data has changed. Use the original data, or choose another --out.")
    ledger.data = splits.fingerprints
    return splits
