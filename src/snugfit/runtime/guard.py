"""An out-of-memory error for the CPU, where the kernel gives none and simply kills."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime import host

_BYTES_BETWEEN_LOOKS = 4 * 2**20


class Guard:
    """Watches the resident set as a pass saves and uses its activations.

    Above `expected` it hands freed memory back, which keeps the heap's holes from growing. If what is left is above
    `limit`, it raises. Both must leave room for what a pass allocates between two looks.
    """

    def __init__(self, expected: float, limit: float) -> None:
        self.expected = min(expected, limit)
        self.limit = limit
        self._unseen = 0

    def look(self) -> None:
        self._unseen = 0
        if host.resident() <= self.expected:
            return
        host.trim()
        held = host.resident()
        if held > self.limit:
            raise MemoryError("the resident set has reached the memory budget")
        # When the plan was too low, trimming at every look would only slow the run.
        self.expected = min(self.limit, max(self.expected, held + 4 * _BYTES_BETWEEN_LOOKS))

    def watching(self) -> AbstractContextManager[Any]:
        self.look()
        return torch.autograd.graph.saved_tensors_hooks(lambda saved: self._count(saved).detach(), self._count)

    def _count(self, tensor: Tensor) -> Tensor:
        self._unseen += tensor.numel() * tensor.element_size()
        if self._unseen > _BYTES_BETWEEN_LOOKS:
            self.look()
        return tensor


def watching(guard: Guard | None) -> AbstractContextManager[Any]:
    return guard.watching() if guard else nullcontext()
