"""Models whose tokens are an image's patches or a clip's frames."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.data.store import Array
from snugfit.data.store.tokens import Tokens
from snugfit.kernels.cpu.products import Products
from snugfit.speedups.dropout import Masks
from snugfit.speedups.families.base import Family
from snugfit.speedups.packing import Layout


class Features(Layout):
    """Its tokens have `values` in place of ids. `counts` are the rows' lengths, on the host."""

    values: Tensor
    counts: list[int]

    @classmethod
    def of_rows(cls, rows: Sequence[Tensor]) -> "Features":
        layout = cls.of(Tokens.of([np.zeros(len(row)) for row in rows]), rows[0].device)
        layout.values, layout.counts = torch.cat([*rows]), [*map(len, rows)]
        return layout


class MediaFamily(Family):
    @abstractmethod
    def features(
        self, rows: Sequence[Tensor], masks: Masks | None, products: Products | None, options: Mapping[str, Any]
    ) -> Features:
        """From each row's pixels or waveform. `products` are those of the CPU kernels, and `options` the model's."""

    @abstractmethod
    def probe(self, noise: np.random.Generator) -> tuple[list[Array], dict[str, Any]]:
        """A few small rows for the start-up comparison, and the options with which the model takes them."""

    def predictors(self, hidden: Tensor) -> Tensor:
        return self.states(hidden)
