"""The losses of preference tuning, as TRL defines them. Tensors are [rows, answers], with the chosen one first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from snugfit.metrics import Array
from snugfit.utils.deferred import torch

if TYPE_CHECKING:
    from torch import Tensor

# How far SimPO wants the chosen answer's reward above the rejected one's.
SIMPO_MARGIN = 0.5


@dataclass(frozen=True)
class Method:
    """`name` is dpo, ipo, simpo, orpo or kto."""

    name: str
    beta: float

    @classmethod
    def of(cls, name: str, beta: float | None) -> Method:
        return cls(name, beta or (2.0 if name == "simpo" else 0.1))

    @property
    def has_reference(self) -> bool:
        return self.name not in ("simpo", "orpo")

    def rewards(self, logps: Array, reference: Array, counts: Array) -> Array:
        """What the method implies that each answer is worth. `logps` are sums over its `counts` tokens."""
        return self.beta * (logps - reference if self.has_reference else logps / counts.clip(1))

    def losses(self, logps: Tensor, reference: Tensor, counts: Tensor, is_good: Tensor, kl: float = 0.0) -> Tensor:
        """Each row's. KTO's is a sum over its answers, and ORPO's lacks the language modeling loss."""
        logsigmoid, ratios, counts = torch.nn.functional.logsigmoid, logps - reference, counts.clamp(min=1)
        if self.name == "kto":
            return (self.beta * (kl - ratios) * (2 * is_good - 1)).sigmoid().sum(1)
        if self.name == "dpo":
            return -logsigmoid(self.beta * _lead(ratios))
        if self.name == "ipo":
            return (_lead(ratios / counts) - 1 / (2 * self.beta)).square()
        if self.name == "simpo":
            return -logsigmoid(self.beta * _lead(logps / counts) - SIMPO_MARGIN)
        means = (logps / counts).clamp(max=-1e-7)
        return -self.beta * logsigmoid(_lead(means - means.expm1().neg().log()))


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
