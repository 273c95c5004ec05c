"""How a run begins: afresh, from a checkpoint, or as a new stage of a finished one."""

from __future__ import annotations

import logging
import time
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugfit.config import Execution, Recipe, flag
from snugfit.config.given import UserSettings
from snugfit.errors import FolderError, SettingsError, listing, plural
from snugfit.models import hub
from snugfit.planning.planner import MemoryPlan, Planner
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import Record
from snugfit.runtime import host
from snugfit.runtime.devices import device_named
from snugfit.utils.rng import VERSIONS

if TYPE_CHECKING:
    from snugfit.engine.checkpoints import Found


log = logging.getLogger(__name__)
_MICROBATCH = ("micro_tokens", "recompute", "offload")
_PARTS = {"weights": "other weights", "corpus": "another corpus"}
_AFRESH = "To start over, use --overwrite or another --out."


@dataclass(frozen=True)
class RunStart:
    """`previous` is the record of the run that this one goes on with."""

    recipe: Recipe
    execution: Execution
    previous: Record | None = None
    checkpoint: Found | None = None
    keeps_microbatch: bool = False
    own_metric: object = None
    own_loss: object = None
    own_rewards: tuple[object, ...] = ()
    began: float = field(default_factory=time.monotonic)

    @classmethod
    def fresh(cls, given: UserSettings) -> RunStart:
        recipe, execution = Recipe(**given.recipe), Execution(**given.execution)
        return cls(recipe, execution, None, None, False, given.own_metric, given.own_loss, given.own_rewards)

    @property
    def first_step(self) -> int:
        """Where the present stage's schedule starts. A few-shot run starts over, since its folds must."""
        if self.previous is None or self.previous.recipe.few_shot:
            return 0
        return self.previous.steps if self.previous.status == "finished" else self.previous.first_step

    def pinned(self, model: str) -> str:
        """A run goes on with the commit that it started from. Before that was recorded, it took the cached one."""
        if not (self.previous and model == self.previous.recipe.model):
            return model
        return hub.at_commit(model, self.previous.base_commit or hub.cached_commit(model))

    def has_nothing_to_do(self, steps: int) -> bool:
        if not (self.previous and self.previous.status == "finished"):
            return False
        same_length = (self.recipe.epochs, self.recipe.max_steps) == _length(self.previous.recipe)
        if steps < self.first_step and not same_length:
            raise SettingsError(
                f"The run has already trained for {plural(self.first_step, 'step')}, and these settings ask for only "
                f"{steps}. {_AFRESH}"
            )
        if same_length or steps == self.first_step:
            log.info("The run is already finished. To train it further, raise --epochs.")
            return True
        if self.recipe.few_shot:
            log.info("A few-shot run cannot be continued, so it is trained again for the new length.")
            return False
        log.info(
            f"Training the saved model further: steps {self.first_step + 1} to {steps}, with a new learning rate "
            "schedule."
        )
        return False

    def require_same_data(self, data: dict[str, Any]) -> None:
        for split, before in self.previous.data.items() if self.previous else ():
            if data[split] != before:
                then, now = (plural(known["rows"], "row") if known else "no file" for known in (before, data[split]))
                change = f"{then} then, {now} now" if then != now else f"still {now}, with other texts or labels"
                if before and data[split] and before["sha256"] == data[split]["sha256"]:
                    change = next((words for part, words in _PARTS.items() if part in before), change)
                name = "validation" if split == "evaluation" else split
                raise FolderError(
                    f"Cannot resume: the {name} data has changed ({change}). Give the same data. {_AFRESH}"
                )

    def choose_memory_plan(self, planner: Planner) -> MemoryPlan:
        """A resume keeps its micro-batch, and so its bits, unless the kernel killed it or this machine has no room."""
        if self.previous and self.keeps_microbatch:
            killed = self.previous.status == "running" and host.killed_since(self.previous.oom_kills)
            stored = {name: getattr(self.previous.execution, name) for name in _MICROBATCH}
            if memory_plan := planner.resume(replace(self.execution, **stored), lower=killed):
                return memory_plan
        return planner.memory_plan(self.execution)


