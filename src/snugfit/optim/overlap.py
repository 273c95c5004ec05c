"""Summing the processes' gradients of each layer while the step's last backward pass is still in the earlier ones."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from snugfit.distributed.process_group import SMALL, ProcessGroup, talking


class Overlap:
    """`layers` are in the order of a forward pass, each with weights that only it uses and whose gradients stay
    allocated. Every process sends them in the opposite order, whatever its own passes do."""

    def __init__(self, process_group: ProcessGroup, layers: Mapping[nn.Module, Sequence[Tensor]]) -> None:
        self._process_group = process_group
        large = {layer: [w for w in own if w.requires_grad and w.numel() >= SMALL] for layer, own in layers.items()}
        self._layers = [(layer, own) for layer, own in reversed(large.items()) if own and process_group.size > 1]
        self._works: list[Any] = []
        self._sent = 0

    @property
    def has_sent(self) -> bool:
        return self._sent > 0

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Around the last pass. A layer is done when the gradient of its input is, in its first call."""
        called, done = set[nn.Module](), set[nn.Module]()

        def send(layer: nn.Module, gradients: object) -> None:
            done.add(layer)
            while self._sent < len(self._layers) and self._layers[self._sent][0] in done:
                self._send_next()

        def watch(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            if layer not in called and inputs and isinstance(inputs[0], Tensor) and inputs[0].grad_fn:
                inputs[0].grad_fn.register_prehook(partial(send, layer))
            called.add(layer)

        with ExitStack() as hooks:
            for layer, _ in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(watch))
            yield

    @contextmanager
    def complete(self) -> Iterator[None]:
        """Around a process's part of a step. However that ends, the others' sums find their match."""
        self.wait()
        try:
            yield
        finally:
            while self._sent < len(self._layers):
                self._send_next()

    def _send_next(self) -> None:
        with talking():
            # A script's callback may have frozen some.
            for weight in (weight for weight in self._layers[self._sent][1] if weight.requires_grad):
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                self._works.append(distributed.all_reduce(weight.grad, async_op=True))
        self._sent += 1

    def wait(self) -> None:
        works, self._works, self._sent = self._works, [], 0
        with talking():
            for work in works:
                work.wait()

    def finish(self, weights: Iterable[Tensor]) -> None:
        """Leave all of their gradients summed."""
        sent = {weight for _, own in self._layers[: self._sent] for weight in own}
        self._process_group.sum([w.grad for w in weights if w.grad is not None and w not in sent])
        self.wait()
