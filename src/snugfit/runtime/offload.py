"""Places for tensors that need not be on the device now."""

import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from snugfit.errors import FolderError
from snugfit.runtime.device import Device


class OffloadStore(Protocol):
    def put(self, key: Hashable, tensor: Tensor) -> None: ...

    def get(self, key: Hashable) -> Tensor:
        """The tensor, on the CPU."""

    def close(self) -> None: ...


class HostOffloadStore:
    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}

    def put(self, key: Hashable, tensor: Tensor) -> None:
        if key in self._tensors:
            self._tensors[key].copy_(tensor)
        else:
            self._tensors[key] = tensor.cpu()

    def get(self, key: Hashable) -> Tensor:
        return self._tensors[key]

    def close(self) -> None:
        self._tensors.clear()


class DiskOffloadStore:
    """A nameless file, so that a killed run leaves nothing. It is read, not mapped: mapped pages count as resident."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or tempfile.gettempdir()
        with self._writing():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._slots: dict[Hashable, tuple[int, torch.Size, torch.dtype]] = {}

    def put(self, key: Hashable, tensor: Tensor) -> None:
        if key not in self._slots:
            self._slots[key] = (self._file.seek(0, 2), tensor.shape, tensor.dtype)
        with self._writing():
            self._file.seek(self._slots[key][0])
            self._file.write(raw_bytes(tensor))
            self._file.flush()

    def get(self, key: Hashable) -> Tensor:
        offset, shape, dtype = self._slots[key]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        self._file.readinto(raw_bytes(tensor))
        return tensor

    def close(self) -> None:
        with suppress(OSError):  # It tries again to write what the disk had no room for.
            self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FolderError(
                f"Cannot write a work file in {self._folder}: {error}. Free some disk space, or choose another --out."
            ) from None


def raw_bytes(tensor: Tensor) -> memoryview:
    """A contiguous CPU tensor's own memory."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


def offload_store_for(device: Device, folder: Path | None) -> OffloadStore:
    return DiskOffloadStore(folder) if device.is_cpu else HostOffloadStore()
