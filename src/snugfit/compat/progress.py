"""The methods that log, evaluate, save and load between steps. A subclass may override each."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from snugfit.compat import checkpoints, randomness, storage
from snugfit.compat.accelerator import ScriptAccelerator
from snugfit.compat.batches import Batch
from snugfit.compat.machine import Machine
from snugfit.compat.overrides import call
from snugfit.compat.paths import inner_of

log = logging.getLogger(__name__)


class Progressing:
    """`_runner` is there during `train`."""

    args: Any
    model: Any
    machine: Machine
    accelerator: ScriptAccelerator
    state: Any
    control: Any
    optimizer: Any
    lr_scheduler: Any
    processing_class: Any
    data_collator: Any
    hp_search_backend: Any
    hp_name: Any
    log: Callable[..., None]
    tell: Callable[..., None]
    evaluate: Callable[..., Any]
    push_to_hub: Callable[..., Any]
    _report_to_hp_search: Callable[..., None]
    current_flos = _total_loss_scalar = 0.0
    _globalstep_last_logged = 0
    _counted_weights: int | None = None
    _runner: Any = None

    def is_told(self, flag: str) -> bool:
        """By a callback in any process."""
        return any(self.machine.process_group.gather(getattr(self.control, flag)))

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: Any, trial: Any, epoch: int, ignore_keys_for_eval: Any,
        start_time: float | None = None, learning_rate: float | None = None,
    ) -> None:  # fmt: skip
        """`tr_loss` is the sum of the steps' losses since the last log."""
        if self.is_told("should_log") and (steps := self.state.global_step - self._globalstep_last_logged):
            logs = {"loss": float(tr_loss) / steps} | ({} if grad_norm is None else {"grad_norm": float(grad_norm)})
            logs["learning_rate"] = self._get_learning_rate() if learning_rate is None else learning_rate
            self._total_loss_scalar += float(tr_loss)
            self._globalstep_last_logged = self.state.global_step
            tr_loss.zero_()
            self.store_flos()
            call(self.log, logs=logs, start_time=start_time)
        if self.is_told("should_evaluate"):
            is_best = self._determine_best_metric(metrics=self._evaluate(trial, ignore_keys_for_eval), trial=trial)
            if self.args.save_strategy == "best" or (is_best and self.args.load_best_model_at_end):
                self.control.should_save = is_best
        if self.is_told("should_save"):
            self._save_checkpoint(model, trial)
            self.tell("on_save")

    def _nested_gather(self, tensors: Any, name: str | None = None) -> Any:
        return self.accelerator.gather(tensors)

    def _get_learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def floating_point_ops(self, inputs: Batch) -> int:
        inner = inner_of(self.model)
        main = inputs.get(getattr(inner, "main_input_name", "input_ids")) if isinstance(inputs, Mapping) else None
        if not (isinstance(main, Tensor) and hasattr(inner, "num_parameters")):
            return 0
        self._counted_weights = self._counted_weights or inner.num_parameters(exclude_embeddings=True)
        return 6 * main.numel() * (self._counted_weights or 0)

    def store_flos(self) -> None:
        self.state.total_flos += self.current_flos
        self.current_flos = 0.0

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        metrics = self.evaluate(ignore_keys=ignore_keys_for_eval)
        self._report_to_hp_search(trial, self.state.global_step, metrics)
        if checkpoints.follows_metric(self.lr_scheduler) and self.args.metric_for_best_model and not skip_scheduler:
            self.lr_scheduler.step(checkpoints.best_metric(self.args, metrics))
        return metrics

    def _determine_best_metric(self, metrics: dict[str, Any], trial: Any) -> bool:
        """On a tie the earlier weights stay the best, as in the peer."""
        args, state = self.args, self.state
        if args.metric_for_best_model is None:
            return False
        score, sign = checkpoints.best_metric(args, metrics), 1 if args.greater_is_better else -1
        if is_best := bool(state.best_metric is None or sign * score > sign * state.best_metric):
            state.best_metric, state.best_global_step = score, state.global_step
        return is_best

    def _get_output_dir(self, trial: Any) -> str:
        if self.hp_search_backend is None or trial is None:
            return str(self.args.output_dir)
        return str(Path(self.args.output_dir, self.hp_name(trial) if self.hp_name else f"run-{trial.number}"))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self.machine.unshard()
        if self.machine.process_group.leads:
            with self.machine.on_host():
                self._save(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if self.machine.process_group.leads:
            storage.save_weights(Path(output_dir or self.args.output_dir), self.model, processor, self.args, state_dict)

    def _save_checkpoint(self, model: Any, trial: Any, metrics: Any = None) -> None:
        self.store_flos()
        checkpoints.save(self, Path(self._get_output_dir(trial=trial)))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.machine.process_group.leads:
            holder = self._runner.updater if self._runner else self.optimizer
            storage.save_optimizer(Path(output_dir), holder.state_dict(), self.lr_scheduler)

    def _save_scaler(self, output_dir: str) -> None:
        """fp16's loss scale is stored with the rest of snugfit's own state."""
        if self.machine.process_group.leads and self._runner:
            storage.save_own_state(Path(output_dir), self._runner.own_state())

    def _save_rng_state(self, output_dir: str) -> None:
        if self.machine.process_group.leads:
            storage.save_randomness(Path(output_dir), self._runner.feed.randomness if self._runner else {})

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        storage.load_weights(Path(resume_from_checkpoint), self.model if model is None else model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and not storage.load_optimizer(Path(checkpoint), self.optimizer, self.lr_scheduler):
            log.warning(
                f"{checkpoint} holds only the model, so the optimizer and the learning rate schedule start over."
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        randomness.restore(storage.read_randomness(Path(checkpoint)) if checkpoint else None)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        self.machine.process_group.lead(lambda: storage.load_weights(best, self.model))
        self.machine.ready_weights()
