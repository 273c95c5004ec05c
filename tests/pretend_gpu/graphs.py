"""CUDA graphs as tapes of operators, with a real graph's hazards.

A capture changes no tensor from outside it. A replay runs no Python of the program's, reads and writes the memory that
was recorded, and spoils what the other graphs of its pool have left there.
"""

from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from tests.pretend_gpu.dispatch import tensors_in
from tests.pretend_gpu.memory import shim
from tests.pretend_gpu.state import card


class Stream:
    def __init__(self, device=None):
        self.index = shim.get_current()

    def wait_stream(self, other):
        pass


@contextmanager
def stream(chosen):
    before, card.stream = card.stream, chosen
    try:
        yield
    finally:
        card.stream = before


class Graph:
    def __init__(self):
        self.tape, self.own, self.outside = [], {}, []
        self.pool, self.needs, self.is_ruined = None, 0, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if card.stream is None or card.capture:
            raise RuntimeError("CUDA graphs must be captured one at a time, on a non-default stream")
        self.pool, self.before, card.capture = pool or object(), shim.get_allocated(), self
        card.graphs.add(self)

    def capture_end(self):
        card.capture = None
        if self.is_ruined:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.needs -= self.holds()  # What is still held counts as tensors.
        card.recorded += 1
        self._spoil()

    def holds(self):
        return max(0, shim.get_allocated() - self.before)

    def adopt(self, host):
        self.own[host.untyped_storage().data_ptr()] = host

    def record(self, work, tensors, written, device):
        """Work that writes only to the graph's own tensors runs now, for the shapes of its results."""
        if device.index != card.stream.index:
            raise RuntimeError(f"work for {device} was not captured, since the stream is on cuda:{card.stream.index}")
        storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_cpu]
        self.outside += [StorageWeakRef(storage) for storage in storages if storage.data_ptr() not in self.own]
        runs = written is not None and all(tensor.untyped_storage().data_ptr() in self.own for tensor in written)
        found = work() if runs else None
        self.tape.append((work, [] if written else tensors_in(found)))
        return found

    def replay(self):
        card.launches["graph"] += 1
        if any(storage.expired() for storage in self.outside):
            raise AssertionError("the graph uses memory that has been freed")
        for graph in card.graphs:
            if graph.pool == self.pool:
                graph._spoil()
        with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
            for work, results in self.tape:
                for recorded, found in zip(results, tensors_in(work()), strict=False):
                    recorded.copy_(found)

    def _spoil(self):
        with _disable_current_modes():
            for host in self.own.values():
                host.untyped_storage().fill_(255 if host.is_floating_point() and card.runs_kernels else 0)
