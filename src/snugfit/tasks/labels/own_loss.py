"""The user's loss function, tried on made-up logits before any model is loaded."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.errors import SettingsError

_FORM = "It must take the logits and the targets of some rows, and return a tensor with one loss for each row"


def try_loss(name: str, losses: Callable[[Tensor, Tensor], Tensor], targets: Tensor, outputs: int) -> None:
    """A step is split into micro-batches, so a row's loss must not depend on the other rows."""
    logits = torch.randn(len(targets), outputs, generator=torch.Generator().manual_seed(0), requires_grad=True)
    try:
        found = losses(logits, targets)
        alone = [losses(logits[row : row + 1], targets[row : row + 1]) for row in range(len(targets))]
    except Exception as error:
        raise SettingsError(f"The loss {name} failed ({type(error).__name__}: {error}). {_FORM}.") from error
    for given, rows in ((found, len(targets)), (alone[0], 1)):
        if not isinstance(given, Tensor) or given.shape != (rows,):
            what = f"the shape {tuple(given.shape)}" if isinstance(given, Tensor) else f"a {type(given).__name__}"
            raise SettingsError(f"The loss {name} returned {what}. {_FORM}, as reduction='none' does.")
    if not (found.requires_grad and found.isfinite().all()):
        raise SettingsError(f"The loss {name} must be finite, and computed from the logits with torch's operations.")
    if not torch.allclose(found, torch.cat(alone), rtol=1e-4, atol=1e-6):
        raise SettingsError(
            f"The loss {name} gives a row another loss beside other rows, so the result would depend on the "
            "micro-batches. Use only each row's own logits and target, and no randomness."
        )
