"""The autograd functions of `rowwise.cpp`. Their tensors are fp32 and contiguous."""

from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.arguments import Norm
from snugfit.kernels.cpu.library import Library, dropout_arguments
from snugfit.kernels.masks import Dropout

KINDS = ("none", "relu", "gelu", "gelu_tanh", "silu")


def dense(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous()


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor | None, library: Library,
        dropout: Dropout | None, norm: Norm, post: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        total = residual if branch is None else torch.empty_like(residual)
        normed, moments = torch.empty_like(residual), residual.new_empty(len(residual), 2)
        masks = dropout_arguments(None if branch is None else dropout, residual.shape[1])
        given = residual, branch, masks, weight, bias, float(norm.eps), norm.centred
        library.call("add_norm", *given, *residual.shape, total, normed, moments)
        ctx.save_for_backward(total, moments, weight)
        ctx.set_materialize_grads(False)
        ctx.library, ctx.masks, ctx.centred, ctx.post = library, masks, norm.centred, post
        # Two outputs get two gradients, which the kernel adds as it reads them.
        return normed.detach() if post else total, normed

    @staticmethod
    def backward(ctx: Any, d_stream: Tensor | None, d_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        (total, moments, weight), (_, for_branch, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        d_residual = torch.empty_like(total)
        d_branch = torch.empty_like(total) if for_branch and ctx.masks.bank else None
        by_thread = total.new_zeros(torch.get_num_threads(), 2, total.shape[1]) if for_weight or for_bias else None
        incoming = (None, d_normed, d_stream) if ctx.post else (d_stream, d_normed, None)
        given = *map(dense, incoming), total, moments, ctx.masks, weight, ctx.centred
        ctx.library.call("add_norm_backward", *given, *total.shape, d_residual, d_branch, by_thread)
        d_weight, d_bias = (None, None) if by_thread is None else by_thread.sum(0)
        d_branch = d_residual if for_branch and d_branch is None else d_branch
        return d_residual, d_branch, d_weight, d_bias if for_bias else None, None, None, None, None


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, residual: Tensor | None, library: Library, kind: str, gated: bool,
        dropout: Dropout | None,
    ) -> Tensor:  # fmt: skip
        out = values.new_empty(len(values), values.shape[1] // (1 + gated))
        ctx.library, ctx.shape = library, values.shape
        ctx.how = KINDS.index(kind), gated, dropout_arguments(dropout, out.shape[1])
        library.call("activate", values, *ctx.how, residual, *out.shape, out)
        ctx.save_for_backward(values if gated or kind != "none" else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_values = d_out.new_empty(ctx.shape)
        ctx.library.call("activate_backward", dense(d_out), *ctx.saved_tensors, *ctx.how, *d_out.shape, d_values)
        return d_values, d_out if ctx.needs_input_grad[1] else None, None, None, None, None


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, library: Library, cos: Tensor, sin: Tensor, turned: int) -> Tensor:
        def rotate(given: Tensor, backward: bool) -> Tensor:
            out = torch.empty_like(given)
            library.call("rotate", given, cos, sin, *given.shape[:2], turned, given.shape[2], backward, out)
            return out

        ctx.rotate = rotate
        return rotate(values, backward=False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.rotate(dense(d_out), backward=True), None, None, None, None
