"""The steps of `snugfit.train` once its data is read: set up, load, plan, train, save and test."""

import logging
import math
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path

from snugfit.batching import Rows
from snugfit.data.splits import DatasetSplits
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.loop import Evaluation, Loop, Result
from snugfit.engine.state import Callback
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import SettingsError, plural
from snugfit.kernels import cpu
from snugfit.kernels.verdicts import start_trials
from snugfit.models.pooling import PooledSource
from snugfit.planning.plan import Plan
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import pack_rows
from snugfit.runtime.devices import choose_device
from snugfit.training import distillation, finishing, sharing
from snugfit.training.head_fitting import with_fitted_head
from snugfit.training.loading import loaded, planned
from snugfit.training.reading import LoadedModel
from snugfit.training.reporting import refresh_report
from snugfit.training.run_spec import RunSpec, set_up
from snugfit.training.runner import Runner, new_record
from snugfit.training.start import RunStart
from snugfit.training.time_limit import seconds_to_measure
from snugfit.training.tracking import Tracking
from snugfit.utils import launchers

log = logging.getLogger(__name__)


_TRIAL_ROWS = 16


Location = str | PathLike[str]


@dataclass(frozen=True)
class Watchers:
    """Only the leader has any."""

    trackers: Tracking = field(default_factory=lambda: Tracking({}))
    callbacks: Sequence[Callback] = ()
    quiet: bool = True
    warnings: list[str] = field(default_factory=list)


def start_kernel_trials(start: RunStart, process_group: ProcessGroup) -> None:
    """The kernels are tried while the data is tokenized. A model that needs another precision has its trials later."""
    if start.execution.speedups:
        device = choose_device(start.execution.device, process_group.local_rank, process_group.local_size)
        start_trials(device, start.recipe.precision or device.default_precision())


def lead_run(
    process_group: ProcessGroup,
    folder: RunFolder,
    start: RunStart,
    splits: DatasetSplits,
    model: str | None,
    watchers: Watchers,
) -> None:
    run_spec = set_up(
        start,
        splits,
        choose_device(start.execution.device, process_group.local_rank, process_group.local_size),
        model,
        process_group,
    )
    if not (finished := start.has_nothing_to_do(run_spec.steps)):
        # The others need the leader's choices, and to know of the user's metric without being able to call it.
        settled = replace(run_spec.start.execution, shard=run_spec.shard or "none")
        told = replace(start, execution=settled, own_metric=start.own_metric and float, own_rewards=())
        _require_portable(start.own_loss, process_group)
        with process_group.summoned(_follow, folder.path, told, sharing.bare(splits), model):
            sharing.send(process_group, splits)
            process_group.each(lambda: run_spec)
            finished = _train(process_group, folder, run_spec, watchers)
    run_spec.device.release()
    if finished:
        finishing.score_test(folder, run_spec, process_group, watchers.warnings)
        distillation.compare(folder, run_spec)
        watchers.trackers.log_scores(folder.metrics())
        refresh_report(folder.path)


def _require_portable(loss: object, process_group: ProcessGroup) -> None:
    """The other processes import a function by its name. Only a launcher's run the script that defines it."""
    if process_group.size == 1 or not callable(loss):
        return
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        if b"__main__" not in pickle.dumps(loss) or launchers.place():
            return
    raise SettingsError(
        "The other processes cannot import this loss function. Define it at the top of a file of its own, and give "
        "--loss FILE.py:FUNCTION."
    )


def _follow(process_group: ProcessGroup, path: Path, start: RunStart, splits: DatasetSplits, model: str | None) -> None:
    """On the leader's machine, the tokens are in the cache by now."""
    splits, where = (
        sharing.receive(process_group, splits),
        (start.execution.device, process_group.local_rank, process_group.local_size),
    )
    run_spec = process_group.each(lambda: set_up(start, splits, choose_device(*where), model, process_group))
    _train(process_group, RunFolder(path), run_spec, Watchers())
    run_spec.device.release()


def _train(process_group: ProcessGroup, folder: RunFolder, run_spec: RunSpec, watchers: Watchers) -> bool:
    def loop_of(on_fold: RunSpec, loaded_model: LoadedModel) -> Loop:
        return _session(folder, on_fold, loaded_model, planned(on_fold, loaded_model)[1]).loop

    run_spec = with_fitted_head(distillation.taught(run_spec, process_group), folder.path, process_group, loop_of)
    with loaded(run_spec, folder.path, seconds_to_measure(run_spec), process_group) as loaded_model:
        run_spec, plan = process_group.each(lambda: planned(run_spec, loaded_model))
        _show(run_spec, loaded_model, plan)
        runner = _session(folder, run_spec, loaded_model, plan)
        _precompute(run_spec, runner)
        _try_own_metric(run_spec, loaded_model, runner.loop.step_runner)
        before = partial(
            run_spec.task.scores_before, runner.loop.step_runner, loaded_model.memory, loaded_model.memory_plan
        )
        # A sharded model is put together in a work file, and saved from there.
        model_bytes = 4 * loaded_model.memory.shape.weights * (1 + bool(run_spec.shard))
        finished = runner.run(watchers.callbacks, watchers.quiet, model_bytes, watchers.trackers, before)
        if finished:
            save = partial(finishing.save_model, run_spec, loaded_model, runner)
            runner.finish(save, watchers.warnings, run_spec.task.examine)
    return finished


