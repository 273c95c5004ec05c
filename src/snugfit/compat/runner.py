"""The peer's events, logs, evaluations and checkpoints, around the steps of the engine's loop."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from snugfit.batching import BatchSampler, Rows
from snugfit.compat import checkpoints, storage
from snugfit.compat.batches import Batch, Feed, length_of, modern
from snugfit.compat.evaluation import rows_in
from snugfit.compat.objective import StepObjective
from snugfit.compat.optimizers import ScriptUpdater, kind_of
from snugfit.compat.paths import inner_of
from snugfit.config import Recipe
from snugfit.engine.checkpoints import Checkpoints
from snugfit.engine.loop import Loop
from snugfit.engine.state import State, Step
from snugfit.engine.step_runner import LossScale
from snugfit.errors import DataError, SettingsError, Stopped, plural
from snugfit.optim.schedule import Schedule
from snugfit.runtime.offload import offload_store_for
from snugfit.runtime.stopper import Stopper

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loaded(BatchSampler):
    """A step is whatever the objective holds."""

    objective: Any = None

    def at(self, step: int) -> Rows:
        return np.arange(len(self.objective.lengths))


@dataclass(frozen=True)
class _Scheduled(Schedule):
    optimizer: Any = None

    def at(self, step: int) -> float:
        return float(self.optimizer.param_groups[0]["lr"])


@dataclass
class Tally:
    """The steps' losses: since the last log, and in all."""

    recent: float = 0.0
    recent_steps: int = 0
    total: float = 0.0
    steps: int = 0

    def add(self, loss: float) -> None:
        self.recent, self.total = self.recent + loss, self.total + loss
        self.recent_steps, self.steps = self.recent_steps + 1, self.steps + 1

    def take_mean(self) -> float:
        mean, self.recent, self.recent_steps = self.recent / self.recent_steps, 0.0, 0
        return mean


