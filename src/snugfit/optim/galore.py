"""GaLore (Zhao et al., 2024): AdamW whose moments live in a low-rank projection of each matrix's gradient."""

from typing import Any

import torch
from torch import Tensor

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
# The paper's factor for a projected update.
SCALE = 0.25


def state_size(rows: int, columns: int, rank: int) -> int:
    short, long = sorted((rows, columns))
    return 2 * rows * columns if short <= rank else rank * (short + 2 * long)


def default_lr(usual: float, optimizer: str) -> float:
    """GaLore scales its updates down, so its default rate is higher than AdamW's."""
    return usual / SCALE if optimizer == "galore" else usual


class GaLore(torch.optim.Optimizer):
    """Weights that are not in `projected` get plain AdamW. All state is tensors, so it can be offloaded and saved."""

    def __init__(
        self, groups: list[dict[str, Any]], projected: set[Tensor], rank: int, every: int, scale: float = SCALE
    ) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.projected = {weight for weight in projected if min(weight.shape) > rank}
        self.rank = rank
        self.every = every
        self.scale = scale

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])

    def _update(self, weight: Tensor, gradient: Tensor, lr: float, decay: float) -> None:
        state = self.state[weight]
        state.setdefault("step", 0)
        projects = weight in self.projected
        weight.mul_(1 - lr * decay)
        if projects:
            if len(weight) >= weight.shape[1]:
                weight, gradient = weight.T, gradient.T
            if state["step"] % self.every == 0:
                state["projection"] = _directions(gradient, self.rank)
            gradient = state["projection"].T @ gradient
        if "exp_avg" not in state:
            state["exp_avg"], state["exp_avg_sq"] = (
                gradient.new_zeros(gradient.shape),
                gradient.new_zeros(gradient.shape),
            )
        state["step"] += 1
        mean = state["exp_avg"].lerp_(gradient, 1 - _BETAS[0])
        square = state["exp_avg_sq"].mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        spread = square.sqrt().div_((1 - _BETAS[1] ** state["step"]) ** 0.5).add_(_EPSILON)
        size = -lr / (1 - _BETAS[0] ** state["step"])
        if projects:
            weight.addmm_(state["projection"], mean / spread, alpha=size * self.scale)
        else:
            weight.addcdiv_(mean, spread, value=size)


def _directions(gradient: Tensor, rank: int) -> Tensor:
    """The leading left singular vectors.

    Rounding must not decide them, so each gets a fixed sign, and those that the gradient does not span are zero.
    """
    if not gradient.any():
        return gradient.new_zeros(len(gradient), rank)
    wide = (gradient.cpu() if gradient.is_mps else gradient).double()
    values, vectors = torch.linalg.eigh(wide @ wide.T)
    values, vectors = values.flip(0)[:rank], vectors.flip(1)[:, :rank]
    signs = vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    return (vectors * signs * (values > 1e-10 * values[0])).to(gradient).contiguous()
