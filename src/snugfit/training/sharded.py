"""A run's model that no process holds whole: loading it, and putting it together to save it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit import sharding
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.checkpoints import Checkpoints
from snugfit.engine.splitting import is_keyed
from snugfit.kernels import cpu
from snugfit.models.adapters import Adapter
from snugfit.models.source import Model
from snugfit.optim.updater import Updater
from snugfit.runs.folder import RunFolder
from snugfit.runtime.offload import HostOffloadStore, OffloadStore
from snugfit.sharding.stored import StoredWeights
from snugfit.speedups.fused import Fused
from snugfit.speedups.slicing import SlicedEmbedding
from snugfit.speedups.tuning import probe_places, slice_rows
from snugfit.training.reading import LoadedModel, read_weights
from snugfit.training.run_spec import RunSpec

_SMALLEST_FILE = 2**26


def load_sharded(
    run_spec: RunSpec, folder: Path | None, offload_store: OffloadStore, process_group: ProcessGroup
) -> LoadedModel:
    """The speed-ups are checked before any weight is cut, so each process can do that alone."""
    model, adapter, checksum, stored = process_group.each(lambda: read_weights(run_spec, folder))
    assert stored
    objective, speedups, keyed = process_group.each(lambda: _tuned(run_spec, model, stored, offload_store))
    memory = replace(run_spec.memory.running(objective.network), chunked="chunked loss" in speedups)
    run_spec, objective.cost = replace(run_spec, memory=memory), memory.cost
    memory_plan = process_group.each(run_spec.require_memory_plan)
    if isinstance(objective.network, Fused):
        objective.network.copies.forget()
    if "chunked loss" in speedups and str(run_spec.shard).startswith("zero"):
        objective.vocabulary = replace(objective.vocabulary, in_place=False)
    given = run_spec.recipe, run_spec.start.execution, run_spec.device, process_group, memory.precision
    updater = sharding.shard(model, stored, *given)
    run_spec.device.release()
    # Masks are keyed by head, and each process counts its own heads from 0.
    keyed &= not (run_spec.shard == "tensor" and vars(model.config).get("attention_dropout"))
    speedups += [cpu.NAME] * isinstance(memory.kernels, cpu.CpuKernels)
    speedups += ["row slicing"] * isinstance(model.get_input_embeddings(), SlicedEmbedding)
    pace = run_spec.estimated_pace(memory_plan)
    return LoadedModel(
        objective, adapter, updater, memory, memory_plan, pace, speedups, keyed, checksum, run_spec.elapsed()
    )


def _tuned(
    run_spec: RunSpec, model: Model, stored: StoredWeights, offload_store: OffloadStore
) -> tuple[Any, list[str], bool]:
    """The objective, its speed-ups, and whether all its randomness is keyed."""
    task = run_spec.task
    if run_spec.slices:
        _slice(run_spec, model, stored, offload_store)
    stored.move_the_rest(model, run_spec.device.torch)
    with stored.standing_in(model, run_spec.device.torch):
        (objective, speedups), (rows, limits) = task.objective(model, run_spec.memory), probe_places(task.lengths[:, 0])
        trial = task.trial(objective, rows, limits)
        return objective, speedups, "packing" in speedups or is_keyed(trial, np.arange(len(rows)), splittable=True)


def _slice(run_spec: RunSpec, model: Model, stored: StoredWeights, offload_store: OffloadStore) -> None:
    with stored.standing_in(model, torch.device("cpu")):
        slice_rows(model, run_spec.task.tokens, run_spec.task.census(), offload_store)


@contextmanager
def whole_model(
    run_spec: RunSpec, loaded_model: LoadedModel, folder: RunFolder, step: int
) -> Iterator[tuple[Model, Adapter | None]]:
    """Read again, with the weights that were saved as the best. Its layers' matrices are on disk.

    The sharded model's weights are freed first.
    """
    if not str(run_spec.shard).startswith("zero"):  # DeepSpeed's own buffers would stay in any case.
        for weight in loaded_model.objective.module.parameters():
            getattr(weight, "_local_tensor", weight).untyped_storage().resize_(0)
    run_spec.device.release()
    (model, adapter, _, stored), offload_store = read_weights(run_spec, folder.path), HostOffloadStore()
    assert stored
    if "row slicing" in loaded_model.speedups:
        _slice(run_spec, model, stored, offload_store)
    stored.move_the_rest(model, torch.device("cpu"))
    with stored.on_disk(folder.path):
        Checkpoints(folder.checkpoints).restore_best(model, Updater(model, "sgd", 0, offload_store), step)
        yield model, adapter


def largest_file(run_spec: RunSpec) -> int | None:
    """The weights of a file are resident while it is written."""
    if not (run_spec.shard and run_spec.device.is_cpu):
        return None
    return max(_SMALLEST_FILE, (run_spec.budget - run_spec.device.used()) // 2)
