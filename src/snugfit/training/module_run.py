"""The steps of `snugfit.fit` once its rows are at hand: set up, plan and save."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_model, save_model
from torch import nn

from snugfit.batching import BatchSampler, SequentialSampler
from snugfit.data.store.shuffling import Shuffled
from snugfit.engine.loop import Result, on_outputs
from snugfit.engine.splitting import can_split, is_keyed, untouched
from snugfit.errors import SettingsError
from snugfit.optim.optimizers import Projection
from snugfit.optim.updater import Updater
from snugfit.planning.memory import WARM_UP, measure_kept, training_footprint
from snugfit.planning.planner import MemoryPlan, Planner
from snugfit.runs import manifest
from snugfit.runs.folder import RunFolder
from snugfit.runtime.device import Device
from snugfit.runtime.offload import offload_store_for
from snugfit.training import defaults
from snugfit.training.module_objective import ModuleObjective
from snugfit.training.runner import Runner, holding, new_record
from snugfit.training.start import RunStart
from snugfit.training.validation import check_device
from snugfit.utils.rng import RngKey

log = logging.getLogger(__name__)
_PROBE_ROWS = 4


def module_runner(
    folder: RunFolder, start: RunStart, objective: ModuleObjective, training: Any, device: Device, stack: ExitStack
) -> Runner | None:
    """None if the run is already finished."""
    size, is_stream = len(training), isinstance(training, Shuffled)
    recipe = defaults.with_length(start.recipe, size)
    recipe = replace(
        recipe, lr=recipe.lr or 1e-3, precision=recipe.precision or device.default_precision(), metric="loss"
    )
    check_device(recipe, device)
    linear = [part.weight for part in objective.module.modules() if isinstance(part, nn.Linear)]
    recipe = replace(recipe, galore_rank=defaults.galore_rank(recipe, max((min(w.shape) for w in linear), default=0)))
    held = np.arange(size, len(objective.lengths))
    if not len(held) and (recipe.patience or recipe.eval_every):
        raise SettingsError("patience and eval_every need validation rows. Give them with eval=.")
    data = {"training": {"rows": 0 if is_stream else size}, "evaluation": {"rows": len(held)} if len(held) else None}
    start.require_same_data(data)
    sampler = (SequentialSampler if is_stream else BatchSampler)(np.arange(size), recipe.batch_size or 0, recipe.seed)
    steps = defaults.total_steps(recipe, sampler)
    if start.first_step:
        load_model(objective.module, folder.path / "model" / "model.safetensors")
    budget = start.execution.memory or device.default_budget()
    stack.enter_context(holding(device, budget))
    objective.module.to(device.torch)
    if start.has_nothing_to_do(steps):
        return None
    probe = sampler.at(0)[:_PROBE_ROWS]
    if not (splittable := can_split(objective, probe)):
        log.info("A row's loss depends on the other rows of its batch, so batches are not split into micro-batches.")
    planned = _plan(start, objective, sampler, device, budget, splittable)
    record = new_record(start, recipe, planned, keyed=is_keyed(objective, probe, splittable), data=data, steps=steps)
    offload_store = stack.enter_context(closing(offload_store_for(device, folder.path)))
    projection = Projection(linear, recipe.galore_rank or 0, recipe.galore_every)
    updater = Updater(objective.module, recipe.optimizer, recipe.weight_decay, offload_store, projection)
    evaluation = on_outputs(held, lambda outputs: {}) if len(held) else None
    return Runner.of(folder, start, record, objective, updater, planned, sampler, evaluation)


def _plan(
    start: RunStart, objective: ModuleObjective, sampler: BatchSampler, device: Device, budget: int, splittable: bool
) -> MemoryPlan:
    probe = sampler.at(0)[:_PROBE_ROWS]
    with untouched(objective.module, training=True):
        kept = measure_kept(objective.module, lambda: objective.forward(probe, RngKey(0, 0, np.arange(len(probe)))))
    sizes = [weight.nbytes for weight in objective.module.parameters() if weight.requires_grad]
    device.release()
    other = max(0, device.used() - sum(sizes)) + WARM_UP + max(sizes)
    # A backward pass also holds the gradients of the activations that it is working on.
    per_row = 1.5 * kept / len(probe)
    planner = Planner(
        lambda microbatch: training_footprint(
            sum(sizes),
            max(sizes),
            start.recipe.optimizer,
            microbatch.offload,
            per_row * microbatch.tokens,
            other,
            device,
        ),
        step_cost=min(sampler.batch_size, len(sampler.rows)),
        device=device,
        budget=budget,
        splittable=splittable,
        counts_tokens=False,
    )
    planned = start.choose_memory_plan(planner)
    if not planned.fits:
        raise planned.refusal("Training")
    return planned


def save_module(module: nn.Module | None, staged: Path, result: Result | None) -> dict[str, Any]:
    folder = staged / "model"
    if module is not None:
        save_model(module, str(folder / "model.safetensors"))
    manifest.write(folder)
    return {"eval": result.scores} if result else {}
