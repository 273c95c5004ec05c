"""The script's rows as the peer would batch them: the same columns, collator and order."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data
from transformers import BatchEncoding, BatchFeature, set_seed

from snugfit.compat import randomness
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


def signature_columns(model: Any, label_names: list[str]) -> list[str]:
    return list(dict.fromkeys([*inspect.signature(model.forward).parameters, *_LABELS, *_OLD_LABELS, *label_names]))


def like(batch: Any, values: Batch) -> Any:
    """A script may read the parts of transformers' own containers as attributes."""
    return type(batch)(values) if type(batch) in (BatchEncoding, BatchFeature) else values


def modern(batch: Any, model: Any, note: Callable[[str], None]) -> Batch:
    """With labels under the name, and of the type, that the model takes."""
    if not isinstance(batch, Mapping):
        raise DataError(f"The collator returned a {type(batch).__name__}. It must return a dict of the model's inputs.")
    batch = like(batch, dict(batch))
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
    """A batch sampler that leaves out an epoch's first `skip` batches. `seed` and the epoch decide a plain shuffle."""

    sampler: Any
    batch_size: int
    drop_last: bool
    seed: int
    epoch: int = 0
    skip: int = 0

    def __len__(self) -> int:
        batches = len(self.sampler) / self.batch_size
        return math.floor(batches) if self.drop_last else math.ceil(batches)

    def set_epoch(self, epoch: int) -> None:
        """A sampler with a generator of its own goes through the epochs that a resumed run has behind it."""
        if set_epoch := getattr(self.sampler, "set_epoch", None):
            set_epoch(epoch)
        elif getattr(self.sampler, "generator", None) and not isinstance(self.sampler, torch_data.RandomSampler):
            for _ in range(self.epoch, epoch):
                list(self.sampler)
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        if isinstance(self.sampler, torch_data.RandomSampler):
            self.sampler.generator = torch.Generator().manual_seed(self.seed + self.epoch)
        skip, self.skip, self.epoch = self.skip, 0, self.epoch + 1
        yield from islice(torch_data.BatchSampler(self.sampler, self.batch_size, self.drop_last), skip, None)


@dataclass
class _InTurn:
    """A batch sampler that takes a batch from each of these in turn."""

    parts: list[Any]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def set_epoch(self, epoch: int) -> None:
        for part in self.parts:
            getattr(getattr(part, "sampler", part), "set_epoch", int)(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        return (batch for turn in zip_longest(*self.parts) for batch in turn if batch is not None)


def undivided(loader: Any) -> Any:
    """Only the leader reads. If the script's sampler gives one process's rows, it reads every process's in turn."""
    batching: Any = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(batching, "sampler", batching)
    if getattr(sampler, "num_replicas", 1) == 1 or not hasattr(sampler, "rank"):
        return loader
    parts = []
    for rank in range(sampler.num_replicas):
        parts.append(part := copy(batching))
        if sampler is not batching:
            part.sampler = copy(sampler)
        getattr(part, "sampler", part).rank = rank
    loader = copy(getattr(loader, "whole", loader))
    vars(loader)["batch_sampler"] = _InTurn(parts)
    return loader


class _Stream(torch_data.IterableDataset[Any]):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)


def _seed_worker(number: int) -> None:
    set_seed(torch.initial_seed() % 2**32)


def loader_for(
    dataset: Any, collate: Any, args: Any, size: int, drops: bool, batching: Batching | None
) -> torch_data.DataLoader[Any]:
    """A stream has no `batching`."""
    options: dict[str, Any] = {"collate_fn": collate}
    if workers := args.dataloader_num_workers:
        options |= {"num_workers": workers, "prefetch_factor": args.dataloader_prefetch_factor}
        options |= {"persistent_workers": args.dataloader_persistent_workers, "worker_init_fn": _seed_worker}
        options["multiprocessing_context"] = args.dataloader_multiprocessing_context
    if batching is not None:
        return torch_data.DataLoader(dataset, batch_sampler=batching, **options)
    rows = dataset if isinstance(dataset, torch_data.IterableDataset) else _Stream(dataset)
    return torch_data.DataLoader(rows, size, drop_last=drops, **options)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


@dataclass
class Feed:
    """An epoch's batches. `taken` counts those of the `epoch` that have been handed out.

    The peer reads one batch ahead of a loader that it has prepared, and a collator's random numbers depend on that.
    `randomness` has the generators' states before the epoch and before that batch, from which both can be redone.
    """

    loader: Any
    batches_a_step: int
    seed: int
    epoch: int = 0
    taken: int = 0
    randomness: dict[str, Any] = field(default_factory=dict)
    _batches: Iterator[Any] = field(init=False)
    _ahead: list[Any] | None = None

    def open(self, resume: Callable[[], None] | None = None) -> None:
        """Start the epoch, after the batches that have been taken. `resume` sets the generators as they were then."""
        rows, sampler = getattr(self.loader, "dataset", None), getattr(self.loader, "batch_sampler", None)
        rows = rows.rows if isinstance(rows, _Stream) else rows
        inner = None if isinstance(sampler, Batching) else getattr(sampler, "sampler", None)
        for source in (self.loader, rows, getattr(self.loader, "sampler", None), inner, sampler):
            if set_epoch := getattr(source, "set_epoch", None):
                set_epoch(self.epoch)
            elif isinstance(generator := getattr(source, "generator", None), torch.Generator):
                generator.manual_seed(self.seed + self.epoch)
        stored, skipped = self.randomness if resume else {}, 0
        randomness.restore(stored.get("before_epoch"))
        self.randomness = {"before_epoch": randomness.states()}
        if isinstance(sampler, Batching):  # One batch is read, for the sampler to draw its order now.
            sampler.skip = skipped = max(0, self.taken - 1)
        self._batches, self._ahead = iter(self.loader), None
        for _ in islice(self._batches, self.taken - skipped):
            pass
        if resume and "before_batch" not in stored:
            resume()
        randomness.restore(stored.get("before_batch"))
        if hasattr(self.loader, "whole"):
            self._read_ahead()
        if resume and "before_batch" in stored:
            resume()

    def _read_ahead(self) -> None:
        self.randomness["before_batch"] = randomness.states()
        self._ahead = list(islice(self._batches, 1))

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        if self._ahead is None:
            batch = next(self._batches)
        else:
            batch = next(iter(self._ahead))
            self._read_ahead()
        self.taken += 1
        return batch
