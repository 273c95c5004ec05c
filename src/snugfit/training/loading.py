"""A set-up run's model: loaded, sped up, planned and ready for its first step."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.objective import Objective
from snugfit.engine.splitting import is_keyed
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import ModelError
from snugfit.kernels import TWINS, cpu
from snugfit.models import quantized
from snugfit.models.adapters import rate_factors
from snugfit.models.layers import matrices, own_weights
from snugfit.models.placing import move
from snugfit.models.shape import Shape
from snugfit.models.source import Model
from snugfit.optim.flat import FlatUpdater
from snugfit.optim.lazy import LazyUpdater
from snugfit.optim.optimizers import Projection
from snugfit.optim.overlap import Overlap
from snugfit.optim.updater import Updater
from snugfit.planning.memory import ModelMemory, measure_kept
from snugfit.planning.plan import Plan
from snugfit.planning.planner import MemoryPlan
from snugfit.planning.timing import measure_step
from snugfit.runtime.device import Device, changing_shapes
from snugfit.runtime.offload import OffloadStore, offload_store_for
from snugfit.speedups import prefixes
from snugfit.speedups.bucketed import Bucketed
from snugfit.speedups.families import family_of
from snugfit.speedups.families.base import Decoder
from snugfit.speedups.fixed import Fixed
from snugfit.speedups.fused import Fused
from snugfit.speedups.networks import Packed
from snugfit.speedups.projections import WeightCopies
from snugfit.speedups.tuning import probe_places, slice_rows
from snugfit.training import trials
from snugfit.training.reading import LoadedModel, read_weights
from snugfit.training.run_spec import RunSpec
from snugfit.training.runner import holding
from snugfit.training.shaping import plan_buckets, replay_for
from snugfit.training.sharded import load_sharded
from snugfit.training.time_limit import timed
from snugfit.utils.rng import RngKey

log = logging.getLogger(__name__)


def planned(run_spec: RunSpec, loaded_model: LoadedModel) -> tuple[RunSpec, Plan]:
    """With the steps that --time allows."""
    measured = not (run_spec.shard or run_spec.is_fixed)
    settled, plan = timed(
        replace(run_spec, memory=loaded_model.memory),
        loaded_model.memory_plan,
        loaded_model.pace,
        measured,
        loaded_model.spent,
    )
    return replace(settled, memory=run_spec.memory), plan


@contextmanager
def loaded(
    run_spec: RunSpec, folder: Path | None, timing_seconds: float, process_group: ProcessGroup | None = None
) -> Iterator[LoadedModel]:
    """Inside, the budget holds. `folder` is the run's, where offloaded tensors go."""
    process_group = process_group or ProcessGroup()
    process_group.each(run_spec.require_memory_plan)
    with (
        holding(run_spec.device, run_spec.budget),
        changing_shapes(run_spec.memory.precision, convolves=run_spec.memory.convolves),
        closing(offload_store_for(run_spec.device, folder if folder and folder.is_dir() else None)) as offload_store,
    ):
        with trials.refusing(run_spec):
            if run_spec.shard:
                loaded_model = load_sharded(run_spec, folder, offload_store, process_group)
            else:
                load = _load_fixed if run_spec.is_fixed else _load
                loaded_model = process_group.each(
                    lambda: load(run_spec, folder, offload_store, timing_seconds, process_group)
                )
        network = getattr(loaded_model.objective, "network", None)
        if isinstance(network, Packed) and network.shares and isinstance(network.family, Decoder):
            loaded_model.speedups.append(prefixes.NAME)
        # A machine with no compiler adds the same gradients as the others.
        shared = [name for name in loaded_model.speedups if name != cpu.NAME]
        if len(set(process_group.gather((loaded_model.base_checksum, *shared)))) > 1:
            raise ModelError(
                f"{run_spec.source.name} is not the same model on every machine. Put the same model files and library "
                "versions on all of them."
            )
        microbatches, footprint, pace, spent = process_group.tell(
            (
                loaded_model.memory_plan.microbatches,
                loaded_model.memory_plan.footprint,
                loaded_model.pace,
                loaded_model.spent,
            )
        )
        try:
            yield replace(
                loaded_model,
                memory_plan=replace(loaded_model.memory_plan, microbatches=microbatches, footprint=footprint),
                pace=pace,
                spent=spent,
            )
        finally:
            if loaded_model.replay:
                loaded_model.replay.release()


