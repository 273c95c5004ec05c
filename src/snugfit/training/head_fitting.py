"""Before a run's first step: fit its output layer on frozen embeddings, and cross-validate a few-shot run.

The model is loaded afresh for each part, so all of this holds under any budget, device and sharding.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, cast

import numpy as np

from snugfit.batching import Rows
from snugfit.data import split
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.loop import Loop, Result
from snugfit.engine.step_runner import StepRunner
from snugfit.metrics import Array, calibration, log_softmax
from snugfit.optim.logistic import LinearHead, fit_logistic
from snugfit.tasks.registry import direction_of
from snugfit.training.few_shot import FOLDS
from snugfit.training.loading import loaded
from snugfit.training.reading import LoadedModel
from snugfit.training.run_spec import RunSpec

log = logging.getLogger(__name__)
_STRENGTHS, _USUAL_STRENGTH = (3.0, 20.0, 150.0), 20.0
LoopOf = Callable[[RunSpec, LoadedModel], Loop]


class Classifier(Protocol):
    """A task that takes --fit-head. `name_rows` are the objective's rows that hold the labels' names."""

    name_rows: Rows
    first_head: LinearHead | None

    def head_rows(self) -> Rows: ...

    def classes_of(self, rows: Rows) -> Array: ...

    def embeddings(self, step_runner: StepRunner, rows: Rows) -> Array: ...

    def result_of(self, logits: Array, rows: Rows) -> Result: ...


@dataclass(frozen=True)
class _Embedded:
    """The first `size` rows are the data's, and any others the labels' names."""

    embeddings: Array
    targets: Array
    weights: Array
    classes: int
    size: int

    def head(self, is_used: Array, strength: float, with_names: bool) -> LinearHead:
        used = np.append(is_used, np.full(len(self.targets) - self.size, with_names))
        return fit_logistic(self.embeddings[used], self.targets[used], self.weights[used], self.classes, strength)

    def out_of_fold(self, folds: Rows, heads: list[LinearHead]) -> Array:
        logits = np.empty((self.size, self.classes), np.float32)
        for fold, head in enumerate(heads):
            logits[folds == fold] = head.logits(self.embeddings[: self.size][folds == fold])
        return logits


def with_fitted_head(run_spec: RunSpec, folder: Path, process_group: ProcessGroup, loop_of: LoopOf) -> RunSpec:
    """Every process calls this. A few-shot run comes back with its scores, and with no steps if they do not help."""
    if not run_spec.fits_head:
        return run_spec
    task = cast(Classifier, run_spec.task)
    rows = task.head_rows()
    log.info(f"Fitting the output layer on the embeddings of {len(rows):,} rows ...")
    found = _embed(run_spec, rows, folder, process_group)
    run_spec.device.release()
    everything = np.ones(len(rows), bool)
    if not run_spec.recipe.few_shot:
        task.first_head = process_group.lead(lambda: found.head(everything, _USUAL_STRENGTH, False))
        return replace(run_spec, is_prepared=True)
    arrays = run_spec.splits.data.training.arrays
    folds = split.folds_of(found.targets[: len(rows)], FOLDS, run_spec.recipe.data_seed, arrays["texts"])
    if len(np.unique(folds)) < 2:  # All the texts are the same.
        folds = np.arange(len(rows)) % FOLDS
    strength, with_names, heads = process_group.lead(lambda: _best_heads(found, folds))
    frozen = found.out_of_fold(folds, heads)
    tuned = np.empty_like(frozen)
    for fold, head in enumerate(heads):
        task.first_head = head
        log.info(f"Cross-validation: fine-tuning fold {fold + 1} of {len(heads)} ...")
        tuned[folds == fold] = _fine_tuned(run_spec, rows, folds == fold, folder, process_group, loop_of)
        run_spec.device.release()
    task.first_head = process_group.lead(lambda: found.head(everything, strength, with_names))
    helps = process_group.lead(lambda: _helps(run_spec, rows, frozen, tuned, with_names))
    result = task.result_of(tuned if helps else frozen, rows)
    return replace(run_spec, is_prepared=True, cross_validated=result, steps=run_spec.steps * helps)


def _embed(run_spec: RunSpec, rows: Rows, folder: Path, process_group: ProcessGroup) -> _Embedded:
    task = cast(Classifier, run_spec.task)
    both, classes = np.append(rows, task.name_rows), len(run_spec.splits.schema.labels)
    with loaded(run_spec, folder, 0, process_group) as model:
        plan, memory = model.memory_plan, model.memory
        step_runner = StepRunner(
            model.objective,
            run_spec.device,
            memory.precision,
            plan.fallback(),
            plan.watchdog(),
            process_group=process_group,
            shard=run_spec.shard,
            sharing_rows=model.updater.sharing_rows,
        )
        embeddings = task.embeddings(step_runner, both)
        return _Embedded(embeddings, task.classes_of(both), model.objective.weights[both], classes, len(rows))


def _best_heads(found: _Embedded, folds: Rows) -> tuple[float, bool, list[LinearHead]]:
    """The regularisation, whether the labels' names help, and each fold's head. Log loss is steadier than accuracy."""

    def tried(strength: float, with_names: bool) -> tuple[float, float, bool, list[LinearHead]]:
        heads = [found.head(folds != fold, strength, with_names) for fold in range(folds.max() + 1)]
        logits, targets = found.out_of_fold(folds, heads), found.targets[: found.size]
        logs = log_softmax(logits / calibration.best_temperature(logits, targets))
        return -logs[np.arange(found.size), targets].mean(), strength, with_names, heads

    has_names = len(found.targets) > found.size
    best = min((tried(strength, has_names) for strength in _STRENGTHS), key=lambda one: one[0])
    return (min(best, tried(best[1], False), key=lambda one: one[0]) if has_names else best)[1:]


def _fine_tuned(
    run_spec: RunSpec, rows: Rows, is_held: Array, folder: Path, process_group: ProcessGroup, loop_of: LoopOf
) -> Array:
    """The held-out rows' logits, after as many epochs on the others. Nothing is written."""
    sampler = replace(run_spec.sampler, rows=rows[~is_held])
    steps = math.ceil(run_spec.steps * sampler.steps_per_epoch / run_spec.sampler.steps_per_epoch)
    on_fold = replace(run_spec, sampler=sampler, steps=steps, start=replace(run_spec.start, checkpoint=None))
    with loaded(on_fold, folder, 0, process_group) as model:
        loop = loop_of(on_fold, model)
        loop.step_runner.allocate(loop.updater)
        for _ in loop.steps():
            pass
        return loop.step_runner.outputs(rows[is_held])[1]


def _helps(run_spec: RunSpec, rows: Rows, frozen: Array, tuned: Array, with_names: bool) -> bool:
    """A run that has a checkpoint has decided already."""
    metric, extra = str(run_spec.recipe.metric), run_spec.extra_metric

    def score(logits: Array) -> float:
        result = cast(Classifier, run_spec.task).result_of(logits, rows)
        return (extra.score(run_spec.task.answers(result, rows)) if extra else result.scores)[metric]

    before, after = score(frozen), score(tuned)
    helps = bool(run_spec.start.checkpoint) or direction_of(metric) * (after - before) > 0
    log.info(
        f"Cross-validated {metric}: {before:.4f} on frozen embeddings{', with the label names as rows' * with_names}; "
        f"{after:.4f} fine-tuned. Keeping the {'fine-tuned' if helps else 'frozen'} model."
    )
    return helps
