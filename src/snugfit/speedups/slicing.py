"""Row slicing: train only the embedding rows that occur in the data, and leave the others offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from snugfit.models.source import Model
from snugfit.runtime.offload import OffloadStore


def can_slice(model: Model) -> bool:
    """Not where an output layer or a decoder shares the table."""
    table = model.get_input_embeddings()
    uses = sum(weight is table.weight for _, weight in model.named_parameters(remove_duplicate=False))
    is_plain = type(table) is nn.Embedding and table.weight.requires_grad
    return is_plain and uses == 1 and table.max_norm is None and not table.scale_grad_by_freq


class SlicedEmbedding(nn.Module):
    """Stands in for a model's embedding, under the same name and for the same ids.

    A row that no token uses gets no gradient, so an element-wise optimizer only decays it. The last row of `weight`
    is such a row, made of ones: whatever it has become is the factor for all the rows offloaded.
    """

    places: Tensor
    _stock: Tensor | None = None

    def __init__(self, table: nn.Embedding, ids: NDArray[Any], offload_store: OffloadStore) -> None:
        super().__init__()
        self._ids = torch.from_numpy(np.unique(ids).astype(np.int64))
        self._offload_store = offload_store
        self._stock_padding = table.padding_idx
        whole = table.weight.detach()
        offload_store.put("table", whole)
        self.weight = nn.Parameter(whole.new_ones(len(self._ids) + 1, whole.shape[1]))
        torch.index_select(whole, 0, self._ids, out=self.weight.data[:-1])
        # Any other id points past the end, so it fails loudly.
        places = torch.full((len(whole),), len(self.weight))
        places[self._ids] = torch.arange(len(self._ids))
        self.register_buffer("places", places, persistent=False)
        padding = None if table.padding_idx is None else int(places[table.padding_idx])
        self._padding = padding if padding != len(self.weight) else None

    def forward(self, ids: Tensor) -> Tensor:
        if self._stock is not None:
            return functional.embedding(ids.cpu(), self._stock).to(ids.device)
        return functional.embedding(self.places[ids], self.weight, self._padding)

    @contextmanager
    def untrained(self) -> Iterator[None]:
        """Inside, it gives the rows that it started with, for any id."""
        self._stock = self._offload_store.get("table")
        try:
            yield
        finally:
            self._stock = None

    def whole(self) -> nn.Embedding:
        """The stock embedding, on the CPU, as training the whole table would have left it."""
        trained = self.weight.detach().cpu()
        table = self._offload_store.get("table").mul_(trained[-1]).index_copy_(0, self._ids, trained[:-1])
        return nn.Embedding.from_pretrained(table, freeze=False, padding_idx=self._stock_padding)


def unslice(model: Model) -> None:
    if isinstance(table := model.get_input_embeddings(), SlicedEmbedding):
        model.set_input_embeddings(table.whole())