def _precompute(run_spec: RunSpec, runner: Runner) -> None:
    """No checkpoint has been restored yet, so what is lost can be worked out again."""
    task, step_runner = run_spec.task, runner.loop.step_runner
    if not (arrays := run_spec.start.previous and runner.process_group.lead(runner.folder.precomputed)):
        arrays = runner.precomputed = task.precompute(step_runner)
    task.use_precomputed(arrays, step_runner.objective)


def _show(run_spec: RunSpec, loaded_model: LoadedModel, plan: Plan) -> None:
    recipe = run_spec.recipe
    path = "padding-free" if "packing" in loaded_model.speedups else "padded batches"
    path += ", compiled CPU kernels" * (cpu.NAME in loaded_model.speedups)
    rate = f"{recipe.lr:g}" + (f" ({recipe.head_factor:g}x for the output layer)" if recipe.head_factor else "")
    log.info(f"Model:   {recipe.model}{f', LoRA of rank {recipe.lora_rank}' * recipe.lora}; {path}")
    if isinstance(run_spec.source, PooledSource):
        log.info("Added:   a last layer that starts as mean pooling, which the model's embeddings were trained for")
    if added := run_spec.added_tokens:
        log.info(
            f"Added:   trainable embeddings for {plural(len(added), 'token')} that the tokenizer has and the model "
            "lacks"
        )
    if not run_spec.steps:
        return
    epochs = f"{run_spec.steps / run_spec.sampler.steps_per_epoch:.3g}"
    log.info(
        f"Setup:   batch size {recipe.batch_size}, {epochs} epoch{'s' * (epochs != '1')}, {recipe.optimizer}, "
        f"learning rate {rate}, {recipe.schedule} schedule, {recipe.precision}, seed {recipe.seed}"
    )
    log.info(str(plan))


def _session(folder: RunFolder, run_spec: RunSpec, loaded_model: LoadedModel, plan: Plan) -> Runner:
    splits = run_spec.splits
    record = new_record(
        run_spec.start,
        run_spec.recipe,
        loaded_model.memory_plan,
        keyed=loaded_model.keyed,
        processes=run_spec.processes,
        schema=asdict(splits.schema),
        data=splits.fingerprints,
        files=splits.file_names,
        held_out=pack_rows(splits.eval_rows),
        steps=run_spec.steps,
        speedups=loaded_model.speedups,
        base_checksum=loaded_model.base_checksum,
        base_commit=run_spec.source.commit or (run_spec.start.previous and run_spec.start.previous.base_commit),
        plan=asdict(plan),
        teacher_checksum=run_spec.teacher and run_spec.teacher["checksum"],
    )
    rows, watched = run_spec.task.eval_rows, splits.watched_rows(run_spec.recipe)
    on, evaluation, whole = partial(_evaluation, run_spec, loaded_model), None, None
    if len(rows):
        quick = run_spec.task.quick_evaluation(loaded_model.memory, loaded_model.memory_plan, watched)
        evaluation, whole = on(watched, quick), on(rows) if quick or len(watched) < len(rows) else None
    parts = loaded_model.objective, loaded_model.updater, loaded_model.memory_plan, run_spec.sampler
    return Runner.of(folder, run_spec.start, record, *parts, evaluation, whole, loaded_model.replay)


def _evaluation(
    run_spec: RunSpec, loaded_model: LoadedModel, rows: Rows, quick: Evaluation | None = None
) -> Evaluation:
    usual = quick or run_spec.task.evaluation(loaded_model.memory, loaded_model.memory_plan, rows)
    extra = run_spec.extra_metric

    def evaluate(step_runner: StepRunner) -> Result:
        result = usual(step_runner)
        if not (extra and math.isfinite(result.scores["loss"])):
            return result
        return replace(
            result,
            scores=step_runner.process_group.lead(lambda: extra.score(run_spec.task.answers(result, rows)))
            | result.scores,
        )

    return evaluate


def _try_own_metric(run_spec: RunSpec, loaded_model: LoadedModel, step_runner: StepRunner) -> None:
    """A mistake in it shows now, and not after an epoch. A function may rightly fail on only a few rows."""
    if run_spec.extra_metric and run_spec.extra_metric.function and len(run_spec.task.eval_rows):
        rows = run_spec.splits.watched_rows(run_spec.recipe)
        quick = partial(run_spec.task.quick_evaluation, loaded_model.memory, loaded_model.memory_plan)
        few = rows[:: 1 + len(rows) // _TRIAL_ROWS]
        try:
            _evaluation(run_spec, loaded_model, few, quick(few))(step_runner)
        except SettingsError:
            _evaluation(run_spec, loaded_model, rows, quick(rows))(step_runner)