def _load_fixed(
    run_spec: RunSpec,
    folder: Path | None,
    offload_store: OffloadStore,
    timing_seconds: float,
    process_group: ProcessGroup,
) -> LoadedModel:
    """Each trial would compile a shape of its own, so they run before the model leaves the CPU, or not at all."""
    recipe, device, task, memory_plan = run_spec.recipe, run_spec.device, run_spec.task, run_spec.memory_plan()
    model, adapter, checksum, _ = read_weights(run_spec, folder)
    sliced = run_spec.slices and slice_rows(model, task.tokens, task.census(), offload_store)
    objective: Any = task.objective(model, replace(run_spec.memory, device=Device("cpu")))[0]
    rows, limits = probe_places(task.lengths[:, 0])
    keyed = is_keyed(task.trial(objective, rows, limits), np.arange(len(rows)), splittable=True)
    bucketed = _bucketed(run_spec, model, memory_plan, process_group)
    _place(model, run_spec)
    memory = replace(run_spec.memory, shapes=run_spec.shapes(memory_plan.microbatches[0]))
    objective.cost = replace(memory.cost, packed=bucketed.buckets.cost if bucketed else None)
    objective.use(Fixed.of(model, device, memory.cost))
    objective.shaped = bucketed or objective.shaped
    if device.kind == "xla":
        factors = rate_factors(model, recipe)
        updater: Updater = LazyUpdater(model, recipe.optimizer, recipe.weight_decay, device, process_group, factors)
    else:
        updater = _updater(model, run_spec, memory_plan, offload_store, process_group)
    replay = (
        replay_for(run_spec, objective, memory_plan.microbatches[0], process_group, None)
        if memory_plan.microbatches[0].graphs
        else None
    )
    speedups, pace = (
        ["fixed shapes"] + ["packing"] * bool(bucketed) + ["row slicing"] * sliced,
        run_spec.estimated_pace(memory_plan),
    )
    return LoadedModel(
        objective, adapter, updater, memory, memory_plan, pace, speedups, keyed, checksum, run_spec.elapsed(), replay
    )


def _bucketed(run_spec: RunSpec, model: Model, memory_plan: MemoryPlan, process_group: ProcessGroup) -> Bucketed | None:
    """The padding-free path for training in fixed shapes, if it passes its check on the CPU and a few buckets serve."""
    start, microbatch, family = run_spec.start, memory_plan.microbatches[0], family_of(model, run_spec.task.head)
    was_padded = start.checkpoint and start.previous and "packing" not in start.previous.speedups
    if not (family and family.has_own_layers and start.execution.speedups) or was_padded:
        return None
    # Autograd serves only the devices that have started by its first backward pass, which this check would be.
    torch.zeros(1).to(run_spec.device.torch)
    memory = replace(run_spec.memory, family=family, kernels=TWINS, chunked=True)
    objective: Any = run_spec.task.objective(model, replace(memory, device=Device("cpu")))[0]
    if not isinstance(objective.network, Fused):
        return None
    buckets = plan_buckets(run_spec, objective, memory.cost, microbatch, process_group)
    network = Fused(family, run_spec.device.torch, copies=WeightCopies(keeps=False))
    return Bucketed(network, buckets) if buckets else None


def _updater(
    model: Model, run_spec: RunSpec, memory_plan: MemoryPlan, offload_store: OffloadStore, process_group: ProcessGroup
) -> Updater:
    recipe = run_spec.recipe
    projection = Projection([m.weight for m in matrices(model).values()], recipe.galore_rank or 0, recipe.galore_every)
    given = (
        model,
        recipe.optimizer,
        recipe.weight_decay,
        offload_store,
        projection,
        process_group,
        rate_factors(model, recipe),
    )
    speedups = run_spec.start.execution.speedups
    updater = (FlatUpdater if run_spec.device.kind == "cuda" and speedups else Updater)(*given)
    if isinstance(updater, FlatUpdater):
        updater.records = memory_plan.microbatches[0].graphs
    if speedups:
        updater.overlap = Overlap(process_group, own_weights(model))
    return updater


