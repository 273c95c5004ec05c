"""The peer's events, logs, evaluations and checkpoints, around the steps of the engine's loop."""

import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import TrainerState
from transformers.integrations import hp_params
from transformers.trainer_utils import TrainOutput, speed_metrics

from snugfit.batching import BatchSampler, Rows
from snugfit.compat import checkpoints, storage
from snugfit.compat.accelerator import moved
from snugfit.compat.batches import Batch, Feed, length_of, undivided
from snugfit.compat.evaluation import rows_in
from snugfit.compat.objective import StepObjective
from snugfit.compat.optimizers import ScriptUpdater, kind_of
from snugfit.compat.overrides import call, overridden
from snugfit.compat.stepwise import StepwiseObjective, StepwiseRunner, turns_in
from snugfit.config import Recipe
from snugfit.engine.checkpoints import Checkpoints
from snugfit.engine.loop import Loop
from snugfit.engine.state import State, Step
from snugfit.engine.step_runner import LossScale
from snugfit.errors import DataError, SettingsError, Stopped, plural
from snugfit.models.layers import own_weights
from snugfit.optim.overlap import Overlap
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


class _Taken(NamedTuple):
    """A step's batches, its `num_items_in_batch`, and how many of the epoch's batches have now been read."""

    batches: list[Batch]
    items: Any
    so_far: int


