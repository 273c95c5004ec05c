"""Steps in which the script's `training_step` gets each batch, and runs the backward pass itself."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import Cost, Rows
from snugfit.compat.accelerator import moved, over_tensors
from snugfit.compat.objective import StepObjective
from snugfit.compat.overrides import AROUND_THE_MODEL, call, overridden
from snugfit.compat.paths import inner_of
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.step_runner import Array, LossScale, StepRunner
from snugfit.errors import ModelError
from snugfit.models.layers import checkpoint_layers
from snugfit.optim.updater import Updater
from snugfit.utils import rng as keys

_LIBRARIES = ("transformers.", "snugfit.")


def needing_batches(trainer: Any) -> list[str]:
    """The script's methods that must see a step's batches one by one."""
    names = overridden(trainer, "training_step", "get_batch_samples", *AROUND_THE_MODEL)
    names += ["_wrap_model"] * (trainer.model_wrapped is not trainer.model)
    listens = any(
        not getattr(getattr(callback, "on_substep_end", None), "__module__", "transformers.").startswith(_LIBRARIES)
        for callback in trainer.callback_handler.callbacks
    )
    return names + ["on_substep_end"] * (listens and trainer.args.gradient_accumulation_steps > 1)


def turns_in(batches: int, args: Any) -> int:
    """The batches that each of the peer's devices would have had in a step of so many."""
    devices: int = args.batches_a_step // args.gradient_accumulation_steps
    return math.ceil(batches / devices)


class StepwiseObjective(StepObjective):
    """`items` is the step's `num_items_in_batch`."""

    differentiates_itself = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(
            trainer.script_loss(trainer.model), None, Cost(), False, trainer.machine.process_group.size > 1
        )
        self.trainer = trainer
        self.items: Any = None

    @property
    def turns(self) -> int:
        return turns_in(len(self._batches), self.trainer.args)

    @property
    def devices(self) -> float:
        """The peer would have taken the mean over so many. In an epoch's last step some may have no batch."""
        return len(self._batches) / self.turns

    def train_on(self, place: int) -> Tensor:
        trainer, device = self.trainer, self.script_loss.device
        inputs, items = moved(self._batches[place], device), moved(self.items, device)
        if items is not None and (factor := trainer.own_loss_factor / self.devices) != 1:
            items = items * factor  # One device's share, so that the mean over the devices is the step's loss.
        loss = call(trainer.training_step, model=trainer.model_wrapped, inputs=inputs, num_items_in_batch=items)
        if not isinstance(loss, Tensor):
            raise ModelError(f"training_step returned a {type(loss).__name__}. It must return the loss, as a tensor.")
        return loss.detach().float().mean()

    def train_on_nothing(self) -> None:
        """A sharded model's passes need every process. This one repeats a batch, and no gradient comes of it."""

        def silence(module: object, inputs: object, outputs: Any) -> None:
            over_tensors(lambda tensor: tensor.requires_grad and tensor.register_hook(torch.zeros_like), outputs)

        self.trainer.accelerator.loss_scale = 0.0
        with self.module.register_forward_hook(silence):
            self.train_on(0)

    @contextmanager
    def as_in_the_peer(self) -> Iterator[None]:
        trainer = self.trainer
        with ExitStack() as stack:
            stack.enter_context(getattr(trainer.model_wrapped, "no_sync", nullcontext)())
            if trainer.machine.precision != "fp32":
                stack.enter_context(_autocasting(trainer.model, trainer.accelerator))
            yield


@contextmanager
def _autocasting(model: Any, accelerator: Any) -> Iterator[None]:
    """Only the forward pass. Between two, a script may change a weight, whose half-precision copy autocast keeps."""
    forward, own = model.forward, vars(model).get("forward")

    @wraps(forward)
    def mixed(*inputs: Any, **named: Any) -> Any:
        with accelerator.autocast():
            outputs = forward(*inputs, **named)
        return over_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, outputs)

    model.forward = mixed
    try:
        yield
    finally:
        del model.forward
        if own:
            model.forward = own


@dataclass(frozen=True)
class StepwiseRunner(StepRunner):
    objective: StepwiseObjective

    @classmethod
    def like(cls, runner: StepRunner) -> "StepwiseRunner":
        return cls(**{field.name: getattr(runner, field.name) for field in fields(StepRunner)})

    def gradient(self, rows: Rows, seed: int, step: int, updater: Updater, scale: LossScale) -> tuple[Array, float]:
        while True:
            shares = self.together(partial(self._train, rows, seed, step, updater, scale.value))
            loss, norm = sum(shares) / self.objective.devices, updater.reduce() / scale.value
            overflowed = self.precision == "fp16" and math.isfinite(loss) and not math.isfinite(norm)
            if not (overflowed and scale.lower()):
                return np.full(len(rows), loss), norm

    def _train(
        self, rows: Rows, seed: int, step: int, updater: Updater, scale: float, microbatch: MicrobatchConfig
    ) -> float:
        """The sum of the losses of this process's batches."""
        objective, trainer, group = self.objective, self.objective.trainer, self.process_group
        self.prepare(updater, microbatch)
        if getattr(inner := inner_of(objective.module), "supports_gradient_checkpointing", False):
            checkpoint_layers(inner, {} if microbatch.recompute else None)
        own, losses = rows[group.rank :: group.size].tolist(), []
        trainer.accelerator.loss_scale = scale
        if self.shard == "tensor":
            own = rows.tolist()
        with objective.as_in_the_peer():
            for number, place in enumerate(own, 1):
                trainer.accelerator.sync_gradients = number == len(own)
                self.device.seed(int(keys.mix(seed, keys.GENERATOR, step, place)[0]))
                with self.watched():
                    losses.append(objective.train_on(place))
                self.device.flush()
                if number < len(own) and number % math.ceil(len(own) / objective.turns) == 0:
                    trainer.tell("on_substep_end")
            if self.shard and len(own) < math.ceil(len(rows) / group.size):
                objective.train_on_nothing()
        if objective.devices != 1:
            for gradient in (weight.grad for weight in updater.parameters.values() if weight.grad is not None):
                gradient.div_(objective.devices)
        return float(sum(losses)) / (group.size if self.shard == "tensor" else 1)
