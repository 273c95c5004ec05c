"""The end of a run: its model, card and scores."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from snugfit import files
from snugfit.api import held_out, review
from snugfit.api.course import Scores
from snugfit.api.learner import Learner, stock_model
from snugfit.api.session import Session
from snugfit.api.setup import Setup
from snugfit.config import Generation
from snugfit.data.table import to_text
from snugfit.engine.loop import Result
from snugfit.errors import BudgetError
from snugfit.inference.predictor import assess, open_predictor, shared_predictor
from snugfit.models import narrow
from snugfit.models.placing import move
from snugfit.models.saving import save
from snugfit.reporting import card
from snugfit.runs import manifest, steps
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import Record
from snugfit.runtime.team import Team
from snugfit.speedups.slicing import unslice

log = logging.getLogger(__name__)


def save_model(setup: Setup, learner: Learner, session: Session, staged: Path, result: Result | None) -> dict[str, Any]:
    course, (model, adapter) = setup.course, stock_model(setup, learner, session.folder, session.loop.state.step)
    assessment = course.assess(result) if result else None
    if result and assessment and setup.extra_metric:
        setup.extra_metric.add_to(assessment, course.answers(result, course.eval_rows))
    metrics = {"eval": _beside_before(assessment.scores, session.record, "eval")} if assessment else {}
    review.write(staged, setup, assessment, learner.job, session.step_file)
    narrow.restore(model)
    move(model, torch.device("cpu"))
    setup.device.release()
    unslice(model)
    course.hand_back(model)
    if adapter:
        adapter.save(staged / "adapter")
        manifest.write(staged / "adapter")
        adapter.merge()
    usage = course.finish(model)
    save(model, setup.source.tokenizer, staged / "model")
    if not _has_users_card(session.folder.path / "model"):
        (staged / "model" / card.NAME).write_text(_card(setup, session.record, metrics), encoding="utf-8")
    manifest.write(staged / "model", schema=asdict(setup.corpus.schema), precision=setup.recipe.precision, **usage)
    return metrics


def _beside_before(scores: Scores, record: Record, key: str) -> Scores:
    return scores | {f"{name}_before": value for name, value in record.before.get(key, {}).items()}


def score_test(folder: RunFolder, setup: Setup, team: Team, warnings: list[str]) -> None:
    """The score is that of the saved files, and nothing that goes wrong here can lose them."""
    test, table = setup.corpus.data.test, setup.corpus.data.test_table
    if not (test and table and (record := folder.record())):
        return
    execution = replace(setup.start.execution, memory=setup.budget, micro_tokens=None)
    with ExitStack() as stack:
        try:
            predictor = stack.enter_context(shared_predictor(team, str(folder.path), execution, setup.memory.base))
        except BudgetError:
            if setup.device.is_cpu and not setup.shard:
                raise
            log.warning("The whole model does not fit the budget, so the test file is scored on the CPU, outside it.")
            predictor = open_predictor(str(folder.path), replace(execution, device="cpu", memory=None))
        schema = predictor.match(table, test.schema.text_columns, test.schema.label_columns)
        found = assess(predictor, table, schema, Generation() if setup.course.writes else None, setup.extra_metric)
        del predictor
    setup.device.release()
    if (folder.path / steps.NAME).exists():
        details = {"test": review.split_details(found, test, None), "held_out": held_out.to_json(test, None)}
        folder.write_details(folder.details() | details)
    folder.write_metrics(folder.metrics() | {"test": _beside_before(found.scores, record, setup.corpus.scored["test"])})
    folder.write_record(record := replace(record, warnings=list(dict.fromkeys(record.warnings + warnings))))
    if (folder.path / "model" / card.NAME).exists() and not _has_users_card(folder.path / "model"):
        files.write_text(folder.path / "model" / card.NAME, _card(setup, record, folder.metrics()))


def _card(setup: Setup, record: Record, metrics: dict[str, Scores]) -> str:
    corpus = setup.corpus
    rows = {"train": len(corpus.train_rows), "eval": len(corpus.eval_rows), "test": corpus.test_size}
    name = to_text(corpus.data.training.origin.name).replace("\\", "/").rpartition("/")[2]
    return card.card(record, metrics, name, rows)


def _has_users_card(model: Path) -> bool:
    """Whether there is one that the user wrote or changed."""
    path = model / card.NAME
    return path.exists() and not card.is_untouched(path.read_text(encoding="utf-8", errors="replace"))
