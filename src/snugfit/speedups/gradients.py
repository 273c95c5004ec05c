"""Weight gradients added straight into `.grad`, and on a CPU, products by the faster library.

Autograd builds each weight's gradient in new memory and then adds it. With many micro-batches a step, that is a pass
over all the weights that a matrix product can do for nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from snugfit.runtime import matmul


class OwnEmbeddings(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and _accumulates(args[1]):
            return _Embedding.apply(*args, kwargs["padding_idx"])
        return func(*args, **kwargs or {})


class OwnProducts(OwnEmbeddings):
    """`products` has the functions of `matmul`."""

    def __init__(self, products: Any = matmul) -> None:
        super().__init__()
        self.products = products

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and self._pays(args[0], args[1]):
            return _Linear.apply(*args, False, self.products)
        if func is torch.addmm and len(args) == 3 and not kwargs and args[0].dim() == 1 and self._pays(*args[1:]):
            return _Linear.apply(args[1], args[2], args[0], True, self.products)
        return super().__torch_function__(func, types, args, kwargs)

    def _pays(self, inputs: Tensor, weight: Tensor) -> bool:
        if type(weight) not in (Tensor, nn.Parameter):  # Tensor parallelism has cut it.
            return False
        is_fixed = not (torch.is_grad_enabled() and weight.requires_grad)
        return _accumulates(weight) or (is_fixed and self.products.serves(inputs, weight))


def _accumulates(weight: Tensor) -> bool:
    return torch.is_grad_enabled() and weight.is_leaf and weight.requires_grad and weight.grad is not None


class _Linear(torch.autograd.Function):
    """GPT-2's weights are `transposed`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, products: Any
    ) -> Tensor:
        ctx.save_for_backward(*[inputs] * weight.requires_grad)
        ctx.weight, ctx.transposed, ctx.products = weight, transposed, products
        # Autograd forbids writing to a view that is made here, and some models write to a layer's result.
        return products.linear(inputs, weight.T if transposed else weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flat, weight = gradient.reshape(-1, gradient.shape[-1]), ctx.weight
        for inputs in ctx.saved_tensors:
            pair = flat, inputs.reshape(-1, inputs.shape[-1])
            ctx.products.add_gradient(weight.grad, *(pair[::-1] if ctx.transposed else pair))
        for_inputs, _, for_bias, *_ = ctx.needs_input_grad
        back = ctx.products.linear if ctx.transposed else ctx.products.back_through
        return back(gradient, weight) if for_inputs else None, None, flat.sum(0) if for_bias else None, None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding = ids.flatten(), weight, padding
        return functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        flat = gradient.reshape(len(ctx.ids), -1)
        # The padding row gets nothing from here, but may hold the gradient of a tied output layer.
        ctx.weight.grad.index_add_(
            0, ctx.ids, flat if ctx.padding is None else flat * (ctx.ids != ctx.padding)[:, None]
        )
        return None, None, None