def _load(
    run_spec: RunSpec,
    folder: Path | None,
    offload_store: OffloadStore,
    timing_seconds: float,
    process_group: ProcessGroup,
) -> LoadedModel:
    device, task = run_spec.device, run_spec.task
    model, adapter, checksum, _ = read_weights(run_spec, folder)
    memory = replace(run_spec.memory, shape=Shape.of(model, task.head))
    sliced = run_spec.slices and slice_rows(model, task.tokens, task.census(), offload_store)
    _place(model, run_spec)
    objective: Any
    objective, speedups = task.objective(model, memory)
    memory = replace(
        memory.running(objective.network),
        table=memory.table if sliced else memory.shape.table,
        chunked="chunked loss" in speedups,
    )
    if not (packed := bool(memory.family and memory.family.has_own_layers)):
        memory = _corrected(memory, run_spec, objective)
    run_spec, objective.cost = replace(run_spec, memory=memory), memory.cost
    memory_plan = run_spec.require_memory_plan()
    rows, limits = probe_places(task.lengths[:, 0])
    keyed = packed or is_keyed(task.trial(objective, rows, limits), np.arange(len(rows)), splittable=True)
    updater, replay = _updater(model, run_spec, memory_plan, offload_store, process_group), None
    if (
        memory_plan.microbatches[0].graphs
        and packed
        and (buckets := plan_buckets(run_spec, objective, objective.cost, memory_plan.microbatches[0], process_group))
    ):
        objective.shaped, replay = (
            Bucketed(objective.network, buckets),
            replay_for(run_spec, objective, memory_plan.microbatches[0], process_group, buckets),
        )
    device.release()
    step_runner = StepRunner(
        objective, device, memory.precision, memory_plan.fallback(), memory_plan.watchdog(), replay=replay
    )
    trials.try_out(run_spec, step_runner, memory_plan)
    step_runner.allocate(updater)
    spent = run_spec.elapsed()
    pace = measure_step(step_runner, updater, run_spec.sampler, timing_seconds)
    return LoadedModel(
        objective,
        adapter,
        updater,
        memory,
        memory_plan,
        pace,
        speedups + [cpu.NAME] * isinstance(memory.kernels, cpu.CpuKernels) + ["row slicing"] * sliced,
        keyed,
        checksum,
        spent,
        replay,
    )


def _place(model: Model, run_spec: RunSpec) -> None:
    recipe, device = run_spec.recipe, run_spec.device
    if run_spec.memory.storage != "fp32":
        quantized.narrow(model, run_spec.memory.storage, device.torch)
    for weight in model.parameters() if device.kind != "xla" else ():
        # A copy lets go of the mapped file, whose pages would count as resident. Under LoRA they are the only copy.
        weight.data = weight.data.to(device.torch, copy=not recipe.lora)
    move(model, device.torch)
    device.release()


def _corrected(memory: ModelMemory, run_spec: RunSpec, objective: Objective) -> ModelMemory:
    """An architecture that snugfit does not know is measured on two rows of typical length."""
    lengths = run_spec.task.lengths[:, 0]
    rows = np.argsort(lengths)[len(lengths) // 2 :][:2]
    trial, slots = run_spec.task.trial(objective, rows, np.full(len(rows), 48)), np.arange(len(rows))
    kept = measure_kept(objective.module.train(), lambda: trial.forward(slots, RngKey(0, 0, slots)))
    plain = replace(memory, precision="fp32")
    correction = kept / plain.kept(plain.cost.of(trial.lengths))
    # Frozen layers keep nothing, but their pass takes memory too.
    return replace(memory, correction=max(1, correction) if run_spec.task.head.reads_media else correction)
