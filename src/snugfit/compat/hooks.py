"""The methods that a script's subclass may override: loaders, the optimizer, the loss and a batch's predictions."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import LabelSmoother
from transformers.utils import can_return_loss, find_labels

from snugfit.compat import optimizers
from snugfit.compat.batches import Batch, collate_for, loader_for, taken_by
from snugfit.compat.machine import Machine
from snugfit.compat.objective import ScriptLoss, placed
from snugfit.compat.paths import inner_of
from snugfit.compat.unpadding import is_causal
from snugfit.errors import DataError, ModelError, SettingsError, listing


class Hooks:
    args: Any
    model: Any
    machine: Machine
    data_collator: Any
    processing_class: Any
    train_dataset: Any
    eval_dataset: Any
    compute_loss_func: Any
    optimizer: Any
    lr_scheduler: Any
    optimizer_cls_and_kwargs: Any
    _own_scheduler: Any = None

    def _overrides(self, name: str) -> bool:
        return not getattr(getattr(self, name), "__module__", "").startswith("snugfit.")

    def _learn_signature(self) -> None:
        inner, smoothing = inner_of(self.model), self.args.label_smoothing_factor
        takes_any = any(one.kind is one.VAR_KEYWORD for one in inspect.signature(inner.forward).parameters.values())
        self.model_accepts_loss_kwargs = getattr(inner, "accepts_loss_kwargs", takes_any)
        self.label_names = find_labels(type(inner)) if self.args.label_names is None else self.args.label_names
        self.can_return_loss = can_return_loss(type(inner))
        is_multi = getattr(getattr(inner, "config", None), "problem_type", None) == "multi_label_classification"
        self.label_smoother = LabelSmoother(smoothing) if smoothing and not is_multi else None

    def _default_collator(self) -> Any:
        pads = isinstance(
            self.processing_class, transformers.PreTrainedTokenizerBase | transformers.SequenceFeatureExtractor
        )
        return (
            transformers.DataCollatorWithPadding(self.processing_class) if pads else transformers.default_data_collator
        )

    def _loader(self, rows: Any, size: int, seed: int | None = None) -> Any:
        collate = collate_for(
            self.data_collator, inner_of(self.model), self.label_names, self.args.remove_unused_columns
        )
        columns = getattr(rows, "column_names", None) or []
        if collate.kept and (unused := [name for name in columns if name not in collate.kept]):
            with self.machine.working():
                self.machine.note(f"The model does not take the columns {listing(unused)}, so they are left out.")
            rows = rows.remove_columns(unused) if len(unused) < len(columns) and not _transforms(rows) else rows
        return loader_for(rows, collate, self.args, size, seed)

    def get_train_dataloader(self) -> Any:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return self._loader(self.train_dataset, self.args.per_device_train_batch_size, seed)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if rows is None:
            raise SettingsError("There is no data to evaluate. Give eval_dataset.")
        return self.get_test_dataloader(self.eval_dataset[rows] if isinstance(rows, str) else rows)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._loader(test_dataset, self.args.per_device_eval_batch_size)

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        return optimizers.decayed_names(model)

    def create_optimizer(self) -> Any:
        if self.optimizer is None:
            decayed, given = set(self.get_decay_parameter_names(self.model)), self.optimizer_cls_and_kwargs
            self.optimizer = optimizers.build(self.model, self.args, decayed, given, self.machine.note)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """A second `train` starts a new schedule, unless the script gave one."""
        if self.lr_scheduler is None or self.lr_scheduler is self._own_scheduler:
            args, warm = self.args, self.args.get_warmup_steps(num_training_steps)
            self.lr_scheduler = self._own_scheduler = transformers.get_scheduler(
                args.lr_scheduler_type, optimizer or self.optimizer, warm, num_training_steps, args.lr_scheduler_kwargs
            )
        return self.lr_scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.create_optimizer()
        self.create_scheduler(num_training_steps)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs, counted = dict(inputs), {"num_items_in_batch": num_items_in_batch}
        labels = inputs.pop("labels", None) if self.label_smoother or self.compute_loss_func else None
        shift = getattr(inner_of(model), "prepare_decoder_input_ids_from_labels", None)
        if labels is not None and shift and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = shift(labels=labels)
        outputs = model(
            **inputs, **(counted if self.model_accepts_loss_kwargs and num_items_in_batch is not None else {})
        )
        if self.compute_loss_func:
            loss = self.compute_loss_func(outputs, labels, **counted)
        elif self.label_smoother and labels is not None:
            counts = self.model_accepts_loss_kwargs and counted.keys() <= taken_by(self.label_smoother)
            loss = self.label_smoother(outputs, labels, is_causal(inner_of(model)), **(counted if counts else {}))
        elif isinstance(outputs, Mapping) and "loss" not in outputs:
            raise DataError(
                f"The model gave no loss for {listing(inputs)}. "
                f"Give the rows a column named {' and '.join(self.label_names) or 'labels'}."
            )
        elif isinstance(outputs, torch.Tensor) and outputs.dim():
            raise ModelError("The model gave one tensor, and no loss. Return (loss, outputs), or a dict with 'loss'.")
        else:
            loss = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
        return (loss, outputs) if return_outputs else loss

    def _has_labels(self, inputs: Batch) -> bool:
        return bool(self.label_names) and all(inputs.get(name) is not None for name in self.label_names)

    def predicts_as_usual(self, loss_only: bool) -> bool:
        return not self._overrides("prediction_step")

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        """The loss, the predictions and the labels."""
        inputs, loss, labels = placed(inputs, self.machine.device.torch), None, None
        if self._has_labels(inputs) or (not self.label_names and inputs.get("return_loss", self.can_return_loss)):
            labels = _alone(tuple(inputs[name] for name in self.label_names))
            script = ScriptLoss(model, self.compute_loss, self.machine.device.torch)
            loss, outputs = script(inputs, script.items([inputs]), return_outputs=True)
            loss, outputs = loss.mean(), outputs if isinstance(outputs, Mapping) else outputs[1:]
        else:
            outputs = model(**inputs)
        if prediction_loss_only:
            return loss, None, None
        if isinstance(outputs, Mapping):
            usual = getattr(getattr(model, "config", None), "keys_to_ignore_at_inference", [])
            ignored = {"loss", "past_key_values", "cache", *(usual if ignore_keys is None else ignore_keys)}
            outputs = tuple(value for name, value in outputs.items() if name not in ignored)
        return loss, _alone(outputs), labels


def _alone(values: Any) -> Any:
    return values[0] if isinstance(values, tuple | list) and len(values) == 1 else values


def _transforms(rows: Any) -> bool:
    """Such a dataset makes the model's inputs from the other columns."""
    return bool(getattr(rows, "format", {}).get("type") == "custom")
