"""The leader's data, sent to the other processes. They read no data, so all have the very same rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from snugfit.data.scan import Scan
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Arrays, StoreWriter, blocks
from snugfit.data.store.cache import cached
from snugfit.distributed.process_group import ProcessGroup

_SPLITS = ("training", "evaluation", "test", "unlabelled")


def bare(splits: DatasetSplits) -> DatasetSplits:
    """Without its arrays, which `send` and `receive` carry a block at a time."""
    scans: dict[str, Any] = {split: replace(scan, arrays={}) for split, scan in _surveys(splits)}
    return replace(splits, data=replace(splits.data, test_table=None, **scans))


def send(process_group: ProcessGroup, splits: DatasetSplits) -> None:
    for _, scan in _surveys(splits) if process_group.size > 1 else ():
        for _ in process_group.relay({name: block} for name, array in scan.arrays.items() for block in blocks(array)):
            pass


def receive(process_group: ProcessGroup, splits: DatasetSplits) -> DatasetSplits:
    def write(writer: StoreWriter) -> dict[str, Any]:
        for arrays in process_group.relay(list[Arrays]()):
            writer.append(arrays)
        return {}

    scans: dict[str, Any] = {
        split: replace(scan, arrays=cached(None, write)[0].arrays) for split, scan in _surveys(splits)
    }
    return replace(splits, data=replace(splits.data, **scans))


def _surveys(splits: DatasetSplits) -> Iterator[tuple[str, Scan]]:
    return ((split, scan) for split in _SPLITS if (scan := getattr(splits.data, split)))
