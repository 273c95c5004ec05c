"""The end of a run: its model, card and scores."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from snugfit.config import Generation
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.loop import Result
from snugfit.errors import BudgetError, TrainingError
from snugfit.exporting import held_out
from snugfit.inference.running import assess, open_predictor, shared_predictor
from snugfit.metrics.assessment import Assessment
from snugfit.models import hub, quantized
from snugfit.models.adapters import Adapter
from snugfit.models.placing import move
from snugfit.models.saving import save, save_beside_adapter
from snugfit.models.source import Model, ModelSource
from snugfit.reporting import card
from snugfit.runs import manifest, steps
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import Record
from snugfit.speedups.slicing import unslice
from snugfit.tasks.task import Scores
from snugfit.training import review
from snugfit.training.reading import LoadedModel
from snugfit.training.run_spec import RunSpec
from snugfit.training.runner import Runner
from snugfit.training.sharded import largest_file, whole_model
from snugfit.utils import files

log = logging.getLogger(__name__)


def save_model(
    run_spec: RunSpec, loaded_model: LoadedModel, runner: Runner, staged: Path, result: Result | None
) -> dict[str, Any]:
    task, result = run_spec.task, result or run_spec.cross_validated
    assessment = task.assess(result) if result else None
    if result and assessment and run_spec.extra_metric:
        run_spec.extra_metric.add_to(assessment, task.answers(result, task.eval_rows))
    if assessment:
        task.compare_with_start(assessment, "eval", runner.folder.precomputed())
    metrics = {"eval": _beside_before(assessment.scores, runner.record, "eval")} if assessment else {}
    review.write(staged, run_spec, assessment, loaded_model.objective, runner.folder)
    if run_spec.shard:
        with whole_model(run_spec, loaded_model, runner.folder, runner.loop.state.step) as (model, adapter):
            _save_weights(run_spec, model, adapter, staged)
    else:
        _save_weights(run_spec, loaded_model.objective.module, loaded_model.adapter, staged)
    if not _has_users_card(runner.folder.path / "model"):
        (staged / "model" / card.NAME).write_text(_card(run_spec, runner.record, metrics), encoding="utf-8")
    return metrics


def _save_weights(run_spec: RunSpec, model: Model, adapter: Adapter | None, staged: Path) -> None:
    task = run_spec.task
    quantized.restore(model)
    move(model, torch.device("cpu"))
    run_spec.device.release()
    if not task.head.reads_media:
        unslice(model)
    task.hand_back(model)
    if adapter:
        adapter.save(staged / "adapter", run_spec.source.commit)
        adapter.merge()
    usage = task.finish(model) | {"schema": asdict(run_spec.splits.schema), "precision": run_spec.recipe.precision}
    save(model, run_spec.source.tokenizer, staged / "model", largest_file(run_spec))
    task.save_beside(staged / "model")
    manifest.write(staged / "model", **usage)
    if adapter:
        save_beside_adapter(model, run_spec.source.tokenizer, staged / "adapter")
        task.save_beside(staged / "adapter")
        manifest.write(staged / "adapter", **usage)


def _beside_before(scores: Scores, record: Record, key: str) -> Scores:
    return scores | {f"{name}_before": value for name, value in record.before.get(key, {}).items()}


def score_test(folder: RunFolder, run_spec: RunSpec, process_group: ProcessGroup, warnings: list[str]) -> None:
    """The score is that of the saved files, and nothing that goes wrong here can lose them."""
    test, table = run_spec.splits.data.test, run_spec.splits.data.test_table
    if not (test and table and (record := folder.record())):
        return
    execution = replace(run_spec.start.execution, memory=run_spec.budget, micro_tokens=None)
    with ExitStack() as stack:
        try:
            predictor = stack.enter_context(
                shared_predictor(process_group, str(folder.path), execution, run_spec.memory.base)
            )
        except BudgetError:
            if run_spec.device.is_cpu and not run_spec.shard:
                raise
            log.warning(
                "The whole model does not fit the memory budget, so the test file is scored on the CPU, with no budget."
            )
            predictor = open_predictor(str(folder.path), replace(execution, device="cpu", memory=None))
        predictor = run_spec.task.for_test(predictor)
        schema = predictor.match(table, test.schema.text_columns, test.schema.label_columns)
        found = assess(predictor, table, schema, Generation() if run_spec.task.writes else None, run_spec.extra_metric)
        del predictor
    run_spec.device.release()
    try:
        _store_test(folder, run_spec, replace(record, warnings=[*dict.fromkeys(record.warnings + warnings)]), found)
    except OSError as error:
        raise TrainingError(
            f"The model is saved, but not its test scores: {error}. Free some disk space, and add --resume."
        ) from None


def _store_test(folder: RunFolder, run_spec: RunSpec, record: Record, found: Assessment) -> None:
    test = run_spec.splits.data.test
    assert test
    run_spec.task.compare_with_start(found, "test", folder.precomputed())
    if (folder.path / steps.NAME).exists():
        details = {"test": review.split_details(found, test, None), "held_out": held_out.to_json(test, None)}
        folder.write_details(folder.details() | details)
    folder.write_metrics(
        folder.metrics() | {"test": _beside_before(found.scores, record, run_spec.splits.scored["test"])}
    )
    folder.write_record(replace(record, files=record.files | {"test": run_spec.splits.file_names["test"]}))
    if (folder.path / "model" / card.NAME).exists() and not _has_users_card(folder.path / "model"):
        files.write_text(folder.path / "model" / card.NAME, _card(run_spec, record, folder.metrics()))


def _card(run_spec: RunSpec, record: Record, metrics: dict[str, Scores]) -> str:
    splits = run_spec.splits
    rows = {"train": len(splits.train_rows), "eval": len(splits.eval_rows), "test": splits.test_size}
    return card.card(record, metrics, splits.file_names["training"], rows, _hub_base(run_spec.source))


def _hub_base(source: ModelSource) -> str | None:
    """The model on the Hub that this one descends from, through any runs and adapters between the two."""
    if source.adapter:
        return _hub_base(source.adapter.base)
    return hub.parts_of(source.name)[0] if source.commit else card.base_model_in(source.folder)


def _has_users_card(model: Path) -> bool:
    """Whether there is one that the user wrote or changed."""
    path = model / card.NAME
    return path.exists() and not card.is_untouched(path.read_text(encoding="utf-8", errors="replace"))
