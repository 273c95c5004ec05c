"""`snugfit.train`: a table and a model name in, an evaluated model out."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit.api import review
from snugfit.api.corpus import read_corpus
from snugfit.api.course import Scores
from snugfit.api.learner import Learner, loaded
from snugfit.api.reports import refresh_report
from snugfit.api.run import Run
from snugfit.api.session import Session, new_record
from snugfit.api.setup import Setup, set_up
from snugfit.api.start import begin
from snugfit.config import Generation
from snugfit.config.given import Given, with_config
from snugfit.data.sources import Source, short_name
from snugfit.engine.loop import Result
from snugfit.engine.state import Callback
from snugfit.errors import BudgetError
from snugfit.inference.predictor import open_predictor
from snugfit.messages import showing_messages
from snugfit.models import narrow
from snugfit.models.saving import save
from snugfit.runs import manifest, steps
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import Record, pack_rows
from snugfit.runtime.device import Device
from snugfit.speedups.slicing import unslice

log = logging.getLogger(__name__)
Location = str | PathLike[str]


def train(
    data: Source,
    *,
    eval: Source = None,
    test: Source = None,
    out: Location | None = None,
    config: Location | None = None,
    resume: bool = False,
    resume_from: Location | None = None,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Fine-tune a model on `data`, score it, and save it in the folder `out`.

    `data`, `eval` and `test` are files, folders, patterns, names of data sets, DataFrames or iterables of dicts.
    `settings` are the fields of `Recipe` and `Execution`. Each callback is called with every finished `Step`.
    """
    settings = with_config(config, {"eval": eval, "test": test, "out": out, **settings})
    eval, test, out = (settings.pop(name) for name in ("eval", "test", "out"))
    given, folder = Given.of(settings), RunFolder(out or Path("runs", short_name(data)))
    with showing_messages(quiet) as warnings, folder.claimed():
        start = begin(folder, given, resume, resume_from, overwrite)
        stage_model = str(folder.path / "model") if start.first_step and not start.recipe.lora else None
        corpus = read_corpus(data, eval, test, start, stage_model)
        setup = set_up(start, corpus, Device.choose(start.execution.device), stage_model)
        finished = start.has_nothing_to_do(setup.steps) or _train(folder, setup, callbacks, quiet, warnings)
        setup.device.release()
        if finished:
            _score_test(folder, setup, warnings)
            refresh_report(folder.path)
    return Run(folder.path, start.execution.device, start.execution.memory)


def _train(folder: RunFolder, setup: Setup, callbacks: Sequence[Callback], quiet: bool, warnings: list[str]) -> bool:
    with loaded(setup, folder.path, timing_seconds=0) as learner:
        _show(setup, learner)
        session = _session(folder, setup, learner)
        before = partial(setup.course.scores_before, session.loop.passes, learner.memory, learner.fit)
        finished = session.run(callbacks, quiet, 4 * learner.memory.shape.weights, before)
        if finished:
            session.finish(partial(_save, setup, learner, session), warnings)
    return finished


def _show(setup: Setup, learner: Learner) -> None:
    recipe = setup.recipe
    path = "tuned path" if "packing" in learner.speedups else "stock model, padded"
    log.info(f"Model:   {recipe.model}{f', LoRA of rank {recipe.lora_rank}' * recipe.lora}; {path}")
    log.info(
        f"Recipe:  batch {recipe.batch_size}, {setup.steps / setup.order.steps_per_epoch:.3g} epochs, "
        f"{recipe.optimizer}, lr {recipe.lr:g}, {recipe.schedule} schedule, {recipe.precision}, seed {recipe.seed}"
    )
    log.info(str(learner.plan))


def _session(folder: RunFolder, setup: Setup, learner: Learner) -> Session:
    corpus = setup.corpus
    record = new_record(
        setup.start,
        setup.recipe,
        learner.fit,
        keyed=learner.keyed,
        schema=asdict(corpus.schema),
        data=corpus.fingerprints,
        held_out=pack_rows(corpus.eval_rows),
        steps=setup.steps,
        speedups=learner.speedups,
        base_checksum=learner.base_checksum,
        plan=asdict(learner.plan),
    )
    rows, watched = setup.course.eval_rows, corpus.watched_rows(setup.recipe)
    on = partial(setup.course.evaluation, learner.memory, learner.fit)
    evaluations = [on(watched), on(rows) if len(watched) < len(rows) else None] if len(rows) else [None, None]
    return Session.of(folder, setup.start, record, learner.job, learner.updater, learner.fit, setup.order, *evaluations)


def _save(setup: Setup, learner: Learner, session: Session, staged: Path, result: Result | None) -> dict[str, Any]:
    course, model = setup.course, learner.job.module
    assessment = course.assess(result) if result else None
    metrics = {"eval": _beside_before(assessment.scores, session.record, "eval")} if assessment else {}
    review.write(staged, setup, assessment, learner.job, session.step_file)
    narrow.restore(model)
    model.cpu()
    setup.device.release()
    unslice(model)
    course.hand_back(model)
    if learner.adapter:
        learner.adapter.save(staged / "adapter")
        manifest.write(staged / "adapter")
        learner.adapter.merge()
    usage = course.finish(model)
    save(model, setup.source.tokenizer, staged / "model")
    manifest.write(staged / "model", schema=asdict(setup.corpus.schema), precision=setup.recipe.precision, **usage)
    return metrics


def _beside_before(scores: Scores, record: Record, key: str) -> Scores:
    return scores | {f"{name}_before": value for name, value in record.before.get(key, {}).items()}


def _score_test(folder: RunFolder, setup: Setup, warnings: list[str]) -> None:
    """The score is that of the saved files, and nothing that goes wrong here can lose them."""
    test, table = setup.corpus.data.test, setup.corpus.data.test_table
    if not (test and table and (record := folder.record())):
        return
    execution = replace(setup.start.execution, memory=setup.budget, micro_tokens=None)
    try:
        predictor = open_predictor(str(folder.path), execution, setup.memory.base)
    except BudgetError:
        if setup.device.is_cpu:
            raise
        log.warning("The merged model does not fit the device, so the test file is scored on the CPU.")
        predictor = open_predictor(str(folder.path), replace(execution, device="cpu", memory=None))
    schema = test.schema
    found = predictor.assess(
        table, schema.text_columns, schema.label_columns, Generation() if setup.course.writes else None
    )
    del predictor
    setup.device.release()
    if (folder.path / steps.NAME).exists():
        folder.write_details(folder.details() | {"test": review.split_details(found, test, None)})
    folder.write_metrics(folder.metrics() | {"test": _beside_before(found.scores, record, setup.corpus.scored["test"])})
    folder.write_record(replace(record, warnings=list(dict.fromkeys(record.warnings + warnings))))
