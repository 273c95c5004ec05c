"""The pretend card, and what has happened on it."""

import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch

from tests.pretend_gpu.memory import shim


@dataclass
class Card:
    """A launch is a Triton kernel, a graph's replay, or an aten call that is no view or allocation."""

    capability: tuple = (9, 0)
    total: int = 80 * 2**30
    fraction: float = 1.0
    # If not, a Triton kernel is only counted, and leaves zeros.
    runs_kernels: bool = True
    launches: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)
    ops: set = field(default_factory=set)
    doubles: set = field(default_factory=set)
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    recorded: int = 0
    peak: int = 0
    capture: object = None
    stream: object = None

    def reset(self, **changes):
        vars(self).update(vars(Card(graphs=self.graphs, **changes)))
        shim.set_current(0)
        shim.set_accelerator(True)

    def reserved(self):
        """Tensors, and each pool at the most that a graph in it has needed."""
        pools = {}
        for graph in self.graphs:
            pools[graph.pool] = max(pools.get(graph.pool, 0), graph.needs)
        if self.capture:
            pools[self.capture.pool] -= self.capture.holds()
        return shim.get_allocated() + sum(pools.values())

    def check_memory(self):
        if self.capture:
            self.capture.needs = max(self.capture.needs, self.capture.holds())
        if (reserved := self.reserved()) > self.fraction * self.total:
            raise torch.OutOfMemoryError("CUDA out of memory. The pretend GPU is full.")
        self.peak = max(self.peak, reserved)

    def sync(self, cause):
        if self.capture:
            self.capture.is_ruined = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
        self.syncs[cause] += 1


card = Card()
