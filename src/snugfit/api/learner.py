"""A set-up run's model: loaded, sped up, planned and ready for its first step."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit import sharding
from snugfit.api.session import holding
from snugfit.api.setup import Setup
from snugfit.api.shaping import plan_buckets, replay_for
from snugfit.api.time_limit import timed
from snugfit.engine.checkpoints import Checkpoints
from snugfit.engine.job import Job
from snugfit.engine.passes import Passes
from snugfit.engine.replay import Replay
from snugfit.engine.splitting import is_keyed
from snugfit.errors import FolderError, ModelError
from snugfit.kernels import TWINS
from snugfit.keys import Draw
from snugfit.models import narrow
from snugfit.models.adapters import Adapter, adapt, rate_factors
from snugfit.models.layers import matrices
from snugfit.models.placing import move
from snugfit.models.shape import Shape
from snugfit.models.source import Model
from snugfit.optim.flat import FlatUpdater
from snugfit.optim.lazy import LazyUpdater
from snugfit.optim.optimizers import Projection
from snugfit.optim.updater import Updater
from snugfit.planning.memory import ModelMemory, measure_kept
from snugfit.planning.plan import Plan
from snugfit.planning.planner import Fit
from snugfit.planning.timing import measure_step
from snugfit.runs.folder import RunFolder
from snugfit.runtime.device import Device, changing_shapes
from snugfit.runtime.shelf import HostShelf, Shelf, raw_bytes, shelf_for
from snugfit.runtime.team import Team
from snugfit.speedups.bucketed import Bucketed
from snugfit.speedups.families import family_of
from snugfit.speedups.fixed import Fixed
from snugfit.speedups.fused import Fused
from snugfit.speedups.projections import WeightCopies
from snugfit.speedups.tuning import probe_places, slice_rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Learner:
    """`pace` is the time of a token's passes, and of an update. `spent` is that of setting up, without measuring it."""

    job: Job
    adapter: Adapter | None
    updater: Updater
    memory: ModelMemory
    fit: Fit
    pace: tuple[float, float]
    speedups: list[str]
    keyed: bool
    base_checksum: int
    spent: float
    replay: Replay | None = None


def planned(setup: Setup, learner: Learner) -> tuple[Setup, Plan]:
    """With the steps that --time allows."""
    measured = not (setup.shard or setup.is_fixed)
    settled, plan = timed(replace(setup, memory=learner.memory), learner.fit, learner.pace, measured, learner.spent)
    return replace(settled, memory=setup.memory), plan


@contextmanager
def loaded(setup: Setup, folder: Path | None, timing_seconds: float, team: Team | None = None) -> Iterator[Learner]:
    """Inside, the budget holds. `folder` is the run's, where shelved tensors go."""
    team = team or Team()
    team.each(setup.require_fit)
    with (
        holding(setup.device, setup.budget),
        changing_shapes(setup.memory.precision),
        closing(shelf_for(setup.device, folder if folder and folder.is_dir() else None)) as shelf,
    ):
        if setup.shard:
            learner = _load_sharded(setup, folder, shelf, team)
        else:
            learner = team.each(
                lambda: (_load_fixed if setup.is_fixed else _load)(setup, folder, shelf, timing_seconds, team)
            )
        if len(set(team.gather((learner.base_checksum, *learner.speedups)))) > 1:
            raise ModelError(f"{setup.source.name} is not the same model on every machine. Copy it, and its libraries.")
        rungs, footprint, pace, spent = team.tell(
            (learner.fit.rungs, learner.fit.footprint, learner.pace, learner.spent)
        )
        try:
            yield replace(learner, fit=replace(learner.fit, rungs=rungs, footprint=footprint), pace=pace, spent=spent)
        finally:
            if learner.replay:
                learner.replay.release()


