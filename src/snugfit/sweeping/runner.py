"""A sweep at work: its runs, one after another, until the deadline."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.config import Recipe
from snugfit.config.search_space import around
from snugfit.config.values import show_duration
from snugfit.data.formats.sources import Source
from snugfit.engine.loop import Diverged
from snugfit.engine.state import Callback, Step
from snugfit.errors import BudgetError, TrainingError
from snugfit.inference.run import Run
from snugfit.runs.folder import RunFolder
from snugfit.runs.ledger import BEST, Ledger, Trial
from snugfit.sweeping import advice
from snugfit.utils import files
from snugfit.utils.messages import showing_messages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepRunner:
    """`shared` are the keywords of every run that the ledger does not hold."""

    path: Path
    ledger: Ledger
    sources: dict[str, Source]
    shared: dict[str, Any]
    callbacks: Sequence[Callback]
    deadline: float
    train: Callable[..., Run]

    @property
    def recipe(self) -> Recipe:
        return Recipe(**self.ledger.recipe)

    @property
    def repeats(self) -> int:
        seeds, folds = self.ledger.limits["seeds"], self.ledger.limits["folds"]
        return (seeds or 1) * (folds or 1) if seeds or folds else 0

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, name: str, settings: dict[str, Any], *, tested: bool, callbacks: Sequence[Callback] = ()) -> Run:
        """Start the run of that name, or go on with it."""
        limit = {"stop_after": max(self.seconds_left, 1e-3)} if self.seconds_left < float("inf") else {}
        fixed = {"few_shot": False} | self.ledger.recipe | {"split_seed": self.recipe.data_seed}
        settings = fixed | self.shared | settings | limit
        sources: dict[str, Any] = self.sources | ({} if tested else {"test": None})
        run = self.train(
            **sources, out=self.path / name, resume=True, callbacks=[*self.callbacks, *callbacks], **settings
        )
        if run.finished:
            files.remove(RunFolder(run.path).checkpoints)
            self.ledger.metric = _recipe_of(run).metric
        return run

    def say(self, text: str, level: int = logging.INFO) -> None:
        with showing_messages(self.shared["quiet"]):
            log.log(level, text)

    def search(self, most: float) -> None:
        ledger = self.ledger
        while trial := self._next_trial(most):
            self.say(f"\n{trial.name}: {', '.join(f'{k} {v}' for k, v in trial.settings.items()) or 'the defaults'}")
            started = time.monotonic()
            self._try(trial)
            trial.seconds += round(time.monotonic() - started, 1)
            ledger.write(self.path)
            for loser in (other for other in ledger.trials if other is not ledger.best and other.state != "running"):
                for part in ("model", "adapter", "checkpoints"):
                    files.remove(self.path / loser.name / part)
            if trial.state == "running":
                break
        if ledger.best:
            self._crown(ledger.best)
        elif ledger.trials and ledger.trials[-1].state == "failed":
            raise TrainingError(f"Every trial failed. The last error was: {ledger.trials[-1].error}")

    def _next_trial(self, most: float) -> Trial | None:
        ledger, trials = self.ledger, self.ledger.trials
        if trials and trials[-1].state == "running":
            return trials[-1]
        if len(trials) >= most:
            return None
        if ledger.best and self.seconds_left < (needed := (1 + self.repeats) * ledger.best.seconds):
            self.say(
                f"\nThe search ends here: another trial and any repeats would need {show_duration(needed)}, "
                "which is more than is left of --time."
            )
            return None
        settings = advice.next_settings(ledger, self.recipe.seed, most) if ledger.search else {}
        if settings is None:
            return None
        trials.append(Trial(f"trial-{len(trials) + 1}", settings))
        ledger.write(self.path)
        return trials[-1]

    def _try(self, trial: Trial) -> None:
        ledger, should_stop, pruned = self.ledger, advice.pruner(self.ledger, trial), []

        def watch(step: Step) -> None:
            if step.eval and ledger.metric and step.step < step.steps:
                trial.curve = self._curve(trial)
                if should_stop():
                    pruned.append(step.step)
                    step.stop()

        try:
            run = self.run(trial.name, trial.settings, tested=False, callbacks=[watch])
        except (Diverged, BudgetError) as error:
            if not ledger.search:
                raise
            trial.state, trial.curve, trial.error = "failed", [], str(error)
            self.say(f"{trial.name} failed. {error}", logging.WARNING)
            return
        if run.finished:
            trial.state, trial.curve = "pruned" if pruned else "finished", self._curve(trial)
            scores, recipe = [score for _, score in trial.curve], _recipe_of(run)
            kept = max(scores, key=lambda score: ledger.sign * score) if recipe.keep_best else scores[-1]
            trial.score = run.metrics["eval"].get(str(ledger.metric), kept)
            if not ledger.search:
                ledger.search = around(recipe, ledger.recipe)
                trial.settings = {name: getattr(recipe, name) for name in ledger.search}

    def _curve(self, trial: Trial) -> list[tuple[int, float]]:
        with (self.path / trial.name / "log.jsonl").open() as file:
            lines = [json.loads(line) for line in file if '"eval"' in line]
        return [(round(100 * line["epoch"]), line["eval"][self.ledger.metric]) for line in lines]

    def _crown(self, best: Trial) -> None:
        """Only the winner meets the test file. Its copy in best/ shares the trial's files on disk."""
        ledger = self.ledger
        if ledger.chosen != best.name or not (self.path / BEST).exists():
            for name in (BEST, *ledger.repeats):
                files.remove(self.path / name)
            files.remove(aside := files.aside_of(self.path / BEST))
            aside.mkdir()
            for entry in (self.path / best.name).glob("[!.]*"):
                files.copy(entry, aside / entry.name, link=entry.is_dir())
            files.publish(aside, self.path / BEST)
            ledger.chosen, ledger.repeats, ledger.summary = best.name, [], {}
            ledger.write(self.path)
        if self.sources["test"] is not None:
            self.run(BEST, {}, tested=True)


def _recipe_of(run: Run) -> Recipe:
    record = RunFolder(run.path).record()
    assert record
    return record.recipe