def begin(
    folder: RunFolder, given: UserSettings, resume: bool, resume_from: str | PathLike[str] | None, overwrite: bool
) -> RunStart:
    if overwrite and (resume or resume_from):
        raise SettingsError("--overwrite starts a run over and --resume continues it. Give only one of them.")
    if resume_from and not folder.record():
        RunFolder(resume_from).require_record("Give --resume-from the folder of a snugfit run.")
        folder.refuse_foreign_entries(adapter=RunFolder(resume_from).current("adapter").exists())
        folder.copy_from(RunFolder(resume_from))
    if resume or resume_from:
        from snugfit.engine.checkpoints import Checkpoints

        previous, checkpoint = folder.record(), None
        if previous is None or previous.status != "finished":
            checkpoint = Checkpoints(folder.checkpoints).newest()
        elif damage := folder.damage():
            checkpoint = _to_rebuild_from(folder, previous, damage)
            previous = None
        if previous is None and checkpoint:
            previous = Record.from_json(checkpoint.run, checkpoint.path)
        if previous:
            return _going_on(given, previous, checkpoint)
        folder.refuse_damaged_record()
    if folder.entries() and not overwrite:
        advice = "Add --resume to continue the run in it, --overwrite" if folder.record() else "Add --overwrite"
        raise FolderError(
            f"{folder.path} is not empty: it holds {listing(folder.entries(), 4)}. "
            f"{advice} to replace only what snugfit wrote there, or choose another --out."
        )
    folder.refuse_foreign_entries(adapter=given.recipe.get("lora", False))
    return RunStart.fresh(given)


def _to_rebuild_from(folder: RunFolder, finished: Record, damage: str) -> Found:
    """A later stage started from the saved model, so its checkpoint alone is not enough."""
    from snugfit.engine.checkpoints import Checkpoints

    checkpoint = None if finished.first_step else Checkpoints(folder.checkpoints).newest()
    if not checkpoint:
        raise FolderError(
            f"{damage}, and no checkpoint can rebuild it. If the run folder is a copy, copy it again. {_AFRESH}"
        )
    log.warning(f"{damage}, so the model is trained again from the checkpoint of step {checkpoint.state.step}.")
    return checkpoint


def _going_on(given: UserSettings, previous: Record, checkpoint: Found | None) -> RunStart:
    """What is not given again is as it was."""
    if checkpoint and (
        other := [name for name, number in previous.key_versions.items() if VERSIONS.get(name) != number]
    ):
        raise FolderError(
            f"Cannot resume: this version of snugfit draws the random numbers for {listing(other)} differently, so "
            f"the result would change. Install the version that started the run. {_AFRESH}"
        )
    asked = {name: value for name, value in given.recipe.items() if previous.replaced.get(name) != value}
    # These can be spelt another way. The columns, and a folder's weights, are compared once they are read.
    free = {"text", "label"} | ({"model"} if _may_be_same_model(asked.get("model"), previous, checkpoint) else set())
    if previous.status == "finished" and asked.keys() & {"epochs", "max_steps"}:
        free |= {"epochs", "max_steps"}
        asked = {"epochs": None, "max_steps": None} | asked
    stored = asdict(previous.recipe)
    if changes := [name for name in asked if name not in free and asked[name] != stored[name]]:
        named = "; ".join(f"{flag(name)} was {stored[name]} and is now {asked[name]}" for name in changes)
        raise FolderError(
            f"Cannot resume with different settings: {named}. Give the old value, or leave the option out. {_AFRESH}"
        )
    before = asdict(previous.execution)
    execution: dict[str, Any] = before | dict.fromkeys([*_MICROBATCH, "stop_after"]) | given.execution
    if given.execution.get("processes") == 1 and "shard" not in given.execution:
        execution["shard"] = None
    if "device" not in given.execution and not device_named(before["device"]).present:
        execution["device"] = None
    same = all(
        execution[name] == before[name]
        for name in ("device", "memory", "speedups", "processes", "shard", "fixed_shapes")
    )
    same &= all(given.execution.get(name, before[name]) == before[name] for name in _MICROBATCH)
    functions = given.own_metric, given.own_loss, given.own_rewards
    return RunStart(Recipe(**stored | asked), Execution(**execution), previous, checkpoint, same, *functions)


def _may_be_same_model(name: str | None, previous: Record, checkpoint: Found | None) -> bool:
    now, then = (Path(model or "").expanduser().resolve() for model in (name, previous.recipe.model))
    return now.is_dir() and (now == then or not then.is_dir() or (checkpoint is not None and not previous.first_step))


def _length(recipe: Recipe) -> tuple[float | None, int | None]:
    return recipe.epochs, recipe.max_steps