def _load_sharded(setup: Setup, folder: Path | None, shelf: Shelf, team: Team) -> Learner:
    """No process may have room to try the whole model, so the plan is that from its config."""
    recipe, course, fit = setup.recipe, setup.course, setup.fit()
    model, adapter, checksum = team.each(lambda: _read_weights(setup, folder))
    sliced = setup.slices and slice_rows(model, course.tokens, shelf)
    updater = sharding.shard(model, recipe, setup.start.execution, setup.device, team)
    job, (rows, limits) = course.job(model, setup.memory)[0], probe_places(course.lengths[:, 0])
    keyed = is_keyed(course.trial(job, rows, limits), np.arange(len(rows)), splittable=True)
    # Masks are keyed by head, and each process counts its own heads from 0.
    keyed &= not (setup.shard == "tensor" and vars(model.config).get("attention_dropout"))
    speedups, pace = ["row slicing"] * sliced, setup.estimated_pace(fit)
    return Learner(job, adapter, updater, setup.memory, fit, pace, speedups, keyed, checksum, setup.elapsed())


def _load_fixed(setup: Setup, folder: Path | None, shelf: Shelf, timing_seconds: float, team: Team) -> Learner:
    """Each trial would compile a shape of its own, so they run before the model leaves the CPU, or not at all."""
    recipe, device, course, fit = setup.recipe, setup.device, setup.course, setup.fit()
    model, adapter, checksum = _read_weights(setup, folder)
    sliced = setup.slices and slice_rows(model, course.tokens, shelf)
    job: Any = course.job(model, replace(setup.memory, device=Device("cpu")))[0]
    rows, limits = probe_places(course.lengths[:, 0])
    keyed = is_keyed(course.trial(job, rows, limits), np.arange(len(rows)), splittable=True)
    bucketed = _bucketed(setup, model, fit, team)
    _place(model, setup)
    memory = replace(setup.memory, shapes=setup.shapes(fit.rungs[0]))
    job.cost = replace(memory.cost, packed=bucketed.buckets.cost if bucketed else None)
    job.use(Fixed.of(model, device, memory.cost))
    job.shaped = bucketed or job.shaped
    if device.kind == "xla":
        factors = rate_factors(model, recipe)
        updater: Updater = LazyUpdater(model, recipe.optimizer, recipe.weight_decay, device, team, factors)
    else:
        updater = _updater(model, setup, fit, shelf, team)
    replay = replay_for(setup, job, fit.rungs[0], team, None) if fit.rungs[0].graphs else None
    speedups, pace = (
        ["fixed shapes"] + ["packing"] * bool(bucketed) + ["row slicing"] * sliced,
        setup.estimated_pace(fit),
    )
    return Learner(job, adapter, updater, memory, fit, pace, speedups, keyed, checksum, setup.elapsed(), replay)


def _bucketed(setup: Setup, model: Model, fit: Fit, team: Team) -> Bucketed | None:
    """The tuned path for training in fixed shapes, if it passes its check on the CPU and a few buckets serve."""
    start, rung, family = setup.start, fit.rungs[0], family_of(model, setup.course.head)
    was_padded = start.checkpoint and start.previous and "packing" not in start.previous.speedups
    if not (family and start.execution.speedups) or was_padded:
        return None
    # Autograd serves only the devices that have started by its first backward pass, which this check would be.
    torch.zeros(1).to(setup.device.torch)
    memory = replace(setup.memory, family=family, kernels=TWINS, chunked=True)
    job: Any = setup.course.job(model, replace(memory, device=Device("cpu")))[0]
    if not isinstance(job.network, Fused):
        return None
    buckets = plan_buckets(setup, job, memory.cost, rung, team)
    network = Fused(family, setup.device.torch, copies=WeightCopies(keeps=False))
    return Bucketed(network, buckets) if buckets else None


def _updater(model: Model, setup: Setup, fit: Fit, shelf: Shelf, team: Team) -> Updater:
    recipe = setup.recipe
    projection = Projection([m.weight for m in matrices(model).values()], recipe.galore_rank or 0, recipe.galore_every)
    given = model, recipe.optimizer, recipe.weight_decay, shelf, projection, team, rate_factors(model, recipe)
    if setup.device.kind != "cuda" or not setup.start.execution.speedups:
        return Updater(*given)
    updater = FlatUpdater(*given)
    updater.records = fit.rungs[0].graphs
    return updater


