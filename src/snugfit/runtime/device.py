"""The device that trains: its precision, its memory, and how to hold it to a budget."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from snugfit.errors import SettingsError
from snugfit.runtime import host
from snugfit.utils.deferred import is_loaded, torch

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "alloc_failed",
    "bad_alloc",
    "resource_exhausted",
)
_SHARE_OF_FREE = 0.9
_PLUG_INS = ("npu", "mlu", "musa", "hpu")


class _Types:
    """torch's, by precision. A dict would import torch along with this module."""

    def __getitem__(self, precision: str) -> torch.dtype:
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


DTYPES = _Types()


def _plugged_in(kind: str) -> bool:
    """Accelerate imports the maker's library, which adds the device to torch."""
    from accelerate import utils

    return getattr(utils, f"is_{kind}_available")()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (is_loaded("torch") and isinstance(error, torch.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)


@contextmanager
def changing_shapes(precision: str, *, convolves: bool = False) -> Iterator[None]:
    """Turn oneDNN off for a transformer in fp32, which has no need of it. A model that `convolves` has few shapes.

    It builds and keeps a kernel for each new shape, even of a GELU. Those lie all over the heap, whose holes then
    cannot join, so memory grows with every step.
    """
    backend: Any = torch.backends.mkldnn
    before, backend.enabled = backend.enabled, backend.enabled and (precision != "fp32" or convolves)
    try:
        yield
    finally:
        backend.enabled = before


@contextmanager
def highest_precision() -> Iterator[None]:
    """For comparisons in fp32. With TF32 allowed, a GPU would round each product's inputs to 10 bits."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@dataclass(frozen=True)
class Device:
    name: str

    def for_local_rank(self, local_rank: int, local_size: int) -> Device:
        # A scheduler may show each process only its own device.
        is_bound = self._backend.device_count() == 1 and "SLURM_GPUS_PER_TASK" in os.environ
        if self._backend.device_count() < local_size and not is_bound:
            raise SettingsError(
                f"{local_size} processes need as many {self.kind} devices, and this machine has "
                f"{self._backend.device_count()}. Start fewer processes, or give --device cpu."
            )
        self._backend.set_device(index := 0 if is_bound else local_rank)
        return Device(f"{self.kind}:{index}")

    @property
    def torch(self) -> Any:
        return torch.device(self.name)

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def present(self) -> bool:
        if self.kind in _PLUG_INS and not _plugged_in(self.kind):
            return False
        return self._backend.is_available() and (self.torch.index or 0) < self._backend.device_count()

    @property
    def _backend(self) -> Any:
        return torch.get_device_module(self.kind)

    @property
    def index(self) -> int:
        return self._backend.current_device() if self.torch.index is None else self.torch.index

    def describe(self) -> str:
        from snugfit.runtime import matmul

        if self.is_cpu:
            return f"CPU, {torch.get_num_threads()} threads" + ", oneDNN" * matmul.prefers_onednn()
        return self._backend.get_device_name(self.index) if self.kind != "mps" and self.present else self.name

    def default_precision(self, *, overflows_fp16: bool = False) -> str:
        """Half precision only where the hardware makes it faster."""
        if self.kind in ("cpu", "mps"):
            return "fp32"
        old = self.kind == "cuda" and self.present and not torch.version.hip
        major = torch.cuda.get_device_capability(self.index)[0] if old else 8
        return "bf16" if major >= 8 else "fp16" if major == 7 and not overflows_fp16 else "fp32"

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        return nullcontext() if precision == "fp32" else torch.autocast(self.kind, DTYPES[precision])

    def current(self) -> AbstractContextManager[Any]:
        """Streams, graphs and Triton's kernels go to the current device, whichever one holds their tensors."""
        return torch.cuda.device(self.index) if self.kind == "cuda" else nullcontext()

    def seed(self, seed: int) -> None:
        """`torch.manual_seed` visits every kind of device, which takes as long as a good part of a replayed step."""
        if self.kind not in ("cpu", "cuda"):
            torch.manual_seed(seed)
            return
        torch.default_generator.manual_seed(seed)
        if self.kind == "cuda":
            torch.cuda.manual_seed(seed)

    def number(self, value: float) -> Any:
        """In the form that a calculation on the device should be given it."""
        return value

    def flush(self) -> None:
        """Start the work so far, on a device that would otherwise go on gathering it."""

    def synchronize(self) -> None:
        self._backend.synchronize(*([] if self.kind == "mps" else [self.torch]))

    def used(self) -> int:
        """What the budget counts: the resident set on a CPU, the allocator's memory on an accelerator."""
        if self.is_cpu:
            return host.resident()
        return torch.mps.driver_allocated_memory() if self.kind == "mps" else self._backend.memory_reserved(self.index)

    def default_budget(self, local_size: int = 1) -> int:
        if self.is_cpu:
            return self.used() + int(_SHARE_OF_FREE * host.available() / local_size)
        if self.kind == "mps":
            return min(self._total(), self.used() + int(_SHARE_OF_FREE * host.available()))
        free = self._backend.mem_get_info(self.index)[0]
        return min(self.used() + int(_SHARE_OF_FREE * free), int(self._cap() * self._total()))

    def release(self) -> None:
        """Give back what is no longer used."""
        gc.collect()
        host.trim()
        if not self.is_cpu:
            self._backend.empty_cache()

    @contextmanager
    def capped(self, budget: int) -> Iterator[None]:
        """Make an accelerator's allocator raise rather than pass the budget. A CPU has `MemoryWatchdog` instead."""
        if self.is_cpu or not hasattr(self._backend, "set_per_process_memory_fraction"):
            yield
            return
        before = self._cap()
        where = [] if self.kind == "mps" else [self.index]
        self._backend.set_per_process_memory_fraction(min(before, budget / self._total()), *where)
        try:
            yield
        finally:
            self._backend.set_per_process_memory_fraction(before, *where)

    def own_randomness(self) -> AbstractContextManager[Any]:
        """Leave the caller's random generators as they were."""
        accelerators = [] if self.is_cpu else [0 if self.kind == "mps" else self.index]
        return torch.random.fork_rng(accelerators, device_type="cuda" if self.is_cpu else self.kind)

    def _total(self) -> int:
        if self.kind == "mps":
            return torch.mps.recommended_max_memory()
        return self._backend.mem_get_info(self.index)[1]

    def _cap(self) -> float:
        read = getattr(self._backend, "get_per_process_memory_fraction", None)
        return float(read(self.index)) if read else 1.0


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """An array or a tensor. CUDA copies it in its turn, while the host goes on to prepare the next micro-batch."""
    tensor = torch.as_tensor(values)
    if tensor.dtype == torch.float64:  # numpy's default, which Apple's GPUs refuse.
        tensor = tensor.float()
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
