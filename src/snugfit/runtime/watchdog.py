"""An out-of-memory error for the CPU, where the kernel gives none and simply kills."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from snugfit.runtime import host
from snugfit.utils.deferred import torch

if TYPE_CHECKING:
    from torch import Tensor


_BYTES_BETWEEN_LOOKS = 4 * 2**20


@dataclass
class MemoryWatchdog:
    """Watches the resident set during a pass.

    Above `expected` it hands freed memory back, which keeps the heap's holes from adding up. If more than that is
    really in use, `expected` rises, but never past `ceiling`. If more than `limit` is in use, it raises.
    """

    expected: float
    ceiling: float
    limit: float
    _unseen: int = field(default=0, init=False)

    def look(self) -> None:
        self._unseen = 0
        if host.resident() <= min(self.expected, self.ceiling):
            return
        host.trim()
        held = host.resident()
        if held > self.limit:
            raise MemoryError("the process's memory use has reached the memory budget")
        self.expected = max(self.expected, held + 4 * _BYTES_BETWEEN_LOOKS)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Saved tensors show a plain pass. Modules show one with no gradient, or with checkpointed layers."""
        from torch.nn.modules.module import register_module_forward_hook

        self.look()
        saved = torch.autograd.graph.saved_tensors_hooks(lambda tensor: self._count(tensor).detach(), self._count)
        with saved, register_module_forward_hook(self._follow):
            yield

    def _follow(self, module: object, inputs: object, output: object) -> None:
        from torch import Tensor

        if isinstance(output, Tensor):
            self._add(size := output.numel() * output.element_size())
            if output.grad_fn:
                output.grad_fn.register_prehook(lambda gradients: self._add(size))

    def _count(self, tensor: Tensor) -> Tensor:
        self._add(tensor.numel() * tensor.element_size())
        return tensor

    def _add(self, size: int) -> None:
        self._unseen += size
        if self._unseen > _BYTES_BETWEEN_LOOKS:
            self.look()


def watching(watchdog: MemoryWatchdog | None) -> AbstractContextManager[Any]:
    return watchdog.watching() if watchdog else nullcontext()
