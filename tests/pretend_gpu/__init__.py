"""A pretend GPU, for testing CUDA code where there is none.

Its tensors are in host memory, but torch takes them for a device's: values, autocast and `is_cuda` branches are real.
Mixed devices raise. It counts launches, syncs and memory, records graphs, and interprets Triton kernels. It says
nothing about speed. It needs torch's CPU build and a C++ compiler, and once installed it stays for the process's life.
"""

import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.pretend_gpu import graphs, interpreter, operators
from tests.pretend_gpu.dispatch import Dispatch
from tests.pretend_gpu.memory import shim
from tests.pretend_gpu.state import card

_KEPT = []


def install(interprets=True):
    if _KEPT:
        return
    if interprets:
        interpreter.install()
    # These look for a device as they are imported.
    import bitsandbytes  # noqa: F401
    import torch._dynamo
    import torch.nn.attention.varlen

    card.capability = tuple(map(int, os.environ.get("SNUGFIT_PRETEND_GPU", "9.0").split(".")))
    shim.install()
    torch._C._set_only_lift_cpu_tensors(True)
    _KEPT.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("scaled_dot_product_attention", operators.sdpa, "AutogradCUDA")
    library.impl("scaled_dot_product_attention", operators.plain_sdpa, "AutogradMPS")
    for module, own in ((torch.cuda, _cuda()), (torch.mps, _mps())):
        for name, value in (_either() | own).items():
            setattr(module, name, value)
    run = threading.Thread.run
    threading.Thread.run = lambda thread: (_enter(), run(thread))[1]
    _enter()


def _enter():
    """Each thread needs its own. The backward pass runs on the caller's thread."""
    torch.autograd.set_multithreading_enabled(False)
    Dispatch().__enter__()


def _giving(value):
    return lambda *args, **kwargs: value


def _either():
    return {
        **dict.fromkeys(
            ["_lazy_init", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"], _giving(None)
        ),
        "is_available": _giving(True),
        "get_rng_state": _giving(torch.zeros(16, dtype=torch.uint8)),
        "synchronize": lambda *args, **kwargs: card.sync("synchronize"),
        "set_per_process_memory_fraction": lambda fraction, *args: setattr(card, "fraction", fraction),
    }


def _mps():
    return {
        "device_count": _giving(1),
        "driver_allocated_memory": card.reserved,
        "recommended_max_memory": lambda: card.total,
    }


def _set_device(device):
    shim.set_current(device if isinstance(device, int) else torch.device(device).index or 0)


@contextmanager
def _device(device):
    before = shim.get_current()
    _set_device(device)
    try:
        yield
    finally:
        shim.set_current(before)


def _cuda():
    def properties(*args, **kwargs):
        major, minor = card.capability
        memory = {"total_memory": card.total, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
        return SimpleNamespace(major=major, minor=minor, name="Pretend GPU", **memory)

    return {
        "device_count": _giving(2),
        "current_device": shim.get_current,
        "set_device": _set_device,
        "device": type("device", (), {"__new__": lambda cls, device: _device(device)}),
        "get_device_name": _giving("Pretend GPU"),
        "get_device_capability": lambda *args, **kwargs: card.capability,
        "get_device_properties": properties,
        "is_bf16_supported": _giving(True),
        "mem_get_info": lambda *args, **kwargs: (card.total - card.reserved(), card.total),
        "memory_reserved": lambda *args, **kwargs: card.reserved(),
        "memory_allocated": lambda *args, **kwargs: shim.get_allocated(),
        "max_memory_reserved": lambda *args, **kwargs: card.peak,
        "max_memory_allocated": lambda *args, **kwargs: card.peak,
        "get_per_process_memory_fraction": lambda *args, **kwargs: card.fraction,
        "CUDAGraph": graphs.Graph,
        "Stream": graphs.Stream,
        "stream": graphs.stream,
        "current_stream": lambda *args, **kwargs: card.stream or graphs.Stream(),
        "graph_pool_handle": lambda: (0, object()),
        "is_current_stream_capturing": lambda: card.capture is not None,
    }
