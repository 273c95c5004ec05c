"""The layers' matrices, left in the model's mapped file until a process copies its own part of each."""

import ctypes
import mmap
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from snugfit.models.layers import large_weights, own_weights, stacks

_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}
_SECONDS_RESIDENT = 0.02


@contextmanager
def as_stored(folder: Path) -> Iterator[None]:
    """A model that is loaded inside keeps those matrices in its files' half precision, so that none is read."""
    kinds = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            parts = map(file.get_slice, file.keys())
            kinds |= {part.get_dtype() for part in parts if len(part.get_shape()) > 1}
    half = _HALVES.get(kinds.pop()) if len(kinds) == 1 else None

    def narrow(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
        for weight in large_weights(layer) if half and layer is not None and isinstance(parent, nn.ModuleList) else ():
            weight.data = weight.data.to(half) if weight.is_meta else weight.data

    with register_module_module_registration_hook(narrow):
        yield


class StoredWeights:
    """The values of some of a model's weights, which stay on the host while the others go to the device."""

    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        self._tensors = {weight: weight.data for weight in weights}

    @classmethod
    def taken_from(cls, model: nn.Module, new: Collection[str] = ()) -> "StoredWeights":
        """In the model each then looks like fp32, and holds no memory. Those named `new` stay in it."""
        stay = {weight for name, weight in model.named_parameters() if name in new}
        stored = cls(weight for weights in own_weights(model).values() for weight in weights if weight not in stay)
        for weight in model.parameters():
            weight.data = torch.zeros(()).expand(weight.shape) if weight in stored else weight.data.float()
        return stored

    def __iter__(self) -> Iterator[Tensor]:
        return iter(list(self._tensors))

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._tensors

    def move_the_rest(self, model: nn.Module, device: torch.device) -> None:
        """A copy also takes each off the mapped file."""
        for tensor in [*(weight for weight in model.parameters() if weight not in self), *model.buffers()]:
            tensor.data = tensor.data.to(device, copy=True)

    def put_back(self, weight: Tensor, rank: int = 0, size: int = 1, room: Tensor | None = None) -> None:
        """Only the rows of one of so many processes. The other rows are never written, and so take no memory."""
        if (stored := self._tensors.pop(weight, None)) is None:
            return
        weight.data = torch.empty(weight.shape) if room is None else room
        for rows, own in zip(weight.data.chunk(size)[rank : rank + 1], stored.chunk(size)[rank:], strict=False):
            rows.copy_(own)
        if stored.is_contiguous():
            _drop_pages(stored)

    @contextmanager
    def on_disk(self, folder: Path) -> Iterator[None]:
        """Put all back, in a mapped work file. Inside, its pages leave the resident set soon after each use."""
        sizes = [weight.numel() for weight in self]
        with tempfile.TemporaryFile(dir=folder) as file:
            for size in [1, *sizes]:
                file.write(bytes(4 * size))  # In a sparse file, a full disk would end the process by SIGBUS.
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0)
        everything, done = torch.frombuffer(mapping, dtype=torch.float32), threading.Event()

        def drop() -> None:
            while not done.wait(_SECONDS_RESIDENT):
                _drop_pages(everything)

        threading.Thread(target=drop, daemon=True).start()
        try:
            for weight, start in zip(self, accumulate([0, *sizes]), strict=False):
                room = torch.frombuffer(mapping, dtype=torch.float32, count=weight.numel(), offset=4 * start)
                self.put_back(weight, room=room.view(weight.shape))
            yield
        finally:
            done.set()

    @contextmanager
    def standing_in(self, model: nn.Module, device: torch.device) -> Iterator[None]:
        """Inside, a stack's layers all use the first one's matrices, so a trial pass fits beside the other weights."""
        places, firsts = [], dict[object, nn.Parameter]()
        for stack, layer in [(one, member) for one in stacks(model) for member in one]:
            for name, weight in [(name, weight) for name, weight in layer.named_parameters() if weight in self]:
                if (key := (stack, name, weight.shape, weight.requires_grad)) not in firsts:
                    firsts[key] = nn.Parameter(self._tensors[weight].to(device, weight.dtype), weight.requires_grad)
                owner, _, attribute = name.rpartition(".")
                places.append((layer.get_submodule(owner), attribute, weight))
                setattr(*places[-1][:2], firsts[key])
        try:
            yield
        finally:
            for module, attribute, weight in places:
                setattr(module, attribute, weight)


def _drop_pages(tensor: Tensor) -> None:
    """Take its pages out of the resident set. Unless it is a shared mapping of a file, its values are lost."""
    start, end = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    if sys.platform == "linux" and end > start:
        place, length = ctypes.c_void_p(start * mmap.PAGESIZE), ctypes.c_size_t((end - start) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(place, length, mmap.MADV_DONTNEED)
