"""Any torch module with the user's own loss, as the engine sees it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.engine.objective import Objective
from snugfit.errors import SettingsError
from snugfit.speedups.dropout import KeyedDropout, Masks
from snugfit.utils.rng import RngKey

Loss = Callable[[Any, Any], Tensor]
Collate = Callable[[list[Any]], Any]


class ModuleObjective(Objective):
    """Every row costs one token, so a micro-batch's size is a count of rows."""

    cost = Cost()
    uses_every_weight = False

    def __init__(self, module: nn.Module, rows: Any, loss: Loss, collate: Collate, device: torch.device) -> None:
        self.module = module
        self.rows = rows
        self.module_loss = loss
        self.collate = collate
        self.device = device
        self.lengths = np.broadcast_to(np.int64(1), (len(rows), 1))
        self.weights = np.broadcast_to(1.0, len(rows))

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        batch = self._place(self.collate([self.rows[row] for row in rows.tolist()]))
        masks = Masks(rng_key, self.device) if rng_key else None
        with KeyedDropout(masks, masks.rows) if masks else nullcontext():
            losses = self.module_loss(self.module, batch)
        if not isinstance(losses, Tensor) or losses.shape not in ((), (len(rows),), (len(rows), 1)):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise SettingsError(
                f"loss(module, batch) returned {found} for {len(rows)} rows. "
                "It must return a tensor with one loss for each row, or with their mean."
            )
        return losses.flatten().expand(len(rows)), losses.new_zeros(len(rows), 0)

    def _place(self, batch: Any) -> Any:
        """On the device. Python's floats collate to float64, which a float32 module does not take."""
        if isinstance(batch, Tensor):
            dtype = next(self.module.parameters()).dtype
            return batch.to(self.device, dtype if batch.dtype == torch.float64 else batch.dtype)
        if isinstance(batch, Mapping):
            return {key: self._place(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            parts = [self._place(part) for part in batch]
            return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
        return batch
