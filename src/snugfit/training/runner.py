"""Drive the loop in a run folder: the record, the log, checkpoints, callbacks and stopping."""

import logging
import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from snugfit import sharding
from snugfit.batching import BatchSampler
from snugfit.config import Recipe
from snugfit.config.values import duration
from snugfit.data.store import Arrays
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.checkpoints import Checkpoints, trained_tensors
from snugfit.engine.loop import Diverged, Evaluation, Loop, Result
from snugfit.engine.objective import Objective
from snugfit.engine.replay import Replay
from snugfit.engine.state import Callback, State, Step
from snugfit.engine.step_runner import LossScale, StepRunner
from snugfit.errors import Stopped, TrainingError
from snugfit.kernels import cpu
from snugfit.optim.optimizers import KINDS
from snugfit.optim.schedule import Schedule
from snugfit.optim.updater import Updater
from snugfit.planning.planner import MemoryPlan
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import Record
from snugfit.runs.steps import StepFile
from snugfit.runtime import host
from snugfit.runtime.device import Device, is_out_of_memory
from snugfit.runtime.stopper import Stopper, StopRequested
from snugfit.tasks.registry import direction_of
from snugfit.training.progress import Progress
from snugfit.training.reporting import refresh_report
from snugfit.training.start import RunStart
from snugfit.training.tracking import Tracking
from snugfit.utils import files

log = logging.getLogger(__name__)
Save = Callable[[Path, Result | None], dict[str, Any]]
_LOGGED = ("step", "epoch", "loss", "lr", "grad_norm", "rows", "seconds")


@contextmanager
def holding(device: Device, budget: int) -> Iterator[None]:
    """Hold the device to the budget. Whatever this changes in the process is put back."""
    try:
        with device.current(), device.capped(budget), device.own_randomness(), host.keeping_freed_memory():
            yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            f"Out of memory, at a point where a smaller micro-batch cannot help: {str(error).partition('. ')[0]}. "
            "Close other programs that use the memory, or raise --memory; then add --resume."
        ) from None


def new_record(
    start: RunStart, recipe: Recipe, memory_plan: MemoryPlan, *, keyed: bool, processes: int = 1, **content: Any
) -> Record:
    microbatch, device, previous = memory_plan.microbatches[0], memory_plan.device, start.previous
    execution = replace(
        start.execution,
        device=device.name if processes == 1 else device.kind,
        micro_tokens=microbatch.tokens,
        recompute=microbatch.recompute,
        offload=bool(start.execution.offload) if sharding.way_of(start.execution) else microbatch.offload,
    )
    machine = f"{platform.system()} {platform.machine()}; {device.describe()}"
    machine += f"; {processes} processes{f', {execution.shard}' * bool(execution.shard)}" * (processes > 1)
    record = Record(recipe=recipe, execution=execution, machine=machine, first_step=start.first_step, **content)
    record.oom_kills = host.kill_counts()
    # An accelerator's kernels may add in any order.
    record.lower_level("statistical" if not keyed else "identical" if device.is_cpu else "equivalent")
    asked = {name: getattr(start.recipe, name) for name in ("precision", "source_language", "target_language")}
    record.replaced = {name: value for name, value in asked.items() if value not in (None, getattr(recipe, name))}
    if previous:
        record.before, record.replaced, record.tracked_as = previous.before, previous.replaced, previous.tracked_as
        record.lower_level(previous.level)
        if _arithmetic(record) != _arithmetic(previous):
            record.lower_level("equivalent")
    return record


def _arithmetic(record: Record) -> tuple[object, ...]:
    """What decides the order in which numbers are added."""
    return record.execution.micro_tokens, record.execution.recompute, record.speedups, record.machine, record.versions