def stock_model(setup: Setup, learner: Learner, folder: RunFolder, step: int) -> tuple[Model, Adapter | None]:
    """The trained model, whole. A sharded one is read again, with the weights that the team left as the best."""
    if not setup.shard:
        return learner.job.module, learner.adapter
    (model, adapter, _), shelf = _read_weights(setup, folder.path), HostShelf()
    if "row slicing" in learner.speedups:
        slice_rows(model, setup.course.tokens, shelf)
    for weight in model.parameters():
        weight.data = weight.data.clone()  # Off the mapped file.
    Checkpoints(folder.checkpoints).restore_best(model, Updater(model, "sgd", 0, shelf), step)
    return model, adapter


def _load(setup: Setup, folder: Path | None, shelf: Shelf, timing_seconds: float, team: Team) -> Learner:
    device, course = setup.device, setup.course
    model, adapter, checksum = _read_weights(setup, folder)
    memory = replace(setup.memory, shape=Shape.of(model, course.head))
    sliced = setup.slices and slice_rows(model, course.tokens, shelf)
    _place(model, setup)
    job: Any
    job, speedups = course.job(model, memory)
    memory = replace(
        memory.running(job.network),
        table=memory.table if sliced else memory.shape.table,
        chunked="chunked loss" in speedups,
    )
    if not (packed := "packing" in speedups):
        memory = _corrected(memory, setup, job)
    setup, job.cost = replace(setup, memory=memory), memory.cost
    fit = setup.require_fit()
    rows, limits = probe_places(course.lengths[:, 0])
    keyed = packed or is_keyed(course.trial(job, rows, limits), np.arange(len(rows)), splittable=True)
    updater, replay = _updater(model, setup, fit, shelf, team), None
    if fit.rungs[0].graphs and packed and (buckets := plan_buckets(setup, job, job.cost, fit.rungs[0], team)):
        job.shaped, replay = Bucketed(job.network, buckets), replay_for(setup, job, fit.rungs[0], team, buckets)
    device.release()
    passes = Passes(job, device, memory.precision, fit.ladder(), fit.guard(), replay=replay)
    passes.allocate(updater)
    spent = setup.elapsed()
    pace = measure_step(passes, updater, setup.order, timing_seconds)
    return Learner(
        job, adapter, updater, memory, fit, pace, speedups + ["row slicing"] * sliced, keyed, checksum, spent, replay
    )


def _read_weights(setup: Setup, folder: Path | None) -> tuple[Model, Adapter | None, int]:
    """A later stage of a LoRA run goes on from the base model and the saved adapter."""
    course, start = setup.course, setup.start
    torch.manual_seed(setup.recipe.seed)
    model, new = course.read_model()
    adapter = adapt(model, course.head, setup.recipe, new)
    goes_on = bool(adapter and start.first_step)
    checksum = zlib.crc32(raw_bytes(model.get_input_embeddings().weight))
    if (start.checkpoint or goes_on) and start.previous and checksum != start.previous.base_checksum:
        raise FolderError(
            f"Cannot resume with another recipe: --model {setup.source.name} does not hold the weights that the run "
            f"started from ({start.previous.recipe.model}). Give that model, or start afresh with --overwrite."
        )
    if adapter and folder and goes_on:
        adapter.load(folder / "adapter")
    course.take_over(model, trained=goes_on)
    return model, adapter, checksum


def _place(model: Model, setup: Setup) -> None:
    recipe, device = setup.recipe, setup.device
    if setup.memory.storage != "fp32":
        narrow.narrow(model, setup.memory.storage, device.torch)
    for weight in model.parameters() if device.kind != "xla" else ():
        # A copy lets go of the mapped file, whose pages would count as resident. Under LoRA they are the only copy.
        weight.data = weight.data.to(device.torch, copy=not recipe.lora)
    move(model, device.torch)
    device.release()


def _corrected(memory: ModelMemory, setup: Setup, job: Job) -> ModelMemory:
    """An architecture that snugfit does not know is measured on two rows of typical length."""
    lengths = setup.course.lengths[:, 0]
    rows = np.argsort(lengths)[len(lengths) // 2 :][:2]
    trial, slots = setup.course.trial(job, rows, np.full(len(rows), 48)), np.arange(len(rows))
    kept = measure_kept(job.module.train(), lambda: trial.forward(slots, Draw(0, 0, slots)))
    plain = replace(memory, precision="fp32")
    return replace(memory, correction=kept / plain.kept(plain.cost.of(trial.lengths)))
