"""The optimizers on offer, and which weights they decay."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Groups = list[dict[str, Any]]


@dataclass(frozen=True)
class Kind:
    """`state` and `scratch` are the copies of a weight that it keeps, and that it needs while updating one."""

    build: Callable[[Groups], torch.optim.Optimizer]
    state: float
    scratch: float
    element_wise: bool


def _adamw(groups: Groups) -> torch.optim.Optimizer:
    fused = all(p.is_floating_point() and p.is_contiguous() for group in groups for p in group["params"])
    return torch.optim.AdamW(groups, fused=fused)


def _adafactor(groups: Groups) -> torch.optim.Optimizer:
    # Unlike torch's, this one takes the learning rate as it is given.
    from transformers.optimization import Adafactor

    return Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)


KINDS = {
    "adamw": Kind(_adamw, state=2, scratch=0, element_wise=True),
    "adafactor": Kind(_adafactor, state=0.005, scratch=2, element_wise=False),
    "sgd": Kind(lambda groups: torch.optim.SGD(groups, foreach=False), state=0, scratch=1, element_wise=True),
}


def parameter_groups(module: nn.Module, weight_decay: float) -> Groups:
    """Biases and the weights of normalisation layers do not decay."""
    decays: dict[nn.Parameter, bool] = {}
    for owner in module.modules():
        is_norm = re.search(r"Norm(\dd)?$", type(owner).__name__)
        for name, parameter in owner.named_parameters(recurse=False):
            if parameter.requires_grad:
                decays.setdefault(parameter, not is_norm and "bias" not in name)
    groups = [
        {"params": [p for p in decays if decays[p] == decay], "weight_decay": weight_decay if decay else 0.0}
        for decay in (True, False)
    ]
    return [group for group in groups if group["params"]]
