"""The stock model on a few fixed shapes, for devices that compile or record each shape that they meet.

A micro-batch is padded to its shape's length, and filled to its rows with copies of the first, which weigh nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snugfit.batching import PLAIN, Cost, ForwardOptions, cut
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.metrics import Array
from snugfit.models.hub import quietly
from snugfit.models.source import Model
from snugfit.runtime.device import Device
from snugfit.runtime.devices import device_named
from snugfit.runtime.program import Program
from snugfit.speedups.dropout import Masks, keys_of
from snugfit.speedups.networks import Padded
from snugfit.utils.rng import RngKey

Reduce = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From logits and targets to each row's loss and output. No shape in it may depend on a value."""


@dataclass(frozen=True)
class Fixed(Padded):
    """`cost` has the shapes."""

    cost: Cost = field(default_factory=Cost)

    @classmethod
    def of(cls, model: Model, device: Device, cost: Cost) -> "Fixed":
        with quietly():
            model.set_attn_implementation("eager")  # The fused kind looks at each mask to choose its kernel.
        return cls(model, device.torch, cost)

    def by_row(
        self, tokens: Tokens, targets: Array, reduce: Reduce, rng_key: RngKey | None, options: ForwardOptions
    ) -> Program:
        return self._program(Sequences(tokens, tokens), targets, reduce, rng_key, options)

    def by_token(
        self, batch: Sequences, reduce: Reduce, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> Program:
        return self._program(batch, batch.targets, reduce, rng_key, options)

    def by_target(self, batch: Sequences, smoothing: float, rng_key: RngKey | None, options: ForwardOptions) -> Program:
        """For a language model. A row's output is the number of targets that were its first choice."""

        def reduce(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return summed_cross_entropy(logits, targets, smoothing), (logits.argmax(2) == targets).float().sum(1)

        return self.by_token(batch, reduce, rng_key, options)

    def results(self, program: Program | None, rng_key: RngKey | None = None) -> tuple[Tensor, Tensor]:
        """Without an `rng_key` they come to the host. With one they stay, filler rows and all."""
        assert program
        losses, outputs = program.run(self.device)
        if rng_key:
            return losses, outputs
        device_named(self.device.type).flush()
        count = int(program.arrays["real"].sum())
        return losses.cpu()[:count], outputs.cpu()[:count]

    def marks(self, batch: Sequences, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        grid = self.results(self.by_token(batch, lambda logits, targets: (logits.new_zeros(len(logits)), logits)))[1]
        rows = np.arange(len(grid)).repeat(batch.inputs.lengths)
        return grid[rows[batch.places], batch.inputs.positions[batch.places]]

    logits = marks

    def next_logits(self, batch: Sequences) -> Tensor:
        """For the token after each row's last. There may be any number of rows."""

        def pick(logits: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
            return logits.new_zeros(len(logits)), logits[torch.arange(len(logits), device=logits.device), last]

        parts = cut(batch.lengths, self.cost, 2**31)
        programs = (
            self._program(batch.take(rows), batch.inputs.lengths[rows] - 1, pick, None, PLAIN) for rows in parts
        )
        found = [self.results(program)[1] for program in programs]
        return torch.cat(found)[np.concatenate(parts).argsort()]

    def _program(
        self, batch: Sequences, targets: Array | Tokens, reduce: Reduce, rng_key: RngKey | None, options: ForwardOptions
    ) -> Program:
        count, (size, *lengths) = len(batch.lengths), self.cost.shape_for(batch.lengths, options.tokens)
        size = max(size, count)
        arrays = self._arrays(batch.source or batch.inputs, lengths[0])
        if batch.source:
            arrays |= {f"decoder_{name}": array for name, array in self._arrays(batch.inputs, lengths[1]).items()}
        arrays["targets"] = in_grid(targets, lengths[-1], NO_TARGET) if isinstance(targets, Tokens) else targets
        rows = np.where(np.arange(size) < count, np.arange(size), 0)
        arrays = {name: array[rows] for name, array in arrays.items()} | {"real": np.arange(size) < count}
        arrays |= {"keys": keys_of(replace(rng_key, slots=rng_key.slots[rows]))} if rng_key else {}
        cost = size * self.cost.of(np.array([lengths]))
        return Program((size, *lengths), cost, arrays, partial(self._compute, reduce, options.recompute))

    def _arrays(self, tokens: Tokens, length: int) -> dict[str, Array]:
        ids = in_grid(tokens, length, self.model.config.pad_token_id)
        arrays = {"input_ids": ids, "attention_mask": (np.arange(length) < tokens.lengths[:, None]).astype(np.int64)}
        types = {"token_type_ids": in_grid(tokens.with_ids(tokens.types.astype(np.int32)), length, 0)}
        return arrays | (types if getattr(self.model.config, "type_vocab_size", 0) > 1 else {})

    def _compute(self, reduce: Reduce, recompute: bool, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        inputs: dict[str, Any] = {name: tensors[name] for name in tensors.keys() - {"targets", "real", "keys"}}
        inputs |= {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
        masks = Masks(tensors["keys"], self.device) if "keys" in tensors else None
        with AlwaysPadded([inputs[name].shape for name in inputs if name.endswith("attention_mask")]):
            logits = self._masked(inputs, masks, recompute)
        losses, outputs = reduce(logits.float(), tensors["targets"])
        return losses * tensors["real"], outputs


class AlwaysPadded(TorchFunctionMode):
    """transformers asks whether all of a mask is true, in order to drop it. The host would have to wait for that."""

    def __init__(self, shapes: list[torch.Size]) -> None:
        super().__init__()
        self.shapes = shapes

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.all and len(args) == 1 and not kwargs and args[0].shape in self.shapes:
            return False
        return func(*args, **kwargs or {})


def summed_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Each padded row's, over its targets."""
    chances = logits.log_softmax(2)
    aimed = (1 - smoothing) * chances.gather(2, targets.clamp(min=0)[..., None])[..., 0]
    return -((aimed + smoothing * chances.mean(2) if smoothing else aimed) * (targets != NO_TARGET)).sum(1)


def in_grid(tokens: Tokens, length: int, filler: int) -> Array:
    ids = tokens.padded(filler)[0]
    return np.pad(ids, ((0, 0), (0, length - ids.shape[1])), constant_values=filler)
