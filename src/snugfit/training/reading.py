"""A run's model, read from its files and adapted, and what it is once loaded."""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from snugfit.engine.objective import Objective
from snugfit.engine.replay import Replay
from snugfit.errors import FolderError
from snugfit.models.adapters import Adapter, adapt
from snugfit.models.source import Model
from snugfit.optim.updater import Updater
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.runtime.offload import raw_bytes
from snugfit.sharding.stored import StoredWeights, as_stored
from snugfit.training.run_spec import RunSpec


@dataclass(frozen=True)
class LoadedModel:
    """`pace` is the time of a token's passes, and of an update. `spent` is that of setting up, without measuring it."""

    objective: Objective
    adapter: Adapter | None
    updater: Updater
    memory: ModelMemory
    memory_plan: MemoryPlan
    pace: tuple[float, float]
    speedups: list[str]
    keyed: bool
    base_checksum: int
    spent: float
    replay: Replay | None = None


def read_weights(run_spec: RunSpec, folder: Path | None) -> tuple[Model, Adapter | None, int, StoredWeights | None]:
    """A later stage of a LoRA run goes on from the base model and the saved adapter.

    Return the model, its adapter, its checksum, and the weights that a sharded run has not read yet.
    """
    task, start = run_spec.task, run_spec.start
    torch.manual_seed(run_spec.recipe.seed)
    # An adapter is merged into its base as it loads.
    with as_stored(run_spec.source.folder) if run_spec.shard and not run_spec.source.adapter else nullcontext():
        model, new = task.read_model()
    stored = StoredWeights.taken_from(model, new) if run_spec.shard else None
    checksum = zlib.crc32(raw_bytes(run_spec.source.identifying_weight(model, new)))
    with run_spec.source.failing(task.head, "cannot be adapted"):
        adapter = adapt(model, task.head, run_spec.recipe, new, run_spec.added_tokens)
    goes_on = bool(adapter and start.first_step)
    if (start.checkpoint or goes_on) and start.previous and checksum != start.previous.base_checksum:
        raise FolderError(
            f"Cannot resume with different settings: --model {run_spec.source.name} does not hold the weights that "
            f"the run started from ({start.previous.recipe.model}). Give that model, or start over with --overwrite."
        )
    if adapter and folder and goes_on:
        adapter.load(folder / "adapter")
    task.take_over(model, trained=goes_on)
    return model, adapter, checksum, stored
