"""A script's own model and optimizer on XLA."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from snugfit.compat.optimizers import ScriptUpdater
from snugfit.distributed.spawned import is_spawned
from snugfit.optim.lazy import LazySteps


def load_in_turn() -> None:
    """`from_pretrained` switches off weight tying for the whole process while it builds a model. So the threads of
    torch_xla's `spawn`, left to load at once, get models whose tied weights are random."""
    if not find_spec("torch_xla"):
        return
    base: Any = transformers.PreTrainedModel
    load, turn = base.from_pretrained.__func__, threading.RLock()

    @wraps(load)
    def waiting(*given: Any, **named: Any) -> Any:
        with turn if is_spawned() else nullcontext():
            return load(*given, **named)

    base.from_pretrained = classmethod(waiting)


def move_in_place(model: nn.Module, device: torch.device) -> None:
    """`model.to` would make new weights, which are neither tied nor known to the script's optimizer."""
    # transformers' kernels from the Hub would refuse XLA whenever the model's mode changes.
    kernelized: list[Any] = [part for part in model.modules() if vars(part).get("_use_kernels")]
    for part in kernelized:
        if part.device.type != "xla":
            part.reset_kernels()
        part._use_kernels = False
    for weight in [weight for weight in model.parameters() if weight.device != device]:
        moved = nn.Parameter(weight.detach().to(device), weight.requires_grad)
        vars(moved).update(vars(weight))
        torch.utils.swap_tensors(weight, moved)
    model.to(device)


@contextmanager
def copied_to_host(model: nn.Module) -> Iterator[None]:
    """Inside, the model has copies of its tensors. Changes to them are lost."""
    tables: list[dict[str, Any]] = [table for part in model.modules() for table in (part._parameters, part._buffers)]
    kept = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
    copies = {tensor: _copy(tensor) for tensor in {tensor for _, _, tensor in kept}}
    try:
        for table, name, tensor in kept:
            table[name] = copies[tensor]
        yield
    finally:
        for table, name, tensor in kept:
            table[name] = tensor


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().cpu()
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


class LazyScriptUpdater(LazySteps, ScriptUpdater):
    def state_dict(self) -> dict[str, Any]:
        stored = super().state_dict()
        stored["state"] = {
            number: {name: value.cpu() if isinstance(value, Tensor) else value for name, value in state.items()}
            for number, state in stored["state"].items()
        }
        return stored
