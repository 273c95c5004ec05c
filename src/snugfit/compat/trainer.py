"""`Trainer`: what a script calls."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import trainer_callback, trainer_pt_utils
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import PredictionOutput, TrainerMemoryTracker, align_special_tokens, speed_metrics

from snugfit.compat import checkpoints, hub, ordering, randomness, scoring
from snugfit.compat.accelerator import ScriptAccelerator
from snugfit.compat.arguments import adopted
from snugfit.compat.batches import Batch, undivided
from snugfit.compat.choosing import Chooser
from snugfit.compat.hooks import Hooks
from snugfit.compat.machine import Machine
from snugfit.compat.objective import StepObjective
from snugfit.compat.overrides import AROUND_THE_MODEL, call, overridden, refuse_uncalled
from snugfit.compat.progress import Progressing
from snugfit.compat.runner import TrainerRunner
from snugfit.compat.search import Searching
from snugfit.compat.stepwise import StepwiseObjective, needing_batches
from snugfit.errors import SettingsError, listing


class Trainer(Hooks, Searching, Progressing):
    """Takes the arguments of transformers.Trainer, and its older `tokenizer` and `prediction_loss_only`."""

    log_metrics = trainer_pt_utils.log_metrics
    metrics_format = staticmethod(trainer_pt_utils.metrics_format)
    save_metrics = trainer_pt_utils.save_metrics
    save_state = trainer_pt_utils.save_state
    get_learning_rates = trainer_pt_utils.get_learning_rates
    get_optimizer_group = trainer_pt_utils.get_optimizer_group
    get_num_trainable_parameters = trainer_pt_utils.get_num_trainable_parameters
    create_model_card = hub.create_model_card
    push_to_hub = hub.push_to_hub
    # The peer's wrappers, for which subclasses test. Here even a sharded model is whole when it is saved.
    deepspeed = neftune_noise_alpha = None
    is_deepspeed_enabled = is_fsdp_enabled = is_fsdp_xla_enabled = is_fsdp_xla_v2_enabled = is_tp_enabled = False
    is_model_parallel = use_apex = use_cpu_amp = do_grad_scaling = False
    place_model_on_device = True

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, train_dataset: Any = None,
        eval_dataset: Any = None, processing_class: Any = None, model_init: Callable[..., Any] | None = None,
        compute_loss_func: Callable[..., Any] | None = None, compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[Any] | None = None, optimizers: tuple[Any, Any] | None = (None, None),
        optimizer_cls_and_kwargs: Any = None, preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        *, tokenizer: Any = None, prediction_loss_only: bool = False,
    ) -> None:  # fmt: skip
        self.args = args = adopted(args)
        args.prediction_loss_only |= prediction_loss_only
        self._memory_tracker = TrainerMemoryTracker(args.skip_memory_metrics)
        self._memory_tracker.start()
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.processing_class = tokenizer if processing_class is None else processing_class
        self.data_collator = data_collator or self._default_collator()
        self.compute_loss_func, self.compute_metrics = compute_loss_func, compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        self.model_init, self.optimizer_cls_and_kwargs = model_init, optimizer_cls_and_kwargs
        self.optimizer, self.lr_scheduler = optimizers or (None, None)
        self._check(model)
        self._take(model)
        self.hub_model_id, self.gather_function = args.hub_model_id, self.accelerator.gather_for_metrics
        shown = trainer_callback.PrinterCallback if args.disable_tqdm else trainer_callback.ProgressCallback
        every = [trainer_callback.DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to)]
        self.callback_handler = trainer_callback.CallbackHandler(
            [*every, *(callbacks or []), shown], self.model, self.processing_class, self.optimizer, self.lr_scheduler
        )
        for callback in self.callback_handler.callbacks:
            if args.logging_dir and hasattr(callback, "logging_dir"):
                callback.logging_dir = args.logging_dir
        self.state = trainer_callback.TrainerState(
            is_local_process_zero=self.is_local_process_zero(), is_world_process_zero=self.is_world_process_zero()
        )
        self.control, self.is_in_train = trainer_callback.TrainerControl(), False
        self.machine.process_group.lead(lambda: checkpoints.require_folder(Path(args.output_dir)))
        self.tell("on_init_end")
        self._memory_tracker.stop_and_update_metrics()

    def _check(self, model: Any) -> None:
        if model is None and self.model_init is None:
            raise SettingsError("There is no model. Give model, or model_init.")
        if self.model_init and (self.optimizer or self.lr_scheduler):
            raise SettingsError(
                "model_init creates new parameters, which the given optimizers would not update. Give model_init or "
                "optimizers, not both."
            )
        if self.args.eval_strategy != "no" and self.eval_dataset is None:
            raise SettingsError("eval_strategy needs validation data. Give eval_dataset, or eval_strategy='no'.")
        refuse_uncalled(self)

    def _take(self, model: Any, trial: Any = None) -> None:
        args = self.args
        (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
        if self.model_init:
            model = self.call_model_init(trial)
        self._use(model)

    def _use(self, model: Any) -> None:
        """A script may also set `model` later."""
        if hasattr(self, "machine"):
            self.optimizer = self.lr_scheduler = None
        self.model = self.model_wrapped = model
        self.machine = Machine(self.args, model)
        self.accelerator = vars(self).get("accelerator") or ScriptAccelerator(self)
        self._chooser = Chooser(self.machine)
        self._learn_signature()
        if hasattr(getattr(model, "config", None), "use_cache"):
            model.config.use_cache = self.args.use_cache

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None,
        *, model_path: Any = None,
    ) -> Any:  # fmt: skip
        if self.train_dataset is None and not self._overrides("get_train_dataloader"):
            raise SettingsError("There are no rows to train on. Give train_dataset.")
        refuse_uncalled(self)
        given = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        resumed = checkpoints.to_resume(given, model_path, self.args.output_dir)
        if self.model_init:
            self._take(None, trial)
        elif self.model is not self.machine.model:
            self._use(self.model)
        self._align_tokens()
        self._hp_search_setup(trial)
        self._memory_tracker.start()
        self._chooser.paths.clear()
        self.is_in_train = True
        try:
            with self._working():
                self._try_metrics()
                self._runner = TrainerRunner(self, resumed, ignore_keys_for_eval, trial)
                output = self._runner.run()
        finally:
            self.is_in_train, self._runner = False, None
        self._memory_tracker.stop_and_update_metrics(output.metrics)
        self.log(output.metrics)
        self.tell("on_train_end")
        return output

    @contextmanager
    def _working(self) -> Iterator[None]:
        """The machine puts torch's generator back. What the script's data have drawn from it stays drawn."""
        with self.machine.working():
            yield
            drawn = torch.get_rng_state()
        torch.set_rng_state(drawn)

    def _align_tokens(self) -> None:
        is_processor = hasattr(self.processing_class, "tokenizer")
        tokenizer = self.processing_class.tokenizer if is_processor else self.processing_class
        has_config = isinstance(getattr(self.model, "config", None), transformers.PreTrainedConfig)
        if has_config and isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            align_special_tokens(self.model, tokenizer)

    def _try_metrics(self) -> None:
        args, rows = self.args, self.eval_dataset
        if not (args.do_eval and self.compute_metrics and rows is not None):
            return
        if overridden(self, "evaluate", "evaluation_loop", "_evaluate", "_wrap_model"):
            return
        if args.prediction_loss_only or args.batch_eval_metrics or args.eval_on_start or iter(rows) is rows:
            return
        with self.machine.device.own_randomness(), randomness.kept(), self.accelerator.reading_whole():
            for name in rows if isinstance(rows, dict) else [None]:
                metrics = scoring.try_metrics(self, self.get_eval_dataloader(name))
        # A callback of the script's own may add a metric.
        is_all = all(type(one).__module__.startswith("transformers.") for one in self.callback_handler.callbacks)
        if args.metric_for_best_model and is_all and not (isinstance(rows, dict) or self._overrides("log")):
            checkpoints.best_metric(args, metrics | speed_metrics("eval", time.time() - 1, 1, 1))

    def objective_for(self, batch: Batch, training: bool) -> StepObjective:
        loss = self.script_loss(self.model)
        is_stock = not (self.compute_loss_func or overridden(self, "compute_loss", *AROUND_THE_MODEL))
        if training and (names := needing_batches(self)):
            self.machine.note(
                f"This script has its own {listing(names)}. So each batch runs whole and with its padding, not in "
                "padding-free micro-batches."
            )
            return StepwiseObjective(self)
        if training:
            sums = self.loss_is_scaled_for_ga
            objective = self._chooser.for_training(batch, loss, is_stock, bool(self.compute_loss_func))
            objective.sums = objective.sums if sums is None else sums and self.args.batches_a_step > 1
            return objective
        return self._chooser.for_evaluation(batch, loss, is_stock, self._has_labels(batch))

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(rows, dict):
            found = (self.evaluate(some, ignore_keys, f"{metric_key_prefix}_{name}") for name, some in rows.items())
            return {name: value for metrics in found for name, value in metrics.items()}
        self._memory_tracker.start()
        loader = self.get_eval_dataloader(rows)
        loss_only = None if self.compute_metrics else True
        metrics = self._timed(loader, "Evaluation", loss_only, ignore_keys, metric_key_prefix).metrics
        self.log(metrics)
        self.tell("on_evaluate", metrics)
        self._memory_tracker.stop_and_update_metrics(metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> Any:
        self._memory_tracker.start()
        output = self._timed(self.get_test_dataloader(test_dataset), "Prediction", None, ignore_keys, metric_key_prefix)
        self.tell("on_predict", output.metrics)
        self._memory_tracker.stop_and_update_metrics(output.metrics)
        return PredictionOutput(output.predictions, output.label_ids, output.metrics)

    def _timed(self, loader: Any, description: str, loss_only: bool | None, ignore_keys: Any, prefix: str) -> Any:
        started = time.time()
        output = self.evaluation_loop(
            loader, description, prediction_loss_only=loss_only, ignore_keys=ignore_keys, metric_key_prefix=prefix
        )
        batches = math.ceil(output.num_samples / self.args.per_device_eval_batch_size)
        output.metrics.update(speed_metrics(prefix, started, num_samples=output.num_samples, num_steps=batches))
        return output

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: bool | None = None, ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:  # fmt: skip
        if self.model is not self.machine.model:
            self._use(self.model)
        loader = self.callback_handler.eval_dataloader = undivided(getattr(dataloader, "whole", dataloader))
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        wrapped = call(self._wrap_model, model=self.model, training=False)
        self._evaluated = None if wrapped is self.model else wrapped.eval()
        with self._working(), self.accelerator.reading_whole(), ordering.restored(self, loader) as restore:
            output = restore(scoring.score(self, loader, loss_only, ignore_keys, metric_key_prefix))
            if not self.is_in_train:
                self.machine.unshard()
            return output

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._train_batch_size * int(args.batches_a_step)

    def end(self) -> None:
        """There is nothing to close."""

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        if self.args.include_num_input_tokens_seen != "no":
            logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self.tell("on_log", logs)

    def tell(self, event: str, *more: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *more)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.machine.process_group.leads

    def is_local_process_zero(self) -> bool:
        return self.machine.process_group.local_rank == 0

    is_world_master, is_local_master = is_world_process_zero, is_local_process_zero

    def main_process_first(self, local: bool = True, desc: str = "work") -> Any:
        return self.args.main_process_first(local, desc)

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.processing_class = tokenizer
