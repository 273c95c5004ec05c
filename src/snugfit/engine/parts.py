"""Tensors that are cut up among processes, stored through torch.distributed.checkpoint. Each writes its own parts."""

import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.distributed.process_group import ProcessGroup
from snugfit.utils import files

# Of whole tensors. A file is built in memory before it is written, and tensors are put together as they are read.
_BYTES_AT_ONCE = 2**26


@contextmanager
def common_folder(folder: Path, process_group: ProcessGroup) -> Iterator[Path | None]:
    """An empty folder, if every process sees the leader's. The leader removes what is left of it afterwards."""
    mark = folder / secrets.token_hex(8)
    if process_group.leads:
        with suppress(OSError):
            files.remove(folder)
            mark.mkdir(parents=True)
    try:
        is_common = all(process_group.gather((folder / process_group.tell(mark.name)).is_dir()))
        if process_group.leads:
            files.remove(mark)
        yield folder if is_common else None
    finally:
        if process_group.leads:
            files.remove(folder)


def write(folder: Path, tensors: dict[str, Tensor], process_group: ProcessGroup) -> list[Path]:
    """Return this process's files. If any process cannot write, all raise OSError."""
    checkpoint, starts = _library(), accumulate((tensor.nbytes for tensor in tensors.values()), initial=0)
    numbers = {name: 1 + start // _BYTES_AT_ONCE for name, start in zip(tensors, starts, strict=False)}
    try:
        writer = checkpoint.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
        checkpoint.save(tensors, storage_writer=writer, process_group=process_group.group)
    except checkpoint.CheckpointException as error:
        raise OSError(str(next(iter(error.failures.values()))[0])) from None
    return sorted(folder.glob(f"shard-{process_group.rank + 1:05}-*"))


def read(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, in one process, however many wrote them."""
    checkpoint = _library()
    waiting = list(checkpoint.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata.items())
    while waiting:
        some: dict[str, Tensor] = {}
        while waiting and sum(tensor.nbytes for tensor in some.values()) < _BYTES_AT_ONCE:
            name, stored = waiting.pop()
            some[name] = torch.empty(stored.size, dtype=stored.properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # It warns that there is only one process.
            checkpoint.load(some, storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)), no_dist=True)
        yield from some.items()


def _library() -> Any:
    """It takes a second to import."""
    from torch.distributed import checkpoint

    return checkpoint
