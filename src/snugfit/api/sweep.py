"""`snugfit.sweep`: many runs on one split, to find the best recipe or the spread of one."""

import json
import math
import time as clock
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from snugfit.api.training import train
from snugfit.config import Execution, Recipe, flag, values
from snugfit.config.given import UserSettings, with_config
from snugfit.config.search_space import USUAL, Space, left_open, space_of
from snugfit.config.settings import parsed
from snugfit.data.formats.sources import Source, settled, short_name
from snugfit.data.splits import DatasetSplits
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.state import Callback
from snugfit.errors import FolderError, SettingsError, listing
from snugfit.inference.run import Run
from snugfit.runs.folder import RunFolder
from snugfit.runs.ledger import BEST, Ledger
from snugfit.runtime.devices import choose_device
from snugfit.sweeping.repeats import OUT_OF_FOLD, repeat
from snugfit.sweeping.runner import SweepRunner
from snugfit.training.pipeline import Location
from snugfit.training.run_spec import set_up
from snugfit.training.splits import read_splits
from snugfit.training.start import RunStart
from snugfit.utils import files, launchers
from snugfit.utils.messages import showing_messages
from snugfit.utils.terminal import one_line

_USUAL_TRIALS = 12
_LIMITS = ("trials", "seeds", "folds")


@dataclass(frozen=True)
class Sweep:
    """`best` is the winning run and `settings` what it was given, if there was a search.

    `summary` has the `mean`, `std` and `runs` of each score of the repeats, under `eval` and `test`.
    `finished` is false if the time ran out before a first trial or the last repeat.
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
            lines += [f"{name:<18}{s['mean']:>8.4f}{s['std']:>9.4f}{s['runs']:>6}" for name, s in scores.items()]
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
    **settings: Any,
) -> Sweep:
    """Search for the best settings, then repeat them over `seeds` and `folds`. With only those two, just repeat.

    `search` maps a setting to a list of values or a (low, high) tuple. `time` limits it all. The rest is as in `train`.
    """
    if launchers.place() and settings.get("processes") != 1:
        raise SettingsError("A sweep starts its own processes. Run it without a launcher, with --processes.")
    began = clock.monotonic()
    own = {"data": data, "eval": eval, "test": test, "out": out, "search": search, "trials": trials, "time": time}
    settings = with_config(config, own | {"seeds": seeds, "folds": folds} | settings)
    data, eval, test, out = (settings.pop(name) for name in ("data", "eval", "test", "out"))
    search, time = settings.pop("search"), settings.pop("time")
    limits = {name: parsed(name, values.whole(1 + (name == "folds")), settings.pop(name)) for name in _LIMITS}
    given, space = UserSettings.of(settings), space_of(search)
    seconds = parsed("time", values.duration, time) or given.execution.pop("stop_after", None)
    folder = RunFolder(out or Path("runs", f"{short_name(data)}-sweep"))
    with folder.claimed():
        earlier = _earlier(folder, resume, overwrite)
        ledger = _going_on(earlier, given, space, limits) if earlier and resume else _fresh(given, space, limits)
        sources = {"data": settled(data), "eval": settled(eval), "test": settled(test)}
        splits = _checked(ledger, given, sources)
        if earlier and overwrite:
            for path in [*(folder.path / name for name in earlier.runs), *folder.path.glob(f"{OUT_OF_FOLD}*")]:
                files.remove(path)
        shared = {**given.execution, "quiet": quiet} | ({"metric": given.own_metric} if given.own_metric else {})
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
        raise SettingsError("--overwrite starts afresh and --resume goes on. Give one of the two.")
    earlier = Ledger.read(folder.path)
    if folder.entries() and not (earlier and (resume or overwrite)):
        advice = "Add --resume to go on with that sweep, --overwrite to replace it, or choose" if earlier else "Choose"
        raise FolderError(
            f"{folder.path} is not empty: it holds {listing(folder.entries(), 4)}. {advice} another --out."
        )
    return earlier


def _fresh(given: UserSettings, space: Space, limits: dict[str, int | None]) -> Ledger:
    if both := sorted(space.keys() & given.recipe.keys()):
        raise SettingsError(f"{flag(both[0])} is both given and searched. Leave out one of the two.")
    if limits["folds"] and "fold" in given.recipe:
        raise SettingsError("--folds runs every fold, and --fold one. Give one of the two.")
    if not (space or left_open(given.recipe)) and (limits["trials"] or not (limits["seeds"] or limits["folds"])):
        raise SettingsError(f"{', '.join(map(flag, USUAL))} are all given. Name what to vary with --search.")
    return Ledger(json.loads(json.dumps(given.recipe)), space, limits, {})


def _going_on(ledger: Ledger, given: UserSettings, space: Space, limits: dict[str, int | None]) -> Ledger:
    """What is not given again is as it was. There may be more trials and seeds."""
    before, now = (Recipe(**recipe) for recipe in (ledger.recipe, ledger.recipe | given.recipe))
    changes = [flag(name) for name in given.recipe if getattr(before, name) != getattr(now, name)]
    changes += ["--search"] * bool(space and space != ledger.search)
    changes += ["--folds"] * bool(limits["folds"] and ledger.limits["folds"] not in (None, limits["folds"]))
    if changes:
        raise FolderError(f"Cannot resume with another {', '.join(changes)}. Give the old value, or another --out.")
    ledger.limits |= {name: value for name, value in limits.items() if value}
    return ledger


def _checked(ledger: Ledger, given: UserSettings, sources: dict[str, Source]) -> DatasetSplits:
    """A mistake that would stop a later run stops the first."""
    first = {name: dimension.get("choices", [dimension.get("low")])[0] for name, dimension in ledger.search.items()}
    folds = {"fold": f"1/{ledger.limits['folds']}", "eval_size": None} if ledger.limits["folds"] else {}
    models = ledger.search.get("model", {}).get("choices", [ledger.recipe.get("model")])
    with showing_messages(quiet=True):
        for model in models:
            recipe: dict[str, Any] = ledger.recipe | first | folds | {"model": model}
            start = RunStart(Recipe(**recipe), Execution(**given.execution), own_metric=given.own_metric)
            splits = read_splits(sources["data"], sources["eval"], sources["test"], start)
            set_up(
                start,
                splits,
                choose_device(start.execution.device),
                process_group=ProcessGroup(size=start.execution.processes or 1),
            )
    if not len(splits.eval_rows) or (folds and ledger.recipe.get("eval_size") == 0):
        raise SettingsError("A sweep compares runs on validation rows. Give --eval, or raise --eval-size.")
    if ledger.data not in ({}, splits.fingerprints):
        raise FolderError("Cannot resume: the data has changed. Give the same data, or another --out.")
    ledger.data = splits.fingerprints
    return splits
