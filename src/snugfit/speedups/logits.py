"""What the chunked loss takes beside a plain cross-entropy of the output layer's logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.models.source import Model

_TINY, _HUGE = 2.0**-10, 2.0**30


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its output layer's logits: Granite and Cohere `scale` them, and Gemma has a soft `cap`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: Model, device: torch.device) -> "LogitRule":
        """Each architecture has its own names for these, so the model is asked for a tiny logit and a huge one."""
        output, ids = model.get_output_embeddings(), torch.zeros(1, 1, dtype=torch.long, device=device)

        def given(module: object, inputs: object, logits: Tensor) -> Tensor:
            return torch.full_like(logits, _TINY, dtype=torch.float32).index_fill(-1, ids[0], _HUGE)

        try:
            with torch.no_grad(), output.register_forward_hook(given):
                logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        except Exception:  # The start-up comparison then decides.
            return cls()
        huge, tiny = logits.flatten()[:2].tolist()
        scale = 1.0 if math.isclose(tiny, _TINY, rel_tol=1e-6) else tiny / _TINY
        return cls(scale, huge if huge < scale * _HUGE / 2 else None)

    def divided(self, temperature: float) -> "LogitRule":
        return LogitRule(self.scale / temperature, self.cap and self.cap / temperature)

    def apply(self, logits: Tensor) -> Tensor:
        """In place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slopes(self, applied: Tensor) -> Tensor | None:
        """The derivative, from the result."""
        if self.cap:
            return (applied / self.cap).square_().neg_().add_(1).mul_(self.scale)
        return None if self.scale == 1 else applied.new_full((), self.scale)


@dataclass(frozen=True)
class SoftTargets:
    """For each target, the `chances` of a few tokens, [targets, tokens]. The target itself has what is left of 1."""

    ids: Tensor
    chances: Tensor

    def split(self, count: int) -> list["SoftTargets"]:
        return [*map(SoftTargets, self.ids.tensor_split(count), self.chances.tensor_split(count))]

    def further_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Beyond the target's own cross-entropy. Both are columns."""
        gaps = logits.gather(1, targets).float() - logits.gather(1, self.ids).float()
        return (self.chances * gaps).sum(1, keepdim=True)

    def add_gradient(self, gradient: Tensor, targets: Tensor, factors: Tensor) -> None:
        moved = (factors * self.chances).to(gradient.dtype)
        gradient.scatter_add_(1, self.ids, -moved).scatter_add_(1, targets, moved.sum(1, keepdim=True))
