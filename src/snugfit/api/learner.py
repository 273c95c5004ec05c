"""A set-up run's model: loaded, sped up, planned and ready for its first step."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from snugfit.api.session import holding
from snugfit.api.setup import Setup
from snugfit.engine.passes import Passes
from snugfit.engine.splitting import is_keyed
from snugfit.errors import FolderError
from snugfit.keys import Draw
from snugfit.models.source import Model, output_layer
from snugfit.optim.updater import Updater
from snugfit.planning.memory import ModelMemory, measure_kept
from snugfit.planning.plan import Plan
from snugfit.planning.planner import Fit
from snugfit.planning.timing import measure_step
from snugfit.runtime.device import changing_shapes
from snugfit.runtime.shelf import Shelf, raw_bytes, shelf_for
from snugfit.speedups.networks import Network, Packed, Padded
from snugfit.speedups.tuning import choose_network, probe_rows, slice_rows
from snugfit.tasks.text_job import TextJob

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Learner:
    job: TextJob
    updater: Updater
    fit: Fit
    plan: Plan
    speedups: list[str]
    keyed: bool
    base_checksum: int


@contextmanager
def loaded(setup: Setup, folder: Path | None, timing_seconds: float) -> Iterator[Learner]:
    """Inside, the budget holds. `folder` is where shelved tensors go."""
    setup.require_fit()
    with (
        holding(setup.device, setup.budget),
        changing_shapes(setup.memory.precision),
        closing(shelf_for(setup.device, folder)) as shelf,
    ):
        yield _load(setup, shelf, timing_seconds)


def _load(setup: Setup, shelf: Shelf, timing_seconds: float) -> Learner:
    recipe, device, task = setup.recipe, setup.device, setup.corpus.task
    model, checksum = _read_weights(setup)
    sliced = setup.slices and slice_rows(model, setup.tokens, shelf)
    for weight in model.parameters():
        # A copy lets go of the mapped file, whose pages would count as resident.
        weight.data = weight.data.to(device.torch, copy=True)
    model.to(device.torch)
    device.release()
    network: Network = Padded(model, device.torch)
    if setup.memory.family:
        network = choose_network(model, setup.tokens, device.torch, training=True)
    memory = setup.memory if sliced else replace(setup.memory, table=setup.memory.shape.table)
    if not (packed := isinstance(network, Packed)):
        memory = _corrected(replace(memory, family=None), setup, model, network)
    setup = replace(setup, memory=memory)
    fit = setup.require_fit()
    probe = probe_rows(setup.tokens)
    trial = TextJob(model, network, memory.cost, task, probe, setup.corpus.examples.targets[: len(probe.lengths)])
    keyed = packed or is_keyed(trial, np.arange(len(probe.lengths)), splittable=True)
    job = TextJob(model, network, memory.cost, task, setup.tokens, setup.corpus.examples.targets)
    updater = Updater(model, recipe.optimizer, recipe.weight_decay, shelf)
    device.release()
    passes = Passes(job, device, memory.precision, fit.ladder(), fit.guard())
    passes.allocate(updater)
    spent = setup.elapsed()
    plan = setup.plan(fit, *measure_step(passes, updater, setup.order, timing_seconds), measured=True, spent=spent)
    speedups = ["packing"] * packed + ["row slicing"] * sliced
    return Learner(job, updater, fit, plan, speedups, keyed, checksum)


def _read_weights(setup: Setup) -> tuple[Model, int]:
    task, start = setup.corpus.task, setup.start
    torch.manual_seed(setup.recipe.seed)
    model, trained = setup.source.load_for_training(task.labels, task.problem_type)
    task.take_over(output_layer(model), trained)
    checksum = zlib.crc32(raw_bytes(model.get_input_embeddings().weight))
    if start.checkpoint and start.previous and checksum != start.previous.base_checksum:
        raise FolderError(
            f"Cannot resume with another recipe: --model {setup.source.name} does not hold the weights that the run "
            f"started from ({start.previous.recipe.model}). Give that model, or start afresh with --overwrite."
        )
    return model, checksum


def _corrected(memory: ModelMemory, setup: Setup, model: Model, network: Network) -> ModelMemory:
    """An architecture that snugfit does not know is measured on two rows of typical length."""
    rows = np.argsort(setup.tokens.lengths)[len(setup.tokens.lengths) // 2 :][:2]
    probe = setup.tokens.take(rows, np.full(len(rows), 48))
    kept = measure_kept(model.train(), lambda: network(probe, Draw(0, 0, np.arange(len(rows)))))
    plain = replace(memory, precision="fp32")
    return replace(memory, correction=kept / plain.kept(plain.cost.of(probe.lengths[:, None])))
