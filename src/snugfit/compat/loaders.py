"""The methods that make a script's loaders. A subclass may override each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from snugfit.compat.accelerator import ScriptAccelerator
from snugfit.compat.batches import Batching, Collate, is_stream, length_of, loader_for, signature_columns
from snugfit.compat.machine import Machine
from snugfit.compat.ordering import Grouped
from snugfit.compat.overrides import call, overridden
from snugfit.compat.paths import inner_of
from snugfit.errors import DataError, SettingsError, listing


class Loaders:
    args: Any
    model: Any
    machine: Machine
    accelerator: ScriptAccelerator
    data_collator: Any
    processing_class: Any
    train_dataset: Any
    eval_dataset: Any
    label_names: list[str]
    _signature_columns: Any = None

    @property
    def _train_batch_size(self) -> int:
        return int(vars(self).get("_train_batch_size") or self.args.per_device_train_batch_size)

    @_train_batch_size.setter
    def _train_batch_size(self, size: int) -> None:
        vars(self)["_train_batch_size"] = size

    def get_train_dataloader(self) -> Any:
        return self._get_dataloader(
            self.train_dataset, "Training", self._train_batch_size, self._get_train_sampler, is_training=True
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if rows is None:
            raise SettingsError("There is no data to evaluate. Give eval_dataset.")
        rows = self.eval_dataset[rows] if isinstance(rows, str) else rows
        return self._get_dataloader(rows, "Evaluation", self.args.per_device_eval_batch_size, self._get_eval_sampler)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._get_dataloader(test_dataset, "test", self.args.per_device_eval_batch_size, self._get_eval_sampler)

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, sampler_fn: Callable[..., Any] | None = None,
        is_training: bool = False, dataloader_key: str | None = None,
    ) -> Any:  # fmt: skip
        """Only training drops a last short batch."""
        if length_of(dataset) == 0:
            raise DataError("The dataset has no rows. Give at least one.")
        if getattr(dataset, "column_names", None) and not _transforms(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        collate = self._get_collator_with_removed_columns(self.data_collator, description=description)
        drops, batching = is_training and self.args.dataloader_drop_last, None
        if not is_stream(dataset):
            sampler = call(sampler_fn, train_dataset=dataset) if sampler_fn else None
            sampler = SequentialSampler(dataset) if sampler is None else sampler
            batching = Batching(sampler, batch_size, drops, self._data_seed)
        return self.accelerator.prepare(loader_for(dataset, collate, self.args, batch_size, drops, batching))

    @property
    def _data_seed(self) -> int:
        return int(self.args.seed if self.args.data_seed is None else self.args.data_seed)

    @property
    def _groups(self) -> bool:
        return bool(self.args.group_by_length or self.args.train_sampling_strategy == "group_by_length")

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        rows, args = self.train_dataset if train_dataset is None else train_dataset, self.args
        if length_of(rows) is None:
            return None
        if self._groups:
            return self._by_length(rows, args.train_batch_size * args.gradient_accumulation_steps)
        if args.train_sampling_strategy == "batch_rebalance":
            self.machine.note("Not needed: batch_rebalance. Rows are shuffled, and each step is shared out by cost.")
        return SequentialSampler(rows) if args.train_sampling_strategy == "sequential" else RandomSampler(rows)

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        """Predictions that stay in their batches could not be put back in order."""
        if length_of(eval_dataset) is None:
            return None
        if self._groups and self.args.eval_do_concat_batches and not self.args.batch_eval_metrics:
            seeded = torch.Generator().manual_seed(self._data_seed)
            return Grouped(self._by_length(eval_dataset, self.args.per_device_eval_batch_size, seeded))
        return SequentialSampler(eval_dataset)

    def _by_length(self, rows: Any, size: int, generator: torch.Generator | None = None) -> Any:
        column, name = self.args.length_column_name, getattr(self.processing_class, "model_input_names", [None])[0]
        lengths = list(rows[column]) if column in (getattr(rows, "column_names", None) or ()) else None
        try:
            return LengthGroupedSampler(size, rows, lengths, name, generator)
        except ValueError:
            raise DataError(
                f"group_by_length cannot tell the rows' lengths. Give them a column named {name or 'input_ids'}, or "
                f"one named {column} with remove_unused_columns=False."
            ) from None

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            self._signature_columns = signature_columns(inner_of(self.model), self.label_names)

    def _kept_columns(self) -> set[str] | None:
        """None for all, which a collator of transformers 2 saw."""
        if not self.args.remove_unused_columns or hasattr(self.data_collator, "collate_batch"):
            return None
        self._set_signature_columns_if_needed()
        return set(self._signature_columns)

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        kept, columns = self._kept_columns(), dataset.column_names
        if kept is None or not (unused := [name for name in columns if name not in kept]):
            return dataset
        with self.machine.working():
            self.machine.note(f"The model does not take the columns {listing(unused)}, so they are left out.")
        return dataset.remove_columns(unused) if len(unused) < len(columns) else dataset

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        numbers = getattr(getattr(inner_of(self.model), "config", None), "label2id", None) or {}
        kept = None if overridden(self, "_remove_unused_columns") else self._kept_columns()
        return Collate(data_collator, kept, dict(numbers))

    def num_examples(self, dataloader: Any) -> int:
        rows = length_of(getattr(dataloader, "dataset", None))
        return len(dataloader) * self._train_batch_size if rows is None else rows


def _transforms(rows: Any) -> bool:
    """Such a dataset makes the model's inputs from the other columns."""
    return bool(getattr(rows, "format", {}).get("type") == "custom")
