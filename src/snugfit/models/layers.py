"""Where a model's repeated layers and their matrices are, whatever its architecture."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def stacks(module: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of layers: one, or an encoder's and a decoder's."""
    if isinstance(module, nn.ModuleList):
        return [module] if len(module) else []
    return [stack for child in module.children() for stack in stacks(child)]


def matrices(model: nn.Module) -> dict[str, Any]:
    """The linear modules inside the layers, by name, without LoRA's own."""
    inside = {part for stack in stacks(model) for part in stack.modules()}
    return {
        name: part
        for name, part in model.named_modules()
        if part in inside and isinstance(part, nn.Linear | Conv1D) and ".lora_" not in name
    }


def sides(linear: Any) -> tuple[int, int]:
    """Its inputs and outputs. GPT-2's Conv1D is a linear module with its weight transposed."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def is_plain(linear: Any) -> bool:
    """Whether its weight is all there is to it: no adapter, and full precision."""
    return type(linear) is nn.Linear and linear.weight.element_size() >= 4
