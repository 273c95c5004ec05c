"""`SFTTrainer`: what a TRL script calls."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.trainer_utils import EvalLoopOutput

from snugfit.compat import scoring
from snugfit.compat.batches import Batch, length_of, undivided
from snugfit.compat.objective import StepObjective
from snugfit.compat.paths import inner_of
from snugfit.compat.sft import model as models
from snugfit.compat.sft.collator import DocumentCollator
from snugfit.compat.sft.config import sft_config
from snugfit.compat.sft.layouts import turns_of
from snugfit.compat.sft.loss import SftChooser, TokenLoss
from snugfit.compat.sft.preparing import as_dataset, encoder_for, first_row, prepared
from snugfit.compat.trainer import Trainer
from snugfit.errors import DataError, SettingsError
from snugfit.utils.messages import showing_messages


class SFTTrainer(Trainer):
    """Takes the arguments of trl.SFTTrainer, its older `tokenizer`, and the settings that it once took itself."""

    def __init__(
        self, model: Any, args: Any = None, data_collator: Any = None, train_dataset: Any = None,
        eval_dataset: Any = None, processing_class: Any = None, compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., Any] | None = None, callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] | None = (None, None), optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None, quantization_config: Any = None,
        peft_config: Any = None, formatting_func: Callable[[Any], Any] | None = None,
        *, tokenizer: Any = None, **older: Any,
    ) -> None:  # fmt: skip
        name = str(model) if isinstance(model, str | Path) else model.config.name_or_path
        self.args = args = sft_config(args, name, older)
        self._formatter, self._token_loss = formatting_func, TokenLoss(args.loss_type == "dft")
        self._packs_eval = args.packing if args.eval_packing is None else args.eval_packing
        self._refuse_clashes(data_collator, compute_loss_func)
        transformers.set_seed(args.seed)
        model = models.load_model(model, args, quantization_config)
        given = tokenizer if processing_class is None else processing_class
        self.processing_class = tokenizer = models.load_tokenizer(given, model, args)
        if args.eos_token:
            models.set_token(model, tokenizer, "eos_token", args.eos_token)
        new_tokens = models.take_template(model, tokenizer, args.chat_template_path) if args.chat_template_path else []
        if data_collator is None or args.pad_token:
            models.set_token(
                model, tokenizer, "pad_token", args.pad_token or tokenizer.pad_token or tokenizer.eos_token
            )
        self._has_turns = False
        self._ready: list[Any] = []
        train_dataset = self._prepared(train_dataset, args.packing, "training")
        eval_dataset = self._prepared(eval_dataset, self._packs_eval, "validation")
        if self._has_turns:
            models.stop_at_end_of_turn(model, tokenizer)
        super().__init__(
            model if peft_config is None else models.adapted(model, peft_config, new_tokens), args,
            data_collator or DocumentCollator(tokenizer.pad_token_id, args.pad_to_multiple_of), train_dataset,
            eval_dataset, tokenizer, None, compute_loss_func, compute_metrics, callbacks, optimizers,
            optimizer_cls_and_kwargs, preprocess_logits_for_metrics,
        )  # fmt: skip

    def _refuse_clashes(self, collator: Any, loss_function: Any) -> None:
        args = self.args
        if collator and (args.packing or self._packs_eval) and args.packing_strategy != "wrapped":
            raise SettingsError(
                "Your data_collator would let the documents of a packed row attend to each other. Leave it out, or "
                "give packing=False."
            )
        if loss_function and args.loss_type == "dft":
            raise SettingsError("compute_loss_func would replace loss_type='dft'. Give one or the other.")

    def _use(self, model: Any) -> None:
        super()._use(model)
        config, given = model.config.get_text_config(), self.args.router_aux_loss_coef
        has_router = hasattr(config, "output_router_logits")
        if given and not has_router:
            raise SettingsError("router_aux_loss_coef is for a mixture of experts, which this is not. Leave it out.")
        self._balancing = has_router * (getattr(config, "router_aux_loss_coef", 0) if given is None else given)
        if self._balancing and self.loss_is_scaled_for_ga is None and not self._overrides("compute_loss"):
            self.loss_is_scaled_for_ga = None if self.label_smoother else True
        self._chooser = SftChooser(self.machine, loss=self._token_loss, needs_whole_batches=bool(self._balancing))

    def _prepared(self, rows: Any, packs: bool, name: str) -> Any:
        if rows is None or isinstance(rows, str) or not self.args.prepares or any(rows is one for one in self._ready):
            return rows
        if isinstance(rows, dict):
            return {key: self._prepared(some, packs, f"{key!r}") for key, some in rows.items()}
        with self.args.main_process_first(), showing_messages(quiet=True):
            first = first_row(rows := as_dataset(rows))
            encoder = encoder_for(first, self.processing_class, self.args, self._formatter)
            self._has_turns |= bool(self.processing_class.chat_template and not self._formatter and turns_of(first))
            rows = prepared(rows, encoder, self.args, packs, name)
        self._ready.append(rows)
        return rows

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._prepared(test_dataset, False, "test"))

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        rows = self._prepared(eval_dataset, self._packs_eval, "validation")
        return super().evaluate(rows, ignore_keys, metric_key_prefix)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = {**inputs, "use_cache": False}
        if self.compute_loss_func or self.label_smoother:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if (labels := inputs.pop("labels", None)) is None:
            raise DataError("The batch has no labels. Have your data_collator return them.")
        outputs = model(**inputs, **({"output_router_logits": True} if self._balancing else {}))
        training = inner_of(self.model).training
        loss = self._token_loss.of_logits(outputs.logits, labels, num_items_in_batch, training)
        if self._balancing:
            devices = self.args.batches_a_step // self.args.gradient_accumulation_steps
            is_part = training and num_items_in_batch is not None
            batches = devices * self.current_gradient_accumulation_steps if is_part else 1
            loss = loss + self._balancing * outputs.aux_loss / batches
            outputs = replace(outputs, aux_loss=None, router_logits=None)
        return (loss, replace(outputs, loss=loss)) if return_outputs else loss

    def objective_for(self, batch: Batch, training: bool) -> StepObjective:
        """The rows on which the path is checked do not count towards the accuracy."""
        counts = dict(self._token_loss.counts)
        objective = super().objective_for(batch, training)
        self._token_loss.counts = {} if training else counts
        return objective

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: bool | None = None, ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:  # fmt: skip
        self._token_loss.counts.pop(False, None)
        if prediction_loss_only and self._packs_eval and isinstance(self.data_collator, DocumentCollator):
            output = self._packed_loss(dataloader, metric_key_prefix)
        else:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        output.metrics.update(self._accuracy(False, f"{metric_key_prefix}_"))
        return output

    def _packed_loss(self, dataloader: Any, prefix: str) -> Any:
        """A batch counts by its packed rows, not by its documents. As in TRL, a stream's last counts as a full one."""
        if self.model is not self.machine.model:
            self._use(self.model)
        loader = self.callback_handler.eval_dataloader = undivided(getattr(dataloader, "whole", dataloader))
        name, size = f"{prefix}_loss", self.args.per_device_eval_batch_size
        with self._working(), self.accelerator.reading_whole():
            losses = [scoring.score(self, [batch], True, None, prefix).metrics[name] for batch in loader]
        rows = length_of(getattr(loader, "dataset", None)) or size * len(losses)
        weights = np.clip(rows - size * np.arange(len(losses)), 1, size)
        return EvalLoopOutput(None, None, {name: float(np.average(losses, weights=weights))}, rows)

    def _accuracy(self, training: bool, prefix: str = "") -> dict[str, float]:
        own = [int(count) for count in self._token_loss.counts.pop(training, (0, 0))]
        hits, targets = np.sum(self.machine.process_group.gather(own), 0)
        return {f"{prefix}mean_token_accuracy": float(hits / targets)} if targets else {}

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if logs.keys() >= {"loss", "learning_rate"}:
            logs |= self._accuracy(True)
        if self.args.include_num_input_tokens_seen == "non_padding" and logs.keys() & {"loss", "eval_loss"}:
            logs["num_tokens" if "loss" in logs else "eval_num_tokens"] = self.state.num_input_tokens_seen
        super().log(logs, start_time)
