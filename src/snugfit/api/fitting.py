"""`snugfit.fit`: the same engine for any torch module and loss."""

import json
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Unpack

from torch import nn
from torch.utils import data as torch_data

from snugfit.config.given import EXECUTION, RECIPE, UserSettings
from snugfit.config.typed import FitSettings
from snugfit.data.store.shuffling import Shuffled
from snugfit.engine.state import Callback
from snugfit.errors import DataError, SettingsError
from snugfit.runs.folder import RunFolder
from snugfit.runtime import threads
from snugfit.runtime.devices import choose_device
from snugfit.training.module_objective import Collate, Loss, ModuleObjective
from snugfit.training.module_run import module_runner, save_module
from snugfit.training.reporting import refresh_report
from snugfit.training.start import RunStart, begin
from snugfit.training.tracking import tracking
from snugfit.utils.messages import showing_messages

_FOR_TEXT_ONLY = {
    *("model", "task", "text", "label", "label_names", "header", "eval_size", "max_length", "metric"),
    *("label_smoothing", "class_weights", "speedups", "recompute", "prompt", "max_target_length", "mask_share"),
    *("encoding", "sample", "split_by", "keep", "stride", "eval_cap", "calibrate", "fold", "split_seed"),
    *("processes", "shard", "fixed_shapes", "preset", "time", "head_factor", "keep_labels", "weight", "loss"),
    *("out_of_scope", "few_shot", "fit_head", "teacher", "unlabelled"),
    *("augment", "image_size"),
    *("hard_negatives", "matryoshka", "query_prompt", "document_prompt"),
    *("method", "beta", "reward", "reward_weights", "group_size", "sample_temperature"),
    *("lora", "lora_rank", "lora_alpha", "lora_targets", "lora_variant", "base_precision", "freeze"),
}
_SETTINGS = [name for name in RECIPE + EXECUTION if name not in _FOR_TEXT_ONLY]
_STREAM_BATCH = 32


@dataclass(frozen=True)
class Fitted:
    """What `fit` returns.

    Attributes:
        module: The trained module, which is the object that was passed in.
        history: A dict for each step, as in `log.jsonl`.
        metrics: The validation loss, as `metrics["eval"]["loss"]`. Empty without `eval`, or if not finished.
        level: How closely the run can be reproduced: `identical`, `equivalent` or `statistical`.
        finished: False if `stop_after` ended the run early.

    Example:
        ```python
        import snugfit
        import torch

        fitted = snugfit.fit(torch.nn.Linear(4, 1), list(torch.randn(64, 4)), loss=lambda net, x: net(x).pow(2).mean())
        print([step["loss"] for step in fitted.history])
        ```
    """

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
    **settings: Unpack[FitSettings],
) -> Fitted:
    """Train any torch module in place with your own loss, with the checkpoints and memory handling of `train`.

    Args:
        module: The module. It is left on the training device, in evaluation mode.
        rows: The training data: a list, a torch `Dataset` or a `DataLoader`. With `max_steps`, any iterable.
        loss: A function `loss(module, batch)` that returns the loss of each row in the batch, or their mean.
        eval: Validation data: a list, a `Dataset` or a `DataLoader`. The weights with the lowest loss on it are kept.
        collate: A function that makes a batch from a list of rows. By default the `DataLoader`'s, or torch's.
        out: A run folder for checkpoints, the log and the final weights. Without it, nothing is saved.
        resume: Continue the run in `out` from its last checkpoint, or start it if there is none.
        overwrite: Replace an earlier run in `out`.
        callbacks: Functions that are called with a `Step` after every optimizer step.
        quiet: Hide progress and information. Warnings are still shown.
        **settings: The fields of `Recipe` and `Execution` that apply to any module, such as `epochs`, `batch_size`,
            `lr`, `optimizer`, `precision` and `device`.

    Returns:
        A `Fitted` with the module and its training history.

    Example:
        ```python
        import snugfit
        import torch

        def squared_error(module, batch):
            inputs, targets = batch
            return (module(inputs).squeeze(1) - targets) ** 2

        rows = [(point, point.sum()) for point in torch.randn(256, 4)]
        fitted = snugfit.fit(torch.nn.Linear(4, 1), rows[:192], eval=rows[192:], loss=squared_error, lr=0.1, epochs=5)
        print(fitted.metrics["eval"]["loss"])
        ```
    """
    if isinstance(rows, torch_data.DataLoader):
        settings, collate = {"batch_size": rows.batch_size, **settings}, collate or rows.collate_fn
    stream = _stream_of(rows)
    training = rows if stream is not None else _indexable(rows)
    if not any(weight.requires_grad for weight in module.parameters()):
        raise SettingsError("The module has no trainable parameters. Set requires_grad=True on at least one.")
    if out is None and (resume or settings.get("stop_after")):
        raise SettingsError("resume and stop_after need a folder for checkpoints. Give one with out=.")
    given = UserSettings.of(settings, _SETTINGS)
    with ExitStack() as stack:
        warnings = stack.enter_context(showing_messages(quiet))
        folder = RunFolder(out or stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(folder.claimed())
        start = begin(folder, given, resume, None, overwrite)
        trackers = stack.enter_context(tracking(start.execution.track))
        stack.enter_context(threads.chosen(previous=start.previous))
        device = choose_device(start.execution.device)
        if device.kind == "xla":
            raise SettingsError("fit does not support XLA, which needs fixed tensor shapes. Choose another device.")
        if stream is not None:
            start, training = _shuffled(stream, start)
        joined = training if eval is None else torch_data.ConcatDataset([training, _indexable(eval)])
        objective = ModuleObjective(module, joined, loss, collate or torch_data.default_collate, device.torch)
        if runner := module_runner(folder, start, objective, training, device, stack):
            runner.durable = out is not None
            if runner.run(callbacks, quiet, sum(weight.nbytes for weight in module.parameters()), trackers):
                runner.finish(partial(save_module, module if runner.durable else None), warnings)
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
        raise DataError("The iterable has no length, so epochs cannot be counted. Give list(rows), or max_steps.")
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
            raise DataError("The DataLoader has a custom sampler, which fit cannot follow. Pass its dataset instead.")
    if isinstance(rows, torch_data.IterableDataset) or not (hasattr(rows, "__getitem__") and hasattr(rows, "__len__")):
        raise DataError(f"A {type(rows).__name__} cannot be indexed by row. Give list(rows).")
    if not len(rows):
        raise DataError("The data has no rows. Give at least one.")
    return rows
