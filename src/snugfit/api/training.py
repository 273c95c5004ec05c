"""`snugfit.train`: a table and a model name in, an evaluated model out."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit import launchers
from snugfit.api import ending, parcels
from snugfit.api.corpus import Corpus, read_corpus
from snugfit.api.learner import Learner, loaded, planned
from snugfit.api.reports import refresh_report
from snugfit.api.run import Run
from snugfit.api.session import Session, new_record
from snugfit.api.setup import Setup, set_up
from snugfit.api.start import Start, begin
from snugfit.api.time_limit import seconds_to_measure
from snugfit.batching import Rows
from snugfit.config import Execution
from snugfit.config.given import Given, with_config
from snugfit.data.sources import Source, short_name
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.passes import Passes
from snugfit.engine.state import Callback
from snugfit.errors import SettingsError
from snugfit.kernels.verdicts import start_trials
from snugfit.messages import showing_messages
from snugfit.planning.plan import Plan
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import pack_rows
from snugfit.runtime.device import Device
from snugfit.runtime.joining import launched, started
from snugfit.runtime.team import Team
from snugfit.tracking import Tracking, tracking

log = logging.getLogger(__name__)
_TRIAL_ROWS = 16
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
    given, folder = Given.of(settings), RunFolder(out or launchers.output_folder() or Path("runs", short_name(data)))
    execution = Execution(**given.execution)
    with ExitStack() as stack:
        team = stack.enter_context(launched(execution.processes))
        if team.leads:
            warnings = stack.enter_context(showing_messages(quiet))
            stack.enter_context(folder.claimed())
            start = begin(folder, given, resume, resume_from, overwrite)
            watchers = Watchers(stack.enter_context(tracking(start.execution.track)), callbacks, quiet, warnings)
            stage_model = str(folder.path / "model") if start.first_step and not start.recipe.lora else None
            _start_trials(start, team)
            corpus, execution = read_corpus(data, eval, test, start, stage_model), start.execution
            _lead(stack.enter_context(started(team, execution.processes)), folder, start, corpus, stage_model, watchers)
    return Run(folder.path, execution.device, execution.memory)


@dataclass(frozen=True)
class Watchers:
    """Only the leader has any."""

    trackers: Tracking = field(default_factory=lambda: Tracking({}))
    callbacks: Sequence[Callback] = ()
    quiet: bool = True
    warnings: list[str] = field(default_factory=list)


def _start_trials(start: Start, team: Team) -> None:
    """The kernels are tried while the data is read. A model that needs another precision has its trials later."""
    if start.execution.speedups:
        device = Device.choose(start.execution.device, team.seat, team.seats)
        start_trials(device, start.recipe.precision or device.default_precision())


def _lead(team: Team, folder: RunFolder, start: Start, corpus: Corpus, model: str | None, watchers: Watchers) -> None:
    setup = set_up(start, corpus, Device.choose(start.execution.device, team.seat, team.seats), model, team)
    if not (finished := start.has_nothing_to_do(setup.steps)):
        # The others need the leader's choices, and to know of the user's metric without being able to call it.
        settled = replace(setup.start.execution, shard=setup.shard or "none")
        told = replace(start, execution=settled, own_metric=start.own_metric and float)
        with team.summoned(_follow, folder.path, told, parcels.bare(corpus), model):
            parcels.send(team, corpus)
            team.each(lambda: setup)
            finished = _train(team, folder, setup, watchers)
    setup.device.release()
    if finished:
        ending.score_test(folder, setup, team, watchers.warnings)
        watchers.trackers.log_scores(folder.metrics())
        refresh_report(folder.path)


def _follow(team: Team, path: Path, start: Start, corpus: Corpus, model: str | None) -> None:
    """On the leader's machine, the tokens are in the cache by now."""
    corpus, where = parcels.receive(team, corpus), (start.execution.device, team.seat, team.seats)
    setup = team.each(lambda: set_up(start, corpus, Device.choose(*where), model, team))
    _train(team, RunFolder(path), setup, Watchers())
    setup.device.release()


def _train(team: Team, folder: RunFolder, setup: Setup, watchers: Watchers) -> bool:
    with loaded(setup, folder.path, seconds_to_measure(setup), team) as learner:
        setup, plan = team.each(lambda: planned(setup, learner))
        _show(setup, learner, plan)
        session = _session(folder, setup, learner, plan)
        _try_own_metric(setup, learner, session.loop.passes)
        before = partial(setup.course.scores_before, session.loop.passes, learner.memory, learner.fit)
        model_bytes = 4 * learner.memory.shape.weights
        finished = session.run(watchers.callbacks, watchers.quiet, model_bytes, watchers.trackers, before)
        if finished:
            session.finish(partial(ending.save_model, setup, learner, session), watchers.warnings)
    return finished


def _show(setup: Setup, learner: Learner, plan: Plan) -> None:
    recipe = setup.recipe
    path = "tuned path" if "packing" in learner.speedups else "stock model, padded"
    rate = f"{recipe.lr:g}" + (f" (output layer x{recipe.head_factor:g})" if recipe.head_factor else "")
    log.info(f"Model:   {recipe.model}{f', LoRA of rank {recipe.lora_rank}' * recipe.lora}; {path}")
    log.info(
        f"Recipe:  batch {recipe.batch_size}, {setup.steps / setup.order.steps_per_epoch:.3g} epochs, "
        f"{recipe.optimizer}, lr {rate}, {recipe.schedule} schedule, {recipe.precision}, seed {recipe.seed}"
    )
    log.info(str(plan))


def _session(folder: RunFolder, setup: Setup, learner: Learner, plan: Plan) -> Session:
    corpus = setup.corpus
    record = new_record(
        setup.start,
        setup.recipe,
        learner.fit,
        keyed=learner.keyed,
        processes=setup.processes,
        schema=asdict(corpus.schema),
        data=corpus.fingerprints,
        held_out=pack_rows(corpus.eval_rows),
        steps=setup.steps,
        speedups=learner.speedups,
        base_checksum=learner.base_checksum,
        plan=asdict(plan),
    )
    rows, watched = setup.course.eval_rows, corpus.watched_rows(setup.recipe)
    on = partial(_evaluation, setup, learner)
    evaluation, whole = on(watched) if len(rows) else None, on(rows) if len(watched) < len(rows) else None
    parts = learner.job, learner.updater, learner.fit, setup.order
    return Session.of(folder, setup.start, record, *parts, evaluation, whole, learner.replay)


def _evaluation(setup: Setup, learner: Learner, rows: Rows) -> Evaluation:
    usual, extra = setup.course.evaluation(learner.memory, learner.fit, rows), setup.extra_metric

    def evaluate(passes: Passes) -> Result:
        result = usual(passes)
        if not (extra and math.isfinite(result.scores["loss"])):
            return result
        return replace(
            result, scores=passes.team.lead(lambda: extra.score(setup.course.answers(result, rows))) | result.scores
        )

    return evaluate


def _try_own_metric(setup: Setup, learner: Learner, passes: Passes) -> None:
    """A mistake in it shows now, and not after an epoch. A function may rightly fail on only a few rows."""
    if setup.extra_metric and setup.extra_metric.function and len(setup.course.eval_rows):
        rows = setup.corpus.watched_rows(setup.recipe)
        try:
            _evaluation(setup, learner, rows[:: 1 + len(rows) // _TRIAL_ROWS])(passes)
        except SettingsError:
            _evaluation(setup, learner, rows)(passes)
