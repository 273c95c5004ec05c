"""The script's rows as the peer would batch them: the same columns, collator and order."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from snugfit.errors import DataError, listing

Batch = dict[str, Any]
_LABELS = ("label", "label_ids", "labels")
_SINGLE = "single_label_classification"
_OLD_LABELS = ("lm_labels", "masked_lm_labels")


class DataCollator:
    """The base class of transformers 2."""

    def collate_batch(self, features: list[Any]) -> Batch:
        raise NotImplementedError

    def __call__(self, features: list[Any]) -> Batch:
        return self.collate_batch(features)


@dataclass
class Collate:
    """`kept` are the columns that the collator gets, or None for all. `numbers` are those of word labels."""

    collator: Any
    kept: set[str] | None
    numbers: dict[str, int]

    def __call__(self, rows: list[Any]) -> Any:
        return getattr(self.collator, "collate_batch", self.collator)([self._row(row) for row in rows])

    def _row(self, row: Any) -> Any:
        if not isinstance(row, Mapping):
            return row
        own = {name: value for name, value in row.items() if self.kept is None or name in self.kept}
        if not own:
            raise DataError(
                f"The model takes none of the columns {listing(row)}. Tokenize the rows first, "
                "or give remove_unused_columns=False if your collator does that."
            )
        # The script's own collator may read words itself.
        for name in _LABELS if getattr(self.collator, "__module__", "").startswith("transformers.") else ():
            if isinstance(word := own.get(name), str):
                if word not in self.numbers:
                    raise DataError(f"The label {word!r} has no id. Give the model a label2id that includes it.")
                own[name] = self.numbers[word]
        return own


def taken_by(function: Any) -> set[str]:
    return set(inspect.signature(getattr(function, "forward", function)).parameters)


def collate_for(collator: Any, model: Any, label_names: list[str], remove_unused: bool) -> Collate:
    """A collator of transformers 2 saw every column."""
    removes = remove_unused and not hasattr(collator, "collate_batch")
    kept = {*taken_by(model), *_LABELS, *_OLD_LABELS, *label_names} if removes else None
    return Collate(collator, kept, dict(getattr(getattr(model, "config", None), "label2id", None) or {}))


def modern(batch: Any, model: Any, note: Callable[[str], None]) -> Batch:
    """With labels under the name, and of the type, that the model takes."""
    if not isinstance(batch, Mapping):
        raise DataError(f"The collator returned a {type(batch).__name__}. It must return a dict of the model's inputs.")
    batch = dict(batch)
    for old in _OLD_LABELS:
        if old in batch and old not in taken_by(model):
            batch["labels"] = batch.pop(old)
    labels, config = batch.get("labels"), getattr(model, "config", None)
    picks_one = getattr(config, "num_labels", 0) > 1 and getattr(config, "problem_type", None) in (None, _SINGLE)
    is_classifier = picks_one and type(model).__name__.endswith("ForSequenceClassification")
    if is_classifier and isinstance(labels, Tensor) and labels.dim() == 1 and labels.is_floating_point():
        if not labels.eq(labels.round()).all():
            raise DataError("A classifier's labels must be whole numbers. For a regression, give num_labels=1.")
        note("The labels are floats. All are whole numbers, so they are used as class ids.")
        batch["labels"] = labels.long()
    return batch


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, torch_data.IterableDataset) or not hasattr(dataset, "__getitem__")


@dataclass
class Batching:
    """A batch sampler. With no `seed` it keeps the order. It leaves out an epoch's first `skip` batches."""

    rows: int
    size: int
    drop_last: bool
    seed: int | None = None
    epoch: int = 0
    skip: int = 0

    def __len__(self) -> int:
        return self.rows // self.size if self.drop_last else math.ceil(self.rows / self.size)

    def __iter__(self) -> Iterator[list[int]]:
        order = torch.arange(self.rows)
        if self.seed is not None:
            order = torch.randperm(self.rows, generator=torch.Generator().manual_seed(self.seed + self.epoch))
        return (batch.tolist() for batch in order.split(self.size)[self.skip : len(self)])


class _Stream(torch_data.IterableDataset[Any]):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)


def loader_for(dataset: Any, collate: Collate, args: Any, size: int, seed: int | None) -> torch_data.DataLoader[Any]:
    """Only training, which has a `seed` or keeps the order, drops a last short batch."""
    if isinstance(dataset, Sized) and not len(dataset):
        raise DataError("The dataset has no rows. Give at least one.")
    # A generator of its own leaves the script's random numbers alone.
    options: dict[str, Any] = {"collate_fn": collate, "generator": torch.Generator().manual_seed(args.seed)}
    if workers := args.dataloader_num_workers:
        options |= {"num_workers": workers, "prefetch_factor": args.dataloader_prefetch_factor}
        options["persistent_workers"] = args.dataloader_persistent_workers
        options["multiprocessing_context"] = args.dataloader_multiprocessing_context
    drops = seed is not None and args.dataloader_drop_last
    if is_stream(dataset):
        rows = dataset if isinstance(dataset, torch_data.IterableDataset) else _Stream(dataset)
        return torch_data.DataLoader(rows, size, drop_last=drops, **options)
    order = None if args.train_sampling_strategy == "sequential" else seed
    return torch_data.DataLoader(dataset, batch_sampler=Batching(len(dataset), size, drops, order), **options)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


@dataclass
class Feed:
    """Each step's batches. `taken` counts those of the `epoch` that have been trained on."""

    loader: Any
    batches_a_step: int
    seed: int
    epoch: int = 0
    taken: int = 0
    _batches: Iterator[Any] = field(init=False)

    def open(self) -> None:
        """Start the epoch, after the batches that have been taken."""
        rows, sampler = getattr(self.loader, "dataset", None), getattr(self.loader, "batch_sampler", None)
        rows = rows.rows if isinstance(rows, _Stream) else rows
        for source in (rows, getattr(self.loader, "sampler", None), sampler):
            if set_epoch := getattr(source, "set_epoch", None):
                set_epoch(self.epoch)
            elif isinstance(generator := getattr(source, "generator", None), torch.Generator):
                generator.manual_seed(self.seed + self.epoch)
        if isinstance(own := getattr(self.loader, "generator", None), torch.Generator):
            own.manual_seed(self.seed + self.epoch)
        if isinstance(sampler, Batching):
            sampler.epoch, sampler.skip = self.epoch, self.taken
        self._batches = iter(self.loader)
        for _ in islice(self._batches, 0 if isinstance(sampler, Batching) else self.taken):
            pass

    def take(self) -> list[Any]:
        """Nothing at the epoch's end."""
        return list(islice(self._batches, self.batches_a_step))
