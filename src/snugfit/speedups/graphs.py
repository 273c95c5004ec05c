"""CUDA graphs: a micro-batch's forward and backward pass, recorded once for each shape and then replayed.

A small model spends most of a step launching kernels. A replay launches them all at once.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.runtime.device import is_out_of_memory

log = logging.getLogger(__name__)
Compute = Callable[[dict[str, Tensor]], tuple[Tensor, Tensor]]


@dataclass
class _Slot:
    """A graph reads and writes the same memory each time."""

    inputs: dict[str, Tensor]
    losses: Tensor
    replay: Callable[[], None] | None = None


@dataclass
class Graphs:
    module: nn.Module
    works: bool = True
    _slots: dict[object, _Slot] = field(default_factory=dict)
    _gradients: list[int] = field(default_factory=list)
    _pool: Any = None

    def run(self, compute: Compute, given: dict[str, Tensor], factor: float) -> tuple[Tensor, Tensor]:
        """Adds the gradient of the losses' sum, times the factor. What it returns leads back to no weight.

        A shape's first pass runs as usual, which warms the libraries up; its second is recorded.
        """
        given = given | {"factor": torch.tensor(factor)}
        self._forget_if_moved()
        key = tuple((name, tensor.shape) for name, tensor in given.items())
        is_new, device = key not in self._slots, next(self.module.parameters()).device
        if is_new:
            inputs = {name: torch.empty_like(tensor, device=device) for name, tensor in given.items()}
            self._slots[key] = _Slot(inputs, torch.empty(len(given["real"]), device=device))
        slot = self._slots[key]
        for name, tensor in given.items():
            slot.inputs[name].copy_(tensor.pin_memory() if device.type == "cuda" else tensor, non_blocking=True)

        def passes() -> None:
            precision = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
            # Its cache would keep half-precision copies of weights that have since been updated.
            with torch.autocast(device.type, *precision, cache_enabled=False):
                losses = compute({name: tensor for name, tensor in slot.inputs.items() if name != "factor"})[0]
            with torch.autocast(device.type, enabled=False):
                (losses.sum() * slot.inputs["factor"]).backward()
            slot.losses.copy_(losses.detach())

        if self.works and not (is_new or slot.replay):
            slot.replay = self._try_to_record(passes)
        (slot.replay or passes)()
        return slot.losses.clone().requires_grad_(), slot.losses[:0]

    def _forget_if_moved(self) -> None:
        """A graph adds to the gradients where they were when it was recorded."""
        places = [weight.grad.data_ptr() for weight in self.module.parameters() if weight.grad is not None]
        if places != self._gradients:
            self._gradients, self._slots, self._pool = places, {}, None

    def _try_to_record(self, passes: Callable[[], None]) -> Callable[[], None] | None:
        try:
            return self._record(passes)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            log.warning(f"This model cannot run as a CUDA graph ({error}). The result is the same, only slower.")
            self.works = False
            return None

    def _record(self, passes: Callable[[], None]) -> Callable[[], None]:
        """Recording runs no kernel. The graphs take turns, so they share their working memory."""
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, pool=self._pool):
            passes()
        return graph.replay
