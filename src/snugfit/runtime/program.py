"""A micro-batch in a form that a device can record or compile."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.runtime.device import upload


@dataclass(frozen=True)
class Program:
    """`compute` takes the `arrays` as tensors, and gives each row's loss and output. Filler rows come last.

    Programs of one `shape` do the same operations on tensors of the same sizes: all that differs is in the arrays.
    `cost` is their memory, in tokens.
    """

    shape: Hashable
    cost: float
    arrays: dict[str, NDArray[Any]]
    compute: Callable[[dict[str, Tensor]], tuple[Tensor, Tensor]]

    def typed(self) -> dict[str, NDArray[Any]]:
        """The arrays as the device gets them."""
        return {
            name: np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int64)
            for name, array in self.arrays.items()
        }

    def run(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.compute({name: upload(array, device) for name, array in self.typed().items()})
