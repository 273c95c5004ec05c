"""A TPU, or another device of torch_xla's. It gathers operations into a graph, and compiles each new one."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from snugfit.runtime import host
from snugfit.runtime.device import Device


class Xla(Device):
    @property
    def torch(self) -> Any:
        return self._backend.device()

    @property
    def present(self) -> bool:
        return find_spec("torch_xla") is not None

    @property
    def _backend(self) -> Any:
        return import_module("torch_xla")

    @property
    def _is_tpu(self) -> bool:
        return not self.present or import_module("torch_xla.runtime").device_type() == "TPU"

    def for_local_rank(self, local_rank: int, local_size: int) -> Device:
        """torch_xla's `spawn` gives each process its chip. Under any other launcher, this must."""
        if self._is_tpu and "PJRT_LOCAL_PROCESS_RANK" not in os.environ:
            import_module("torch_xla._internal.pjrt").initialize_multiprocess(local_rank, local_size)
        return self

    def describe(self) -> str:
        return "TPU" if self._is_tpu else "XLA"

    def default_precision(self, *, overflows_fp16: bool = False) -> str:
        return "bf16" if self._is_tpu else "fp32"

    def number(self, value: float) -> Any:
        """torch_xla would make a lone 0 or 1 a constant of the graph."""
        return torch.tensor([value, 0.0]).to(self.torch)[0]

    def seed(self, seed: int) -> None:
        """Not the host's generator too, which the cores of a chip share."""
        import_module("torch_xla.core.xla_model").set_rng_state(seed % 2**63)

    def flush(self) -> None:
        self._backend.sync()

    def synchronize(self) -> None:
        self._backend.sync(wait=True)

    def used(self) -> int:
        return self._memory()["bytes_used"] if self._is_tpu else host.resident()

    def default_budget(self, local_size: int = 1) -> int:
        return int(0.9 * self._memory()["bytes_limit"]) if self._is_tpu else Device("cpu").default_budget(local_size)

    def release(self) -> None:
        Device("cpu").release()

    @contextmanager
    def capped(self, budget: int) -> Iterator[None]:
        """Its allocator has no cap."""
        yield

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        return nullcontext() if precision == "fp32" else torch.autocast("xla", torch.bfloat16)

    def own_randomness(self) -> AbstractContextManager[Any]:
        return Device("cpu").own_randomness()

    def _memory(self) -> dict[str, int]:
        return import_module("torch_xla.core.xla_model").get_memory_info(self.torch)
