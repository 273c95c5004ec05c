"""`snugfit.train`: a labelled table and a model name in, an evaluated model out."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit.api.corpus import Corpus, read_corpus
from snugfit.api.learner import Learner, loaded
from snugfit.api.run import Run
from snugfit.api.session import Session, new_record
from snugfit.api.setup import Setup, set_up
from snugfit.api.start import begin
from snugfit.config.given import Given, with_config
from snugfit.data.readers import Source
from snugfit.display import showing_messages
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.state import Callback
from snugfit.inference.predictor import Predictor
from snugfit.metrics import Array
from snugfit.models import source as models
from snugfit.runs import manifest
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import pack_rows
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

    `data`, `eval` and `test` are files, lists of dicts, DataFrames or `datasets` data sets. `settings` are the fields
    of `Recipe` and `Execution`. Each callback is called with every finished `Step`.
    """
    settings = with_config(config, {"eval": eval, "test": test, "out": out, **settings})
    eval, test, out = (settings.pop(name) for name in ("eval", "test", "out"))
    given, folder = Given.of(settings), RunFolder(out or _default_folder(data))
    with showing_messages(quiet) as warnings, folder.claimed():
        start = begin(folder, given, resume, resume_from, overwrite)
        corpus = read_corpus(data, eval, test, start)
        stage_model = str(folder.path / "model") if start.first_step else None
        setup = set_up(start, corpus, Device.choose(start.execution.device), stage_model)
        finished = start.has_nothing_to_do(setup.steps) or _train(folder, setup, callbacks, quiet, warnings)
        setup.device.release()
        if finished:
            _score_test(folder, setup, warnings)
    return Run(folder.path, start.execution.device, start.execution.memory)


def _train(folder: RunFolder, setup: Setup, callbacks: Sequence[Callback], quiet: bool, warnings: list[str]) -> bool:
    with loaded(setup, folder.path, timing_seconds=0) as learner:
        _show(setup, learner)
        session = _session(folder, setup, learner)
        finished = session.run(callbacks, quiet, model_bytes=4 * setup.memory.shape.weights)
        if finished:
            session.finish(partial(_save, setup, learner.job.module), warnings)
    return finished


def _default_folder(data: Source) -> Path:
    """A file named for its split takes the name of its folder."""
    if not isinstance(data, str | PathLike):
        return Path("runs", "data")
    path = Path(data).resolve()
    name = path.name.partition(".")[0]
    return Path("runs", (path.parent.name if name == "train" else name) or "data")


def _show(setup: Setup, learner: Learner) -> None:
    recipe = setup.recipe
    path = "tuned path" if "packing" in learner.speedups else "stock model, padded"
    log.info(f"Model:   {recipe.model}, {setup.memory.shape.weights / 1e6:,.1f}M weights; {path}")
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
    evaluation = _evaluation(corpus) if len(corpus.eval_rows) else None
    return Session.of(folder, setup.start, record, learner.job, learner.updater, learner.fit, setup.order, evaluation)


def _evaluation(corpus: Corpus) -> Evaluation:
    targets = corpus.examples.targets[corpus.eval_rows]

    def score(logits: Array) -> dict[str, float]:
        corpus.task.tune(logits, targets)
        return corpus.task.quick_scores(logits, targets)

    return Evaluation(corpus.eval_rows, score)


def _save(setup: Setup, model: models.Model, folder: Path, result: Result | None) -> dict[str, Any]:
    corpus, task, recipe, metrics = setup.corpus, setup.corpus.task, setup.recipe, {}
    if result:
        targets = corpus.examples.targets[corpus.eval_rows]
        task.tune(result.outputs, targets)
        metrics["eval"] = task.scores(result.outputs, targets, "the evaluation data")
    model.cpu()
    setup.device.release()
    unslice(model)
    task.hand_back(models.output_layer(model))
    setup.source.tokenizer.model_max_length = recipe.max_length
    models.save(model, setup.source.tokenizer, folder)
    usage = {"max_length": recipe.max_length, "precision": recipe.precision, "fitted": task.fitted}
    manifest.write(folder, schema=asdict(corpus.schema), **usage)
    return metrics


def _score_test(folder: RunFolder, setup: Setup, warnings: list[str]) -> None:
    """The score is that of the saved files, and nothing that goes wrong here can lose them."""
    if setup.corpus.test and (record := folder.record()):
        execution = replace(setup.start.execution, memory=setup.budget, micro_tokens=None)
        scores = Predictor.load(str(folder.path), execution, setup.memory.base).evaluate(*setup.corpus.test)
        setup.device.release()
        folder.write_metrics(folder.metrics() | {"test": scores})
        folder.write_record(replace(record, warnings=list(dict.fromkeys(record.warnings + warnings))))
