"""Frozen matrices stored in 16 or 4 bits, and widened only for the moment of each product."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.models.layers import matrices

BYTES = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "4bit": 0.5625}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "4bit": torch.bfloat16}
"""What a model is loaded and saved in."""
_ROUNDED_AT_ONCE = 2**18


def quantizable(model: nn.Module) -> list[Any]:
    """T5 rounds the input of `wo` to that weight's own type, so it stays in fp32."""
    return [linear for name, linear in matrices(model).items() if "DenseReluDense.wo" not in name]


def widen_the_rest(model: nn.Module) -> None:
    """For a model that was loaded in half precision: norms, biases, embeddings and heads go back to fp32."""
    kept = {linear.weight for linear in quantizable(model)}
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor not in kept and tensor.is_floating_point():
            tensor.data = tensor.data.float()


def narrow(model: nn.Module, precision: str, device: torch.device) -> None:
    """The matrices are in half precision already. Each is quantised by itself, on the device."""
    for linear in quantizable(model):
        linear.weight.requires_grad = False
        state = None
        if precision == "4bit":
            from bitsandbytes.functional import quantize_4bit

            linear.weight.data, state = quantize_4bit(linear.weight.data.to(device), quant_type="nf4")
        linear.forward = QuantizedLinear(linear, state)


def restore(model: nn.Module) -> None:
    """Stock modules again, with their matrices in half precision on the CPU."""
    for linear in quantizable(model):
        if isinstance(linear.forward, QuantizedLinear):
            linear.weight.data = linear.forward.stored().cpu()
            del linear.forward


def rounded_without_bias(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastic rounding: each value goes to one of its two neighbours, with odds that keep its mean."""
    rounded = values.contiguous().to(dtype)
    for exact, near in zip(*(whole.flatten().split(_ROUNDED_AT_ONCE) for whole in (values, rounded)), strict=True):
        error = exact - near
        other = near.nextafter(torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
        goes = torch.rand(len(near), generator=generator) * (other - near).float().abs() < error.abs()
        near.copy_(other.where(goes, near))
    return rounded


@dataclass(frozen=True)
class QuantizedLinear:
    """Stands in for the `forward` of a linear module."""

    linear: Any
    state: Any

    def __call__(self, inputs: Tensor) -> Tensor:
        kind = inputs.device.type
        return _Product.apply(
            inputs.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else inputs, self
        )

    def stored(self) -> Tensor:
        if self.state is None:
            return self.linear.weight
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.linear.weight.data, self.state)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        weight = self.stored().to(dtype)
        return weight if isinstance(self.linear, nn.Linear) else weight.T


class _Product(torch.autograd.Function):
    """Autograd would keep the wide copy until the backward pass. This makes it again."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, quantized_forward: QuantizedLinear) -> Tensor:
        ctx.quantized_forward = quantized_forward
        return functional.linear(inputs, quantized_forward.matrix(inputs.dtype), quantized_forward.linear.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.quantized_forward.matrix(gradient.dtype), None
