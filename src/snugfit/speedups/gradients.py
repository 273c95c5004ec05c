"""Weight gradients added straight into `.grad`.

Autograd builds each weight's gradient in new memory and then adds it. With many micro-batches a step, on a CPU,
that is a pass over all the weights that a matrix product can do for nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class InPlaceGradients(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and _accumulates(args[1]):
            return _Linear.apply(*args)
        if func is torch.addmm and len(args) == 3 and not kwargs and args[0].dim() == 1 and _accumulates(args[2]):
            return _Transposed.apply(*args)
        if func is functional.embedding and _accumulates(args[1]):
            return _Embedding.apply(*args, kwargs["padding_idx"])
        return func(*args, **kwargs or {})


def _accumulates(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight = weight
        return functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (inputs,) = ctx.saved_tensors
        flat = gradient.reshape(-1, gradient.shape[-1])
        ctx.weight.grad.addmm_(flat.T, inputs.reshape(-1, inputs.shape[-1]))
        for_inputs, _, for_bias = ctx.needs_input_grad
        return gradient @ ctx.weight if for_inputs else None, None, flat.sum(0) if for_bias else None


class _Transposed(torch.autograd.Function):
    """GPT-2's linear layer."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight = weight
        return torch.addmm(bias, inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        ctx.weight.grad.addmm_(ctx.saved_tensors[0].T, gradient)
        for_bias, for_inputs, _ = ctx.needs_input_grad
        return gradient.sum(0) if for_bias else None, gradient @ ctx.weight.T if for_inputs else None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding = ids.flatten(), weight, padding
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        flat = gradient.reshape(len(ctx.ids), -1)
        # The padding row gets nothing from here, but may hold the gradient of a tied output layer.
        ctx.weight.grad.index_add_(
            0, ctx.ids, flat if ctx.padding is None else flat * (ctx.ids != ctx.padding)[:, None]
        )
        return None, None, None
