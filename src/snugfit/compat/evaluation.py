"""Losses and predictions for a script's batches, gathered in order into the peer's shapes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import Cost, ForwardOptions, Rows
from snugfit.compat.batches import Batch
from snugfit.compat.fixed import FixedPath
from snugfit.compat.objective import WHOLE
from snugfit.compat.paths import Path
from snugfit.compat.unpadding import IGNORED, Unpadded
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import StepRunner
from snugfit.models.source import Head

# So many rows are sorted by length together.
_WINDOW = 512


class Outputs(NamedTuple):
    """For one batch, on the host."""

    loss: float | None
    predictions: Any
    labels: Any
    inputs: Any = None
    rows: int = 0


def each_leaf(change: Callable[..., Any], *values: Any) -> Any:
    """Over tuples, lists and dicts of the same form."""
    first = values[0]
    if isinstance(first, Mapping):
        return {name: each_leaf(change, *(value[name] for value in values)) for name in first}
    if isinstance(first, list | tuple):
        parts = [each_leaf(change, *same) for same in zip(*values, strict=True)]
        return parts if isinstance(first, list) else tuple(parts)
    return change(*values) if isinstance(first, Tensor | np.ndarray) else None


def on_host(value: Any) -> Any:
    def move(tensor: Any) -> Tensor:
        tensor = torch.as_tensor(tensor).detach().cpu()
        return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

    return each_leaf(move, value)


def concatenated(*tensors: Tensor) -> Any:
    """An array. What is shorter on any later axis is padded."""
    arrays = [np.atleast_1d(tensor.numpy()) for tensor in tensors]
    shape = np.max([array.shape for array in arrays], 0)
    whole = np.empty((sum(map(len, arrays)), *shape[1:]), np.result_type(*{array.dtype for array in arrays}))
    whole[:], start = np.array(IGNORED).astype(whole.dtype), 0
    for array in arrays:
        whole[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
        start += len(array)
    return whole


def rows_in(batch: Batch) -> int:
    sizes: list[int] = []
    each_leaf(lambda tensor: sizes.extend(tensor.shape[:1]), batch)
    return sizes[0] if sizes else 1


def windows(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    window: list[Batch] = []
    for batch in batches:
        window.append(batch)
        if len(window) * rows_in(window[0]) >= _WINDOW:
            yield window
            window = []
    if window:
        yield window


@dataclass(frozen=True)
class Evaluator:
    """`step` is the trainer's `prediction_step`. `reduce` shrinks a batch's predictions before they are kept."""

    step_runner: StepRunner
    path: Path | None
    step: Callable[[Batch], tuple[Any, Any, Any]]
    reduce: Callable[[Any, Any], Any] | None
    loss_only: bool
    input_name: str | None

    def run(self, window: list[Batch]) -> list[Outputs]:
        parts = [part for batch in window if self._serves and self.path and (part := self.path.read(batch))]
        found = self._unpadded(window, parts) if len(parts) == len(window) else self._whole(window)
        return [
            one._replace(rows=rows_in(batch), inputs=batch.get(self.input_name or ""))
            for one, batch in zip(found, window, strict=True)
        ]

    @property
    def _serves(self) -> bool:
        """Other heads, and a model that gives more than logits, have outputs that only the stock model makes."""
        if self.path is None or self.path.head is Head.ANSWERS:
            return False
        is_quicker = self.path.is_packed or isinstance(self.path, FixedPath)
        gives_more = self.path.model.config.output_hidden_states or self.path.model.config.output_attentions
        return self.loss_only or (is_quicker and not (self.path.head.has_vocabulary or gives_more))

    def _whole(self, window: list[Batch]) -> list[Outputs]:
        def work(places: Rows, microbatch: MicrobatchConfig) -> list[Outputs]:
            return [self._found(*self.step(window[places[0]]))]

        return self.step_runner.each(np.full((len(window), 1), WHOLE), Cost(), work)

    def _found(self, loss: Any, predictions: Any, labels: Any) -> Outputs:
        if self.reduce and predictions is not None:
            predictions = self.reduce(predictions, labels)
        self.step_runner.device.flush()
        return Outputs(None if loss is None else float(loss), on_host(predictions), on_host(labels))

    def _unpadded(self, window: list[Batch], parts: list[Unpadded]) -> list[Outputs]:
        rows, found = Unpadded.joined(parts), []
        results = iter(
            self.step_runner.each(rows.sequences.lengths, self.step_runner.objective.cost, self._work_on(rows))
        )
        for batch, part in zip(window, parts, strict=True):
            losses, logits = zip(*(next(results) for _ in part.counts), strict=True)
            labels = batch.get("labels")
            loss = None if labels is None else sum(losses) / max(1, part.counts.sum())
            found.append(
                Outputs(loss, None, None) if self.loss_only else self._found(loss, _grid(logits, batch), labels)
            )
        return found

    def _work_on(self, rows: Unpadded) -> Callable[[Rows, MicrobatchConfig], Iterable[tuple[float, Any]]]:
        def work(places: Rows, microbatch: MicrobatchConfig) -> Iterable[tuple[float, Any]]:
            assert self.path
            some = rows.take(places)
            if self.path.head is Head.TAGS and not self.loss_only:
                return _tagged(self.path, some)
            losses, logits = self.path.losses(
                some,
                np.ones(len(places)),
                options=ForwardOptions(chunk=microbatch.chunk, tokens=microbatch.forward_tokens),
            )
            return zip(losses.tolist(), [None] * len(places) if logits is None else logits.cpu().numpy(), strict=True)

        return work


def _tagged(path: Path, rows: Unpadded) -> Iterable[tuple[float, Any]]:
    """Every token has logits, whether or not it has a tag."""
    sequences = rows.sequences
    with path.own_precision():
        logits = path.network.marks(replace(sequences, targets=sequences.inputs)).float().cpu()
    losses, places = torch.zeros(len(logits)), sequences.places
    losses[places] = path.entropy(logits[places], torch.from_numpy(sequences.targets.ids[places]).long())
    starts = sequences.inputs.starts
    return zip(np.add.reduceat(losses.numpy(), starts).tolist(), np.split(logits.numpy(), starts[1:]), strict=True)


def _grid(logits: tuple[Any, ...], batch: Batch) -> Tensor:
    if logits[0].ndim == 1:
        return torch.from_numpy(np.stack(logits))
    grid = np.full((*batch["input_ids"].shape, logits[0].shape[1]), IGNORED, np.float32)
    for row, own in zip(grid, logits, strict=True):
        row[: len(own)] = own
    return torch.from_numpy(grid)