class TrainerRunner:
    def __init__(self, trainer: Any, resumed: Path | None, ignore_keys: Any) -> None:
        self.trainer, self.args, self.machine = trainer, trainer.args, trainer.machine
        self.resumed, self.ignore_keys = resumed, ignore_keys
        loader = trainer.callback_handler.train_dataloader = trainer.get_train_dataloader()
        self.feed = Feed(loader, self.args.batches_a_step, self.args.seed)
        self.batches = length_of(loader)
        self.tally, self.scale = Tally(), LossScale.first(self.machine.precision)
        self._last: Step | None = None
        self._engine: tuple[StepObjective, Iterator[Step]] | None = None
        self._rows, self._started = 0, time.time()

    def run(self) -> Any:
        trainer, machine = self.trainer, self.machine
        self._open()
        with closing(offload_store_for(machine.device, Path(self.args.output_dir))) as offload_store:
            self.updater = ScriptUpdater(
                trainer.model, trainer.optimizer, offload_store, machine.process_group, trainer.tell
            )
            try:
                with (stopper := Stopper()).listening():
                    self._epochs(stopper)
            finally:
                self.updater.finish()
        checkpoints.finish(trainer)
        state = trainer.state
        metrics = speed_metrics(
            "train", self._started, num_samples=self._rows, num_steps=state.global_step - self._first
        )
        metrics |= {"total_flos": state.total_flos, "train_loss": self.tally.total / max(1, self.tally.steps)}
        return TrainOutput(state.global_step, metrics["train_loss"], metrics)

    def _open(self) -> None:
        """Settle the length, and go back to any checkpoint."""
        trainer, args = self.trainer, self.args
        if self.batches == 0:
            raise DataError("There are fewer rows than one batch. Give more rows, or set dataloader_drop_last=False.")
        if self.batches is None and args.max_steps <= 0:
            raise SettingsError("The training data has no length, and may be endless. Give max_steps.")
        each = math.ceil(self.batches / args.batches_a_step) if self.batches else None
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * (each or 0))
        state, own = storage.load_state(self.resumed) if self.resumed else (TrainerState(), {})
        if self.resumed:
            storage.load_weights(self.resumed, trainer.model)
        self.machine.ready_weights()
        trainer.create_optimizer_and_scheduler(steps)
        handler = trainer.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = trainer.model, trainer.optimizer, trainer.lr_scheduler
        trainer.state, self._first = state, state.global_step
        if self.resumed:
            self._go_back(own, each)
        state.compute_steps(args, steps)
        state.max_steps, state.num_train_epochs = steps, math.ceil(steps / each) if each else sys.maxsize
        state.train_batch_size = args.per_device_train_batch_size
        state.is_world_process_zero, state.is_local_process_zero = (
            self.machine.process_group.leads,
            not self.machine.process_group.local_rank,
        )
        log.info(
            f"Training for {plural(steps, 'step')}, with an effective batch size of "
            f"{args.per_device_train_batch_size * args.batches_a_step:,}."
        )

    def _go_back(self, own: dict[str, Any], each: int | None) -> None:
        assert self.resumed
        trainer, feed, step = self.trainer, self.feed, self.trainer.state.global_step
        if not storage.load_optimizer(self.resumed, trainer.optimizer, trainer.lr_scheduler):
            log.warning(
                f"{self.resumed} holds only the model, so the optimizer and the learning rate schedule start over."
            )
        checkpoints.restore_callbacks(trainer)
        feed.epoch, taken = divmod(step, each) if each else (0, step)
        feed.taken = taken * feed.batches_a_step
        if own:
            self.tally, self.scale = Tally(**own["tally"]), LossScale(**own["scale"])
        if own and not each:
            feed.epoch, feed.taken = own["epoch"], own["taken"]
        feed.taken *= not self.args.ignore_data_skip
        log.info(f"Resuming after step {step}.")

    def _epochs(self, stopper: Stopper) -> None:
        trainer, feed, process_group = self.trainer, self.feed, self.machine.process_group
        trainer.tell("on_train_begin")
        if self.args.eval_on_start:
            trainer.evaluate(ignore_keys=self.ignore_keys)
        while trainer.state.global_step < trainer.state.max_steps and not self._is_told("should_training_stop"):
            process_group.lead(feed.open)
            if self.resumed and trainer.state.global_step == self._first:
                storage.load_randomness(self.resumed)
            trainer.tell("on_epoch_begin")
            while batches := process_group.lead(self._take):
                self._step(batches)
                self._answer()
                if heard := next(filter(None, process_group.gather(stopper.signal)), None):
                    raise Stopped(f"Stopped by {heard}. Give resume_from_checkpoint to continue from {self._save()}.")
                if self._is_told("should_training_stop") or self._is_told("should_epoch_stop"):
                    break
            if not feed.taken:
                raise DataError("The training data gave no rows. If it can be read only once, convert it to a list.")
            trainer.tell("on_epoch_end")
            self._answer()
            feed.epoch, feed.taken = feed.epoch + 1, 0

    def _is_told(self, flag: str) -> bool:
        """By a callback in any process."""
        return any(self.machine.process_group.gather(getattr(self.trainer.control, flag)))

    def _take(self) -> list[Batch]:
        return [modern(batch, inner_of(self.trainer.model), self.machine.note) for batch in self.feed.take()]

    def _step(self, batches: list[Batch]) -> None:
        trainer, state, feed = self.trainer, self.trainer.state, self.feed
        trainer.tell("on_step_begin")
        with self.machine.device.own_randomness():
            objective, steps = self._engine = self._engine or self._start(batches)
            objective.load(batches)
            trainer.model.train()
            with objective.stock_afterwards():
                self._last = next(steps)
        if not checkpoints.follows_metric(trainer.lr_scheduler):
            trainer.lr_scheduler.step()
        self.tally.add(self._last.loss)
        feed.taken += len(batches)
        state.global_step += 1
        state.epoch = feed.epoch + feed.taken / (self.batches or state.max_steps * feed.batches_a_step)
        self._count(batches)
        trainer.tell("on_step_end")

    def _start(self, batches: list[Batch]) -> tuple[StepObjective, Iterator[Step]]:
        trainer, args, state = self.trainer, self.args, self.trainer.state
        objective = trainer.objective_for(batches[0], training=True)
        objective.load(batches)
        step_runner = self.machine.for_training(objective, kind_of(trainer.optimizer))
        sampler = _Loaded(np.zeros(1, np.int64), 1, args.seed, objective=objective)
        schedule = _Scheduled("", args.learning_rate, 0, 0, state.max_steps, trainer.optimizer)
        recipe = Recipe(seed=args.seed, clip_norm=max(0, args.max_grad_norm or 0))
        engine_state, unused = State(state.global_step, scale=self.scale), Checkpoints(Path(args.output_dir))
        inner = inner_of(trainer.model)
        self._weights = inner.num_parameters(exclude_embeddings=True) if hasattr(inner, "num_parameters") else 0
        return objective, Loop(step_runner, self.updater, sampler, schedule, recipe, None, unused, engine_state).steps()

    def _count(self, batches: list[Batch]) -> None:
        state, counted = self.trainer.state, self.args.include_num_input_tokens_seen
        self._rows += sum(map(rows_in, batches))
        for batch in (batch for batch in batches if "input_ids" in batch):
            tokens = batch["input_ids"].numel()
            state.total_flos += 6.0 * tokens * self._weights
            if counted != "no":
                is_masked = counted == "non_padding" and "attention_mask" in batch
                state.num_input_tokens_seen += int(batch["attention_mask"].sum()) if is_masked else tokens

    def _answer(self) -> None:
        """Do what the callbacks have asked for."""
        trainer, last = self.trainer, self._last
        if self._is_told("should_log") and self.tally.recent_steps and last:
            trainer.log({"loss": self.tally.take_mean(), "grad_norm": last.grad_norm, "learning_rate": last.lr})
        if self._is_told("should_evaluate"):
            checkpoints.judge(trainer, trainer.evaluate(ignore_keys=self.ignore_keys))
        if self._is_told("should_save"):
            self._save()
            trainer.tell("on_save")

    def _save(self) -> Path:
        own = {"tally": asdict(self.tally), "scale": asdict(self.scale)}
        return checkpoints.save(self.trainer, self.updater, own | {"epoch": self.feed.epoch, "taken": self.feed.taken})
