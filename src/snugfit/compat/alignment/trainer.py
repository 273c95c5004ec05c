"""What DPOTrainer and GRPOTrainer share. The script's batches only carry a step's rows to an objective that trains."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput

from snugfit.batching import Cost, Rows
from snugfit.compat.alignment.config import AlignmentConfig, config_of
from snugfit.compat.batches import Batch, undivided
from snugfit.compat.objective import ScriptLoss, StepObjective
from snugfit.compat.paths import Path, inner_of
from snugfit.compat.sft import model as models
from snugfit.compat.trainer import Trainer
from snugfit.compat.unpadding import IGNORED, is_causal
from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import SettingsError, listing
from snugfit.models.layers import disable_dropout
from snugfit.models.source import Head
from snugfit.speedups.networks import Padded
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.utils.rng import RngKey

RollOut = Callable[[StepRunner, "CarriedStep", RngKey], tuple[Objective, Rows]]


def padded_batch(rows: Sequence[Sequence[int]], starts: Sequence[int], filler: int) -> Batch:
    """Each row's tokens are targets from its start on."""
    ids, real = Tokens.of(rows).padded(filler)
    labels = np.where(real & (np.arange(ids.shape[1]) >= np.array(starts)[:, None]), ids, IGNORED)
    arrays = {"input_ids": ids, "attention_mask": real.astype(np.int64), "labels": labels}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def stock_vocabulary(model: Any) -> Vocabulary:
    return Vocabulary(model, Padded(model, model.device), chunked=False)


class CarriedStep(StepObjective):
    """`places` are those of its rows in the dataset, where the batches name them."""

    path: Path

    def __init__(self, loss: ScriptLoss, path: Path, cost: Cost, roll_out: RollOut) -> None:
        super().__init__(loss, path, cost, sums=False, keeps_gradients=True)
        self._roll_out = roll_out
        self.places: list[int] = []

    def load(self, batches: list[Batch]) -> None:
        self.places = [place for batch in batches if "places" in batch for place in batch["places"].tolist()]
        super().load([*map(_without_places, batches)])

    @property
    def vocabulary(self) -> Vocabulary:
        assert self.path.vocabulary
        return self.path.vocabulary

    @property
    def sequences(self) -> Sequences:
        assert self.rows
        return self.rows.sequences

    def in_own_precision(self, step_runner: StepRunner) -> StepRunner:
        return replace(step_runner, precision="fp32") if self.path.has_cpu_kernels else step_runner

    def roll_out(self, step_runner: StepRunner, rows: Rows, rng_key: RngKey) -> tuple[StepRunner, Rows]:
        step_runner = self.in_own_precision(step_runner)
        objective, owners = self._roll_out(step_runner, self, rng_key)
        return replace(step_runner, objective=objective), owners


def _without_places(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != "places"}


class AlignmentTrainer(Trainer, ABC):
    """`_stats` are those of the steps since the last log."""

    def _open(
        self, kind: type[AlignmentConfig], model: Any, args: Any, tokenizer: Any, quantization_config: Any,
        others: Mapping[str, Any],
    ) -> Any:  # fmt: skip
        """Settle the arguments and the tokenizer, and return the model."""
        trainer = type(self).__name__
        if refused := sorted(name for name, value in others.items() if value is not None):
            raise SettingsError(f"{trainer} does not support {listing(refused)}. Leave that out.")
        if overridden := [
            name for name in ("compute_loss", "training_step", "prediction_step") if self._overrides(name)
        ]:
            raise SettingsError(f"{trainer} never calls {listing(overridden)}. Remove that from your subclass.")
        name = str(model) if isinstance(model, str | FilePath) else model.config.name_or_path
        self.args = args = config_of(kind, args, name)
        transformers.set_seed(args.seed)
        model = models.load_model(model, args, quantization_config)
        self.processing_class = tokenizer = models.load_tokenizer(tokenizer, model, args)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self._stats: dict[str, list[float]] = defaultdict(list)
        return model

    def _use(self, model: Any) -> None:
        super()._use(model)
        adapters = model.peft_config.values() if inner_of(model) is not model else ()
        if not is_causal(inner_of(model)) or any(config.is_prompt_learning for config in adapters):
            raise SettingsError(f"{type(self).__name__} trains a causal language model, whole or with LoRA. Give one.")
        if self.machine.sharding or self.machine.is_fixed:
            raise SettingsError(
                f"{type(self).__name__} does not support fsdp, deepspeed or XLA. Leave those out, or use snugfit.train."
            )
        self.machine.updates_in_backward = False
        disable_dropout(model)

    def objective_for(self, batch: Batch, training: bool) -> CarriedStep:
        loss, inner, paths = self.script_loss(self.model), inner_of(self.model), self._chooser.paths
        if not (path := None if training else paths.get(True, paths.get(False))):
            stock = stock_vocabulary(inner)
            path = self._chooser.offered(_without_places(batch), loss, training)
            path = paths[training] = path or Path(inner, Head.CAUSAL, stock.network, stock, 0.0)
        return CarriedStep(loss, path, self.machine.cost(path), self._roll_out)

    @abstractmethod
    def _roll_out(self, step_runner: StepRunner, step: CarriedStep, rng_key: RngKey) -> tuple[Objective, Rows]:
        """The objective that trains on this step, and the step's row for each of its own."""

    @abstractmethod
    def _scores(self, step_runner: StepRunner, step: CarriedStep, dataset: Any) -> dict[str, float]: ...

    def _reading(self, batches: list[Batch]) -> tuple[StepRunner, CarriedStep]:
        step = self.objective_for(batches[0], training=False)
        step.load(batches)
        return step.in_own_precision(self.machine.for_evaluation(step)), step

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: bool | None = None, ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:  # fmt: skip
        loader = self.callback_handler.eval_dataloader = undivided(getattr(dataloader, "whole", dataloader))
        with self._working(), self.accelerator.reading_whole():
            step_runner, step = self._reading([*loader])
            scores = self._scores(step_runner, step, loader.dataset)
        return EvalLoopOutput(None, None, {f"{metric_key_prefix}_{n}": v for n, v in scores.items()}, len(step.lengths))

    def _note(self, stats: Mapping[str, float]) -> None:
        for name, value in stats.items():
            self._stats[name].append(value)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if logs.keys() >= {"loss", "learning_rate"}:
            logs |= {name: float(np.mean(values)) for name, values in self._stats.items()}
            self._stats.clear()
        super().log(logs, start_time)
