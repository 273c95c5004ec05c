"""A batch with a row for each document, which the padding-free path then takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugfit.compat.batches import Batch, DataCollator
from snugfit.compat.sft.layouts import MASKS
from snugfit.compat.unpadding import IGNORED
from snugfit.errors import DataError, listing


@dataclass
class DocumentCollator(DataCollator):
    pad_token_id: int
    pad_to_multiple_of: int | None = None

    def collate_batch(self, features: list[Any]) -> Batch:
        documents = [document for row in features for document in _documents(row)]
        multiple = self.pad_to_multiple_of or 1
        shape = len(documents), -(-max(len(ids) for ids, _ in documents) // multiple) * multiple
        fillers = {"input_ids": self.pad_token_id, "attention_mask": 0, "labels": IGNORED}
        grids = {name: np.full(shape, filler, np.int64) for name, filler in fillers.items()}
        for number, (ids, labels) in enumerate(documents):
            for grid, values in zip(grids.values(), (ids, 1, labels), strict=True):
                grid[number, : len(ids)] = values
        return {name: torch.from_numpy(grid) for name, grid in grids.items()}


def _documents(row: Any) -> list[tuple[Any, Any]]:
    if "input_ids" not in row or ("labels" not in row and row.keys() & set(MASKS)):
        raise DataError(
            f"A row with the columns {listing(row)} has not been prepared. Give it input_ids, and labels in place of "
            "any mask; or leave out skip_prepare_dataset."
        )
    ends = np.cumsum(row.get("seq_lengths", []), dtype=np.int64)[:-1]
    columns = row["input_ids"], row.get("labels", row["input_ids"])
    return list(zip(*(np.split(np.asarray(column), ends) for column in columns), strict=True))
