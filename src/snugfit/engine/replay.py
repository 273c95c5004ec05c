"""A micro-batch's forward and backward pass as a CUDA graph, one for each shape that the run is expected to meet.

A small model spends most of an eager step launching kernels. Each graph is compared once with the eager pass.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.batching import ForwardOptions, Rows
from snugfit.engine.objective import Objective
from snugfit.optim.updater import Updater, gradient_norm
from snugfit.runtime import graphs
from snugfit.runtime.device import DTYPES, Device, is_out_of_memory
from snugfit.runtime.program import Program
from snugfit.utils.rng import RngKey

log = logging.getLogger(__name__)
# The kernels are the same, but some add in any order. Stale inputs give a difference of about 1.
_TOLERANCES = {"fp32": 1e-4, "bf16": 5e-2, "fp16": 5e-2}


@dataclass
class _Recording:
    """It reads and writes the same memory each time."""

    inputs: graphs.GraphInputs
    losses: Tensor
    run: Callable[[], None]


@dataclass
class Replay:
    """`samples` has micro-batches of each shape to record: one to record it on, and one to try the graph on."""

    objective: Objective
    device: Device
    precision: str
    samples: Sequence[tuple[Rows, Rows]]
    works: bool = True
    _graphs: dict[Hashable, _Recording] = field(default_factory=dict)
    _addresses: list[int] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self._graphs)

    def prepare(self, updater: Updater, options: ForwardOptions) -> None:
        """Record the graphs, unless they are there. That spoils the gradients."""
        if not self.works or (self._graphs and self._addresses == _addresses(updater)):
            return
        self.release()
        try:
            problem = self._record(updater, options)
        except Exception as error:  # A device or a model that this release has not met may fail in any way.
            if is_out_of_memory(error):
                self.release()
                raise
            problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if problem:
            self.works = False
            self.release()
            log.warning(f"CUDA graphs are off ({problem}). The result is the same, only slower.")
        self.device.release()

    def release(self) -> None:
        """The pool goes with the graphs."""
        self._graphs = {}

    def backward(self, rows: Rows, rng_key: RngKey, options: ForwardOptions) -> Tensor | None:
        """Add the gradient and return the losses, filler rows last. None if no graph is for these rows."""
        program = self.objective.program(rows, rng_key, options) if self._graphs else None
        if not (program and (graph := self._graphs.get(program.shape))):
            return None
        graph.inputs.write(_arrays(program, options.factor))
        graph.run()
        return graph.losses.clone()

    def _record(self, updater: Updater, options: ForwardOptions) -> str | None:
        """Return any problem. The largest comes first, so that the others fit in the memory that it leaves."""
        self.objective.module.train()
        device, pool, options = self.device.torch, torch.cuda.graph_pool_handle(), replace(options, factor=1.0)
        programs = [
            self.objective.program(rows, RngKey(0, 0, np.arange(len(rows))), options) for rows, _ in self.samples
        ]
        eager = {}
        for program in sorted(filter(None, programs), key=lambda program: -program.cost):
            inputs = graphs.GraphInputs(_arrays(program, 1.0), device)
            losses = torch.empty(len(program.arrays["real"]), device=device)
            eager[program.shape] = _Recording(inputs, losses, partial(self._passes, program, inputs.tensors, losses))
            with graphs.recording_stream(device):
                eager[program.shape].run()
        self.device.release()
        recorded = {shape: replace(one, run=graphs.record(one.run, device, pool)) for shape, one in eager.items()}
        for _, rows in self.samples:
            difference = self._difference(rows, eager, recorded, updater, options)
            if not difference <= _TOLERANCES[self.precision]:
                return f"a replay differs from the eager step by {difference:.1e}"
        self._graphs, self._addresses, self.works = recorded, _addresses(updater), bool(recorded)
        return None

    def _difference(
        self, rows: Rows, eager: dict[Hashable, _Recording], recorded: dict[Hashable, _Recording], updater: Updater,
        options: ForwardOptions,
    ) -> float:  # fmt: skip
        """On other dropout and another factor than were recorded. The opposite gradient leaves the difference."""
        factor, norms, losses = 1 / max(1.0, float(self.objective.weights[rows].sum())), [], []
        updater.clear_gradients(keep=True)
        for ways, signed in ((eager, factor), (recorded, -factor)):
            program = self.objective.program(rows, RngKey(0, 1, np.arange(len(rows))), replace(options, factor=signed))
            if not (program and (way := ways.get(program.shape))):
                return 0.0
            way.inputs.write(_arrays(program, signed))
            way.losses.zero_()
            way.run()
            norms.append(gradient_norm(updater.parameters.values()))
            losses.append(way.losses.cpu().numpy().copy())
        apart = np.linalg.norm(losses[1] - losses[0]) / max(float(np.linalg.norm(losses[0])), 0.1)
        return float(np.max([apart, norms[1] / max(norms[0], 1e-30)]))

    def _passes(self, program: Program, tensors: dict[str, Tensor], losses: Tensor) -> None:
        # Autocast's cache would keep half-precision copies of weights that have since been updated.
        is_half = self.precision != "fp32"
        with torch.autocast("cuda", DTYPES[self.precision] if is_half else None, is_half, cache_enabled=False):
            found = program.compute({name: tensor for name, tensor in tensors.items() if name != "factor"})[0].float()
        (found * tensors["factor"]).sum().backward()
        losses.copy_(found.detach())


def _arrays(program: Program, factor: float) -> dict[str, NDArray[Any]]:
    return program.typed() | {"factor": np.array([factor], np.float32)}


def _addresses(updater: Updater) -> list[int]:
    """A graph finds the weights and their gradients where they were when it was recorded."""
    weights = updater.parameters.values()
    return [tensor.data_ptr() for weight in weights for tensor in (weight, weight.grad) if tensor is not None]
