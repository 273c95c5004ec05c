"""What torch_xla's `spawn` has started: a process for each chip, and in it a thread for each of the chip's cores.

TPU v2 and v3 have two cores to a chip. XLA's CPU back end has one process, with `CPU_NUM_DEVICES` threads.
"""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from traceback import walk_stack
from typing import Any

from snugfit.utils import launchers
from snugfit.utils.deferred import is_loaded


def is_spawned() -> bool:
    return "PJRT_LOCAL_PROCESS_COUNT" in os.environ and is_loaded("torch_xla")


def _runtime() -> Any:
    return import_module("torch_xla.runtime")


def core() -> launchers.Place | None:
    """This thread's place, if it is one of several cores."""
    if launchers.place() or not is_spawned() or _runtime().world_size() == 1:
        return None
    import_module("torch_xla.distributed.xla_backend")  # It knows the address.
    return launchers.Place(_runtime().global_ordinal(), _runtime().world_size(), _runtime().local_ordinal(), "xla://")


def chip() -> launchers.Place | None:
    """This process's place, if there are several."""
    count, local_rank = _runtime().process_count(), int(os.environ.get("PJRT_LOCAL_PROCESS_RANK", 0))
    return launchers.Place(_runtime().process_index(), count, local_rank, "xla://") if count > 1 else None


def threads() -> int:
    return _runtime().addressable_device_count() if core() else 1


def local_cores() -> int:
    return _runtime().local_device_count()


def counter() -> Callable[[], int]:
    """Counts the threads that are still in the spawned function. One that has left it lives on, idle, in a pool."""
    stack = [frame for frame, _ in walk_stack(sys._getframe())]
    entry = next((f for f in reversed(stack) if f.f_globals.get("__package__") == "torch_xla._internal"), stack[-1])

    def running(code: Any = entry.f_code) -> int:
        return sum(any(f.f_code is code for f, _ in walk_stack(top)) for top in sys._current_frames().values())

    return running