@dataclass
class Runner:
    """A runner that is not `durable` works in a folder that nobody will resume, and saves no checkpoint."""

    folder: RunFolder
    start: RunStart
    record: Record
    loop: Loop
    durable: bool = True
    precomputed: Arrays = field(default_factory=dict)
    _unwritten: list[dict[str, Any]] = field(default_factory=list, init=False)
    _saved_at: float = field(default_factory=time.monotonic, init=False)

    @classmethod
    def of(
        cls,
        folder: RunFolder,
        start: RunStart,
        record: Record,
        objective: Objective,
        updater: Updater,
        memory_plan: MemoryPlan,
        sampler: BatchSampler,
        evaluation: Evaluation | None,
        whole_evaluation: Evaluation | None = None,
        replay: Replay | None = None,
    ) -> "Runner":
        # The CPU kernels round their own products, and need no autocast.
        recipe, precision = record.recipe, "fp32" if cpu.NAME in record.speedups else str(record.recipe.precision)
        shard = record.execution.shard if updater.is_sharded else None
        stopper = Stopper(start.began + (record.execution.stop_after or math.inf))
        step_runner = StepRunner(
            objective,
            memory_plan.device,
            precision,
            memory_plan.fallback(),
            memory_plan.watchdog(),
            stopper,
            updater.process_group,
            shard,
            replay,
            updater.sharing_rows,
        )
        schedule = Schedule(recipe.schedule, recipe.lr or 0, recipe.warmup, record.first_step, record.steps)
        state = (
            start.checkpoint.state if start.checkpoint else State(record.first_step, scale=LossScale.first(precision))
        )
        checkpoints = Checkpoints(folder.checkpoints, updater.process_group)
        loop = Loop(
            step_runner,
            updater,
            sampler,
            schedule,
            recipe,
            evaluation,
            checkpoints,
            state,
            whole_evaluation,
            direction_of(recipe.metric),
        )
        return cls(folder, start, record, loop)

    @property
    def process_group(self) -> ProcessGroup:
        return self.loop.step_runner.process_group

    @property
    def step_file(self) -> StepFile:
        return StepFile(self.folder.path)

    def run(
        self, callbacks: Sequence[Callback], quiet: bool, model_bytes: int, trackers: Tracking,
        before: Callable[[], dict[str, Any]] = dict,
    ) -> bool:  # fmt: skip
        """Return whether training reached its end, and not the time limit. `before` scores the untrained model."""
        loop, stopper = self.loop, self.loop.step_runner.stopper
        with stopper.listening():
            self._open(model_bytes, trackers)
            try:
                if not loop.state.step and not self.record.before and (scores := before()):
                    self.record.before = scores
                    self.process_group.lead(lambda: self.folder.write_record(self.record))
                with closing(
                    Progress(loop.state.step, self.record.steps, loop.step_runner.device.used, quiet)
                ) as progress:
                    for step in loop.steps():
                        self._after(step, [progress.show, trackers, *callbacks])
                self.process_group.agree(stopper.check)
            except StopRequested as stop:
                return self._stop(*stop.args)
            except Exception as error:
                self.process_group.disband()
                is_whole = self.process_group.leads and not (loop.half_updated or loop.updater.is_sharded)
                if self.durable and is_whole and not isinstance(error, Diverged) and self._save():
                    log.warning(f"The run failed, and is saved at step {loop.state.step}. Add --resume to continue.")
                raise
        return True

    def finish(self, save: Save, warnings: list[str], examine: Callable[[StepRunner], None] | None = None) -> None:
        """`save` writes `model/` and any `adapter/` in a folder, and returns its metrics.

        They and the record take effect together. Before that, every process may `examine` the weights that are kept.
        """
        loop = self.loop
        self.process_group.lead(lambda: loop.checkpoints.prune(1))
        try:
            # The end is near, so the first signal waits for it.
            with Stopper().listening():
                is_extra = self._save_before_scoring()
                result = loop.finish()
                if examine:
                    examine(loop.step_runner)
                if loop.updater.is_sharded:  # `save` finds the whole weights there.
                    loop.checkpoints.save_best(loop.step_runner.objective.module, loop.updater, loop.state.step)
                self.process_group.lead(lambda: self._store(save, result, warnings))
                if is_extra:
                    self.process_group.lead(loop.checkpoints.discard_newest)
                self.process_group.lead(lambda: loop.checkpoints.tidy(1))
        except OSError as error:
            raise TrainingError(f"Cannot save the model: {error}. Free some disk space. {self._way_on()}") from None

    def _store(self, save: Save, result: Result | None, warnings: list[str]) -> None:
        state, record = self.loop.state, self.record
        if state.retries:
            record.lower_level("equivalent")
        with self.folder.staging() as staged:
            self._write_log()
            (staged / "model").mkdir()
            record.warnings = warnings
            files.write_json(staged / "metrics.json", save(staged, result))
            record.status, record.steps = "finished", state.step
            files.write_json(staged / "run.json", record.to_json())

    def _save_before_scoring(self) -> bool:
        """Whatever then goes wrong, --resume has only the scoring left to do. Return whether this made a checkpoint."""
        loop = self.loop
        is_saved = self.process_group.lead(loop.checkpoints.last_step) == loop.state.step
        return bool(self.durable and loop.evaluation and not is_saved) and self._save(is_last=True)

    def _open(self, model_bytes: int, trackers: Tracking) -> None:
        """The first changes to the folder. Everything that can refuse the run comes before them."""
        loop, found = self.loop, self.start.checkpoint
        self.process_group.lead(lambda: self._require_room(model_bytes))
        trackers.start(self.folder.path, self.record, loop.state.step)
        loop.step_runner.allocate(loop.updater)
        if found:
            loop.checkpoints.restore(found, loop.step_runner.objective.module, loop.updater)
            log.info(f"Resuming after step {loop.state.step}.")
        self.process_group.lead(self._ready_folder)
        self._saved_at = time.monotonic()

    def _require_room(self, model_bytes: int) -> None:
        loop, recipe = self.loop, self.record.recipe
        tensors = trained_tensors(loop.step_runner.objective.module).values()
        weights = sum(loop.updater.shape_of(tensor).numel() * tensor.element_size() for tensor in tensors)
        best = weights if loop.evaluation and recipe.keep_best else 0
        checkpoint = weights * (1 + KINDS[recipe.optimizer].state)
        # One more than is kept: the oldest goes only when the new one is whole, and the model then takes that room.
        needed = self.record.execution.keep_checkpoints * checkpoint + max(checkpoint, model_bytes)
        needed = max(needed, checkpoint + weights + model_bytes)  # The weights are saved before the final scoring.
        self.folder.require_space(needed * self.durable + 2 * best)
        loop.checkpoints.try_save()

    def _ready_folder(self) -> None:
        loop = self.loop
        if not self.start.checkpoint:
            if self.start.previous and self.start.previous.status != "finished":
                log.info(f"The run has no checkpoint, so it starts again at step {loop.state.step + 1}.")
            loop.checkpoints.tidy(0)
        if not self.start.previous:  # The new record must never stand beside another run's arrays.
            self.folder.write_precomputed({})
        self.folder.write_record(self.record)
        self.folder.checkpoints.mkdir(exist_ok=True)
        if self.precomputed:
            self.folder.write_precomputed(self.precomputed)
        logged = loop.state.step - bool(loop.state.unlogged)
        self.folder.cut_log(logged)
        self.step_file.cut(logged, min(loop.sampler.batch_size, len(loop.sampler.rows)))

    def _after(self, step: Step, callbacks: Sequence[Callback]) -> None:
        """The leader's clock and callbacks decide for all."""
        loop, stopper = self.loop, self.loop.step_runner.stopper
        ends, is_due, is_late = self.process_group.lead(lambda: self._note(step, callbacks))
        loop.state.stopped_early |= ends
        if is_due and self.durable:
            self._save()
        if is_late and not loop.done:
            raise StopRequested(None)
        if loop.updater.is_sharded:
            self.process_group.agree(stopper.check)

    def _note(self, step: Step, callbacks: Sequence[Callback]) -> tuple[bool, bool, bool]:
        """Return whether training ends here, a checkpoint is due, and the time is up."""
        names = [*_LOGGED, *(name for name in ("eval", "retries", "stats") if getattr(step, name))]
        self._unwritten.append({name: getattr(step, name) for name in names})
        try:
            self._write_log()
        except OSError as error:
            log.warning(f"Cannot write the log: {error}. New lines are kept in memory until disk space is freed.")
        with suppress(OSError):
            self.step_file.write(step.step, self.loop.step_runner.device.used(), step.row_losses)
        for callback in callbacks:
            callback(step)
        every = self.record.execution.checkpoint_every
        is_due = (
            step.step % every == 0 if isinstance(every, int) else time.monotonic() >= self._saved_at + duration(every)
        )
        return step.stop_requested, is_due, self.loop.step_runner.stopper.out_of_time

    def _write_log(self) -> None:
        self.folder.append_log(self._unwritten)
        self._unwritten.clear()

    def _save(self, *, is_last: bool = False) -> bool:
        loop = self.loop
        self._saved_at = time.monotonic()
        try:
            self.process_group.lead(self._write_log)
            self.process_group.lead(self.folder.sync_log)
            module, keep = loop.step_runner.objective.module, 2 if is_last else self.record.execution.keep_checkpoints
            loop.checkpoints.save(module, loop.updater, loop.state, self.record.to_json(), keep, is_last=is_last)
        except OSError as error:
            log.warning(f"Cannot save step {loop.state.step}: {error}. Free some disk space. {self._way_on()}")
            return False
        return True

    def _stop(self, signal: str | None) -> bool:
        stopped = f"Stopped by {signal or '--stop-after'} after step {self.loop.state.step}."
        if not self.durable:
            raise Stopped(f"{stopped} The module has the weights of that step.")
        if not self._save():
            raise TrainingError(f"{stopped} That step could not be saved. {self._way_on()}")
        self.record.status = "stopped"
        self.process_group.lead(lambda: self.folder.write_record(self.record))
        self.process_group.lead(lambda: refresh_report(self.folder.path))
        message = f"{stopped} The run is saved in {self.folder.path}: run the same command with --resume to continue."
        if signal:
            raise Stopped(message)
        log.warning(message)
        return False

    def _way_on(self) -> str:
        step = self.loop.checkpoints.last_step()
        return "There is no checkpoint yet." if step is None else f"The checkpoint of step {step} is kept for --resume."