class TrainerRunner:
    def __init__(self, trainer: Any, resumed: Path | None, ignore_keys: Any, trial: Any = None) -> None:
        self.trainer, self.args, self.machine = trainer, trainer.args, trainer.machine
        self.resumed, self.ignore_keys, self.trial = resumed, ignore_keys, trial
        with trainer.accelerator.reading_whole():
            trainer.callback_handler.train_dataloader = trainer.get_train_dataloader()
            self.feed = Feed(
                undivided(trainer.callback_handler.train_dataloader), self.args.batches_a_step, trainer._data_seed
            )
            self.batches = length_of(self.feed.loader)
        self.folder = Path(trainer._get_output_dir(trial))
        self.tally, self.scale = Tally(), LossScale.first(self.machine.precision)
        self._last: Step | None = None
        self._engine: tuple[StepObjective, Iterator[Step]] | None = None
        self._unlogged: Any = None
        self._rows, self._started = 0, time.time()

    def run(self) -> Any:
        trainer, machine = self.trainer, self.machine
        self._open()
        with closing(offload_store_for(machine.device, Path(self.args.output_dir))) as offload_store:
            self.updater = machine.updater(trainer.optimizer, offload_store, trainer.tell)
            try:
                with (stopper := Stopper()).listening():
                    self._epochs(stopper)
            finally:
                self.updater.finish()
        checkpoints.finish(trainer, self.folder)
        trainer.store_flos()
        state = trainer.state
        if self.batches and overridden(trainer, "num_examples"):
            epochs = (state.global_step - self._first) / math.ceil(self.batches / self.feed.batches_a_step)
            self._rows = trainer.num_examples(self.feed.loader) * epochs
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
            trainer._load_from_checkpoint(str(self.resumed))
        self.machine.ready_weights()
        trainer.create_optimizer_and_scheduler(steps)
        trainer.model_wrapped = trainer._wrap_model(trainer.model)
        handler = trainer.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = trainer.model, trainer.optimizer, trainer.lr_scheduler
        trainer.state, self._first = state, state.global_step
        if self.resumed:
            self._go_back(own, each)
        state.compute_steps(args, steps)
        state.max_steps, state.num_train_epochs = steps, math.ceil(steps / each) if each else sys.maxsize
        state.train_batch_size, state.is_hyper_param_search = trainer._train_batch_size, self.trial is not None
        if self.trial is not None:
            state.trial_name = trainer.hp_name(self.trial) if trainer.hp_name else None
            state.trial_params = hp_params(self.trial)
        trainer._globalstep_last_logged = state.global_step - self.tally.recent_steps
        trainer._total_loss_scalar, trainer.current_flos, trainer._counted_weights = 0.0, 0.0, None
        state.is_world_process_zero, state.is_local_process_zero = (
            self.machine.process_group.leads,
            not self.machine.process_group.local_rank,
        )
        log.info(
            f"Training for {plural(steps, 'step')}, with an effective batch size of "
            f"{trainer.get_total_train_batch_size(args):,}."
        )

    def _go_back(self, own: dict[str, Any], each: int | None) -> None:
        assert self.resumed
        trainer, feed, step = self.trainer, self.feed, self.trainer.state.global_step
        trainer._load_optimizer_and_scheduler(str(self.resumed))
        checkpoints.restore_callbacks(trainer)
        feed.epoch, taken = divmod(step, each) if each else (0, step)
        feed.taken = taken * feed.batches_a_step
        if own:
            self.tally, self.scale = Tally(**own["tally"]), LossScale(**own["scale"])
        if own and not each:
            feed.epoch, feed.taken = own["epoch"], own["taken"]
        feed.taken *= not self.args.ignore_data_skip
        feed.randomness = storage.read_randomness(self.resumed)
        log.info(f"Resuming after step {step}.")

    def _epochs(self, stopper: Stopper) -> None:
        trainer, feed, process_group = self.trainer, self.feed, self.machine.process_group
        trainer.tell("on_train_begin")
        if self.args.eval_on_start:
            trainer._evaluate(self.trial, self.ignore_keys, skip_scheduler=True)
        while trainer.state.global_step < trainer.state.max_steps and not trainer.is_told("should_training_stop"):
            self._open_epoch()
            while (taken := process_group.lead(self._take)).batches:
                self._step(taken)
                self._answer()
                if heard := next(filter(None, process_group.gather(stopper.signal)), None):
                    self.machine.unshard()
                    trainer._save_checkpoint(trainer.model_wrapped, self.trial)
                    saved = self.folder / f"checkpoint-{trainer.state.global_step}"
                    raise Stopped(f"Stopped by {heard}. Give resume_from_checkpoint to continue from {saved}.")
                if trainer.is_told("should_training_stop") or trainer.is_told("should_epoch_stop"):
                    break
            if not feed.taken:
                raise DataError("The training data gave no rows. If it can be read only once, convert it to a list.")
            self.machine.unshard()
            trainer.tell("on_epoch_end")
            self._answer()
            feed.epoch, feed.taken = feed.epoch + 1, 0

    def _open_epoch(self) -> None:
        trainer, resume = self.trainer, None
        if self.resumed and trainer.state.global_step == self._first:
            resume = partial(trainer._load_rng_state, str(self.resumed))
        if resume and not (self.feed.taken and self.machine.process_group.leads):
            resume()
        trainer.tell("on_epoch_begin")
        with trainer.accelerator.reading_whole():
            self.machine.process_group.lead(partial(self.feed.open, resume if self.feed.taken else None))

    def _take(self) -> _Taken:
        trainer, feed = self.trainer, self.feed
        count = feed.batches_a_step
        if self.batches and overridden(trainer, "get_batch_samples"):  # It may not expect the batches to run out.
            count = min(count, self.batches - feed.taken)
        if count <= 0:
            return _Taken([], None, feed.taken)
        with trainer.accelerator.reading_whole():
            device = self.machine.device.torch
            batches, items = call(trainer.get_batch_samples, epoch_iterator=feed, num_batches=count, device=device)
        return _Taken(list(batches), moved(items, torch.device("cpu")), feed.taken)

    def _step(self, taken: _Taken) -> None:
        trainer, state, feed, batches = self.trainer, self.trainer.state, self.feed, taken.batches
        trainer.tell("on_step_begin")
        trainer.current_gradient_accumulation_steps = turns_in(len(batches), self.args)
        with self.machine.device.own_randomness():
            objective, steps = self._engine = self._engine or self._start(batches)
            objective.load(batches)
            if isinstance(objective, StepwiseObjective):
                objective.items = taken.items
            self.machine.shard(objective)
            trainer.model.train()
            with objective.stock_afterwards():
                self._last = next(steps)
        if isinstance(objective, StepwiseObjective):  # Evaluation has yet to check its own path, which needs none.
            self.updater.clear_gradients(keep=False)
        if not checkpoints.follows_metric(trainer.lr_scheduler):
            trainer.lr_scheduler.step()
        self.tally.add(self._last.loss)
        self._unlogged = None
        feed.taken = taken.so_far
        state.global_step += 1
        state.epoch = feed.epoch + feed.taken / (self.batches or state.max_steps * feed.batches_a_step)
        self._count(batches)
        trainer.tell("on_step_end")

    def _start(self, batches: list[Batch]) -> tuple[StepObjective, Iterator[Step]]:
        trainer, args, state = self.trainer, self.args, self.trainer.state
        objective = trainer.objective_for(batches[0], training=True)
        objective.load(batches)
        step_runner = self.machine.for_training(objective, kind_of(trainer.optimizer))
        if isinstance(objective, StepwiseObjective):
            step_runner = StepwiseRunner.like(step_runner)
        elif objective.path and type(self.updater) is ScriptUpdater:
            self.updater.overlap = Overlap(self.machine.process_group, own_weights(trainer.model))
        sampler = _Loaded(np.zeros(1, np.int64), 1, args.seed, objective=objective)
        schedule = _Scheduled("", args.learning_rate, 0, 0, state.max_steps, trainer.optimizer)
        recipe = Recipe(seed=args.seed, clip_norm=max(0, args.max_grad_norm or 0))
        engine_state, unused = State(state.global_step, scale=self.scale), Checkpoints(Path(args.output_dir))
        return objective, Loop(step_runner, self.updater, sampler, schedule, recipe, None, unused, engine_state).steps()

    def _count(self, batches: list[Batch]) -> None:
        state, counted = self.trainer.state, self.args.include_num_input_tokens_seen
        self._rows += sum(map(rows_in, batches))
        self.trainer.current_flos += float(sum(map(self.trainer.floating_point_ops, batches)))
        name = getattr(self.trainer.model, "main_input_name", "input_ids")
        for batch in (batch for batch in batches if counted != "no" and isinstance(batch, Mapping) and name in batch):
            is_masked = counted == "non_padding" and "attention_mask" in batch
            state.num_input_tokens_seen += int(batch["attention_mask"].sum()) if is_masked else batch[name].numel()

    def _answer(self) -> None:
        """Do what the callbacks have asked for. An override may log the loss itself."""
        trainer, last, tally = self.trainer, self._last, self.tally
        is_own, sharding = overridden(trainer, "_maybe_log_save_evaluate"), self.machine.sharding
        if sharding and (trainer.is_told("should_save") or (sharding.fits and trainer.is_told("should_evaluate"))):
            sharding.unshard()
        self._unlogged = torch.tensor(tally.recent, dtype=torch.float64)
        if is_own and not self.machine.device.is_cpu:
            self._unlogged = self._unlogged.float().to(self.machine.device.torch)
        norm = torch.tensor(last.grad_norm, dtype=torch.float64) if last else None
        call(
            trainer._maybe_log_save_evaluate, tr_loss=self._unlogged, grad_norm=norm,
            model=trainer.model_wrapped, trial=self.trial, epoch=self.feed.epoch, ignore_keys_for_eval=self.ignore_keys,
            start_time=self._started, learning_rate=last and last.lr,
        )  # fmt: skip
        self._settle()

    def _settle(self) -> None:
        if self._unlogged is not None:
            self.tally.recent = float(self._unlogged)
            self.tally.recent_steps = self.trainer.state.global_step - self.trainer._globalstep_last_logged

    def own_state(self) -> dict[str, Any]:
        self._settle()
        feed = self.feed
        return {"tally": asdict(self.tally), "scale": asdict(self.scale), "epoch": feed.epoch, "taken": feed.taken}
