"""`snugfit.memory_plan`: the same engine for any torch module and loss."""

import json
import logging
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_model, save_model
from torch import nn
from torch.utils import data as torch_data

from snugfit.api.reports import refresh_report
from snugfit.batching import BatchSampler, SequentialSampler
from snugfit.config.given import EXECUTION, RECIPE, UserSettings
from snugfit.data.store.shuffling import Shuffled
from snugfit.engine.loop import Result, on_outputs
from snugfit.engine.module_objective import Collate, Loss, ModuleObjective
from snugfit.engine.splitting import can_split, is_keyed, untouched
from snugfit.engine.state import Callback
from snugfit.errors import DataError, SettingsError
from snugfit.optim.optimizers import Projection
from snugfit.optim.updater import Updater
from snugfit.planning.memory import WARM_UP, measure_kept, training_footprint
from snugfit.planning.planner import MemoryPlan, Planner
from snugfit.runs import manifest
from snugfit.runs.folder import RunFolder
from snugfit.runtime.device import Device
from snugfit.runtime.devices import choose_device
from snugfit.runtime.offload import offload_store_for
from snugfit.training import defaults
from snugfit.training.runner import Runner, holding, new_record
from snugfit.training.start import RunStart, begin
from snugfit.training.tracking import tracking
from snugfit.training.validation import check_device
from snugfit.utils.messages import showing_messages
from snugfit.utils.rng import RngKey

log = logging.getLogger(__name__)
_FOR_TEXT_ONLY = {
    *("model", "task", "text", "label", "label_names", "header", "eval_size", "max_length", "metric"),
    *("label_smoothing", "class_weights", "speedups", "recompute", "prompt", "max_target_length", "mask_share"),
    *("encoding", "sample", "split_by", "keep", "stride", "eval_cap", "calibrate", "fold", "split_seed"),
    *("processes", "shard", "fixed_shapes", "preset", "time", "head_factor"),
    *("lora", "lora_rank", "lora_alpha", "lora_targets", "base_precision", "freeze"),
}
_SETTINGS = [name for name in RECIPE + EXECUTION if name not in _FOR_TEXT_ONLY]
_PROBE_ROWS = 4
_STREAM_BATCH = 32


@dataclass(frozen=True)
class Fitted:
    """`history` has a dict for each step, as in log.jsonl. `finished` is false if `stop_after` ended the run."""

    module: nn.Module
    history: list[dict[str, Any]]
    metrics: dict[str, dict[str, float]]
    level: str
    finished: bool


def fit(
    module: nn.Module,
    rows: Any,
    *,
    loss: Loss,
    eval: Any = None,
    collate: Collate | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    **settings: Any,
) -> Fitted:
    """Train `module` in place, and leave it on the device in evaluation mode.

    `rows` and `eval` are lists, torch data sets or DataLoaders; with `max_steps`, `rows` may be any iterable.
    `loss(module, batch)` returns a loss for each row of the batch, or their mean. With `out`, the run has checkpoints
    and saves its weights there.
    """
    if isinstance(rows, torch_data.DataLoader):
        settings, collate = {"batch_size": rows.batch_size, **settings}, collate or rows.collate_fn
    stream = _stream_of(rows)
    training = rows if stream is not None else _indexable(rows)
    if not any(weight.requires_grad for weight in module.parameters()):
        raise SettingsError("The module has no weights to train. Set requires_grad on at least one.")
    if out is None and (resume or settings.get("stop_after")):
        raise SettingsError("resume and stop_after need a folder for checkpoints. Give one with out=.")
    given = UserSettings.of(settings, _SETTINGS)
    with ExitStack() as stack:
        warnings = stack.enter_context(showing_messages(quiet))
        folder = RunFolder(out or stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(folder.claimed())
        start = begin(folder, given, resume, None, overwrite)
        trackers = stack.enter_context(tracking(start.execution.track))
        device = choose_device(start.execution.device)
        if device.kind == "xla":
            raise SettingsError("fit cannot keep a module's shapes fixed, as XLA needs. Give another device.")
        if stream is not None:
            start, training = _shuffled(stream, start)
        joined = training if eval is None else torch_data.ConcatDataset([training, _indexable(eval)])
        objective = ModuleObjective(module, joined, loss, collate or torch_data.default_collate, device.torch)
        if runner := _session(folder, start, objective, training, device, stack):
            runner.durable = out is not None
            if runner.run(callbacks, quiet, sum(weight.nbytes for weight in module.parameters()), trackers):
                runner.finish(partial(_save, module if runner.durable else None), warnings)
                trackers.log_scores(folder.metrics())
            if runner.durable:
                refresh_report(folder.path)
        record = folder.record()
        assert record
        history = [json.loads(line) for line in (folder.path / "log.jsonl").read_text().splitlines()]
        finished = record.status == "finished"
        return Fitted(module.eval(), history, folder.metrics() if finished else {}, record.level, finished)


def _stream_of(rows: Any) -> Iterable[Any] | None:
    """None if the rows can be read by number."""
    rows = rows.dataset if isinstance(rows, torch_data.DataLoader) else rows
    has_numbers = hasattr(rows, "__getitem__") and hasattr(rows, "__len__")
    is_stream = isinstance(rows, torch_data.IterableDataset) or (isinstance(rows, Iterable) and not has_numbers)
    return rows if is_stream else None


def _shuffled(stream: Iterable[Any], start: RunStart) -> tuple[RunStart, Shuffled]:
    recipe = replace(start.recipe, batch_size=start.recipe.batch_size or _STREAM_BATCH)
    if not (recipe.max_steps and recipe.batch_size):
        raise DataError("Rows that come from an iterable may be endless. Give list(rows), or max_steps.")
    rows = Shuffled(stream, recipe.max_steps * recipe.batch_size, recipe.shuffle_buffer, recipe.batch_size, recipe.seed)
    return replace(start, recipe=recipe), rows


def _indexable(rows: Any) -> Any:
    """The engine picks each step's rows itself, so it needs them by number."""
    if isinstance(rows, torch_data.DataLoader):
        sampler, batches, rows = rows.sampler, rows.batch_sampler, rows.dataset
        if isinstance(sampler, torch_data.SubsetRandomSampler):
            rows = torch_data.Subset(rows, sampler.indices)
        elif not isinstance(rows, torch_data.IterableDataset) and (
            type(sampler) not in (torch_data.SequentialSampler, torch_data.RandomSampler)
            or type(batches) is not torch_data.BatchSampler
        ):
            raise DataError("The DataLoader picks its own rows, and snugfit would not follow it. Give its data set.")
    if isinstance(rows, torch_data.IterableDataset) or not (hasattr(rows, "__getitem__") and hasattr(rows, "__len__")):
        raise DataError(f"The rows of a {type(rows).__name__} cannot be read by number. Give list(rows).")
    if not len(rows):
        raise DataError("There are no rows. Give at least one.")
    return rows


def _session(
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
        raise SettingsError("patience and eval_every need evaluation rows. Give them with eval=.")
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
        log.info("A row's loss depends on the other rows of its batch, so batches are kept whole.")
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


def _save(module: nn.Module | None, staged: Path, result: Result | None) -> dict[str, Any]:
    folder = staged / "model"
    if module is not None:
        save_model(module, str(folder / "model.safetensors"))
    manifest.write(folder)
    return {"eval": result.scores} if result else {}
