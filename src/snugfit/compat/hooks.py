"""The methods that a script's subclass may override: the optimizer, the loss, a batch's gradient and predictions."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother
from transformers.utils import can_return_loss, find_labels

from snugfit.compat import optimizers
from snugfit.compat.accelerator import moved
from snugfit.compat.batches import Batch, like, modern, taken_by
from snugfit.compat.loaders import Loaders
from snugfit.compat.objective import ScriptLoss
from snugfit.compat.overrides import AROUND_THE_MODEL, call, overridden
from snugfit.compat.paths import inner_of
from snugfit.compat.unpadding import is_causal
from snugfit.errors import DataError, ModelError, listing


@dataclass(frozen=True)
class _CountedLoss(ScriptLoss):
    """The trainer counts the items."""

    trainer: Any = None

    def __call__(self, batch: Batch, items: Any = None, **options: Any) -> Any:
        return self.of(
            moved(batch, self.device), None if items is None else torch.tensor(items).to(self.device), **options
        )

    def of(self, inputs: Batch, items: Any, **options: Any) -> Any:
        taken = inspect.signature(self.compute).parameters
        counts = "num_items_in_batch" in taken or any(one.kind is one.VAR_KEYWORD for one in taken.values())
        return self.compute(self.model, inputs, **options, **({"num_items_in_batch": items} if counts else {}))

    def items(self, batches: list[Batch]) -> int | None:
        if overridden(self.trainer, "_get_num_items_in_batch"):
            count = self.trainer._get_num_items_in_batch(batches, self.device)
        else:
            count = super().items(batches)
        return None if count is None else int(count) * int(self.trainer.own_loss_factor)


class Hooks(Loaders):
    compute_loss_func: Any
    optimizer: Any
    lr_scheduler: Any
    optimizer_cls_and_kwargs: Any
    loss_is_scaled_for_ga: bool | None = None
    current_gradient_accumulation_steps = 1
    _own_scheduler: Any = None
    _divides_by_items: bool | None = None
    _evaluated: Any = None

    def _overrides(self, name: str) -> bool:
        return bool(overridden(self, name))

    def _learn_signature(self) -> None:
        inner, smoothing = inner_of(self.model), self.args.label_smoothing_factor
        takes_any = any(one.kind is one.VAR_KEYWORD for one in inspect.signature(inner.forward).parameters.values())
        self.model_accepts_loss_kwargs = getattr(inner, "accepts_loss_kwargs", takes_any)
        self.label_names = find_labels(type(inner)) if self.args.label_names is None else self.args.label_names
        self._signature_columns = self._divides_by_items = None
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

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        return optimizers.decayed_names(model)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Any:
        return transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            model, given = self.model if model is None else model, self.optimizer_cls_and_kwargs
            if given is None and self._overrides("get_optimizer_cls_and_kwargs"):
                given = call(self.get_optimizer_cls_and_kwargs, args=self.args, model=model)
            decayed = set(self.get_decay_parameter_names(model))
            self.optimizer = optimizers.build(model, self.args, decayed, given, self.machine.note)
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

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        return model

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any = None) -> Any:
        """A step's batches, and its `num_items_in_batch`."""
        inner = inner_of(self.model)
        batches = list(islice(epoch_iterator, num_batches))
        if batches and not isinstance(batches[0], Mapping) and overridden(self, "training_step", "_prepare_inputs"):
            return batches, None
        batches = [modern(batch, inner, self.machine.note) for batch in batches]
        return batches, self._get_num_items_in_batch(batches, self.machine.device.torch)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> Tensor | None:
        if not (batch_samples and (self.model_accepts_loss_kwargs or self.compute_loss_func)):
            return None
        count = ScriptLoss(self.model, self.compute_loss, device).items(batch_samples)
        return None if count is None else torch.tensor(count)

    def _prepare_input(self, data: Any) -> Any:
        """An override also gets each part of a container."""
        if isinstance(data, Mapping):
            return like(data, {name: self._prepare_input(part) for name, part in data.items()})
        if type(data) in (list, tuple):
            return type(data)(map(self._prepare_input, data))
        return moved(data, self.machine.device.torch)

    def _prepare_inputs(self, inputs: Batch) -> Any:
        return self._prepare_input(inputs)

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> AbstractContextManager[Any]:
        """The model's forward pass is under autocast already."""
        return nullcontext()

    def compute_loss_context_manager(self) -> AbstractContextManager[Any]:
        return self.autocast_smart_context_manager()

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        """Add a batch's gradient to the weights', and return its part of the step's loss."""
        if not (model.training and self.model.training):
            model.train()
        inputs, turns = self._prepare_inputs(inputs), self.current_gradient_accumulation_steps
        with self.compute_loss_context_manager():
            is_scaled = turns == 1 or self._is_scaled(model, inputs, num_items_in_batch)
            loss: Tensor = self.script_loss(model).of(inputs, num_items_in_batch).mean()
        loss = loss if is_scaled else loss / turns
        self.accelerator.backward(loss)
        return loss.detach()

    def _is_scaled(self, model: Any, inputs: Batch, items: Any) -> bool:
        if self.loss_is_scaled_for_ga is not None:
            return self.loss_is_scaled_for_ga
        if self.compute_loss_func or items is None:
            return bool(self.compute_loss_func)
        if self._divides_by_items is None:
            with self.machine.device.own_randomness():
                self._divides_by_items = self.script_loss(model).divides_by_items(inputs, None)
            model.train()
        return self._divides_by_items

    def script_loss(self, model: Any) -> "_CountedLoss":
        return _CountedLoss(model, self.compute_loss, self.machine.device.torch, self)

    @property
    def own_loss_factor(self) -> int:
        """A `compute_loss` that follows the peer's multiplies by the processes, whose mean gradient it expects."""
        names = getattr(getattr(inspect.unwrap(self.compute_loss), "__code__", None), "co_names", ())
        does = "average_tokens_across_devices" in names and self.args.average_tokens_across_devices
        return self.machine.process_group.size if does else 1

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
        return self._evaluated is None and not overridden(self, "prediction_step", *AROUND_THE_MODEL)

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        """The loss, the predictions and the labels."""
        model = self._evaluated if model is self.model and self._evaluated is not None else model
        inputs, loss, labels = self._prepare_inputs(inputs), None, None
        with self.compute_loss_context_manager():
            if self._has_labels(inputs) or (not self.label_names and inputs.get("return_loss", self.can_return_loss)):
                labels, script = _alone(tuple(inputs[name] for name in self.label_names)), self.script_loss(model)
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
