"""Moving a model to a device whose tensors are of another type."""

import torch
from torch import Tensor, nn


def move(model: nn.Module, device: torch.device) -> None:
    """Like `model.to`, which between the CPU and XLA makes new weights, and so unties the tied ones."""
    moved: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in [*module.named_parameters(recurse=False)]:
            if weight not in moved and "xla" in {weight.device.type} ^ {device.type}:
                moved[weight] = nn.Parameter(weight.detach().to(device), weight.requires_grad)
            setattr(module, name, moved.get(weight, weight))
    model.to(device)
