"""A backward pass that hands over each weight as soon as its gradient is complete."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

from torch import Tensor


def backward_by_weight(loss: Tensor, weights: Collection[Tensor], finished: Callable[[Tensor], None]) -> None:
    """`finished` may change the weight. Autograd calls it once, after the last use of a tied one.

    The chunked loss makes its output layer's gradient in the forward pass. Unless it is tied, that weight comes first.
    Some weights may not be handed over at all.
    """
    nodes = _nodes(loss)
    # Reentrant checkpointing runs passes of its own, each of which would hand over a shared weight.
    is_nested = any(node.name() == "CheckpointFunctionBackward" for node in nodes)
    reached = {node.variable for node in nodes if hasattr(node, "variable")}
    with ExitStack() as hooks:
        for weight in () if is_nested else weights:
            if weight in reached:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(finished))
            elif weight.grad is not None:
                finished(weight)
        loss.backward()


def _nodes(loss: Tensor) -> set[Any]:
    found, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [before for before, _ in node.next_functions]
    return found
