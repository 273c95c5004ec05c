"""How many threads compute on a CPU: one for each physical performance core, within the container's quota."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import psutil

from snugfit.runtime import host
from snugfit.utils.deferred import is_loaded, torch

_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")
"""In the order in which torch obeys them."""
# Threads get equal shares of the work, so a core much slower than the fastest holds them all up.
_LEAST_CAPACITY = 0.6


class Recorded(Protocol):
    machine: str
    oom_kills: dict[str, int]


@dataclass(frozen=True)
class Cores:
    """`best` is the number of threads to use. `defaults` are the numbers that torch may choose by itself."""

    best: int
    defaults: frozenset[int]

    @classmethod
    def of(cls, allowed: frozenset[int], root: Path = Path("/")) -> "Cores":
        """`allowed` are the logical processors that this process may run on."""
        folder = root / "sys/devices/system/cpu"
        siblings = {
            int(path.parts[-3][3:]): _read(path) for path in folder.glob("cpu[0-9]*/topology/thread_siblings_list")
        }
        if allowed <= siblings.keys() and all(siblings.values()):
            whole = len({*siblings.values()})
            own, fast = (len({siblings[cpu] for cpu in cpus}) for cpus in (allowed, _fastest(allowed, root)))
        else:
            whole = psutil.cpu_count(logical=False) or len(allowed)
            own = fast = min(whole, len(allowed))
        return cls(min([fast, *_quotas(root)]), frozenset({whole, own, min(whole, len(allowed))}))


def count() -> int:
    """The user's number, or else the best one. It does not import torch."""
    cores, given = _cores(), _from_environment()
    if not is_loaded("torch"):
        return min(given, len(_allowed())) if given else cores.best
    return torch.get_num_threads() if _is_users(cores) else min(torch.get_num_threads(), cores.best)


@contextmanager
def chosen(processes: int | None = None, previous: Recorded | None = None) -> Iterator[None]:
    """Set torch's threads for a while, before so many `processes` share them out.

    `previous` is the record of a run that goes on. Where torch is not in use, nothing is done.
    """
    processes = processes or 1
    if processes == 1 and not is_loaded("torch"):
        yield
        return
    before = torch.get_num_threads()
    wanted = (_recorded(previous, processes) if previous else None) or count()
    if wanted != before:
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if wanted != before:
            torch.set_num_threads(before)


def _recorded(previous: Recorded, processes: int) -> int | None:
    """Another number would add in another order. A number from another machine is not kept."""
    machine, kills = previous.machine, previous.oom_kills
    found = re.match(rf"{re.escape(f'{platform.system()} {platform.machine()}')}; CPU, (\d+) threads", machine)
    earlier = re.search(r"; (\d+) processes", machine)
    if not found or _is_users(_cores()) or (int(earlier[1]) if earlier else 1) != processes:
        return None
    share = int(found[1])
    # The counts of kills are named after the boot.
    is_same_boot = share <= len(_allowed()) and not kills.keys().isdisjoint(host.kill_counts())
    is_usual = share in {max(1, total // processes) for total in (torch.get_num_threads(), count())}
    return share * processes if is_same_boot or is_usual else None


def _is_users(cores: Cores) -> bool:
    """torch does not say whether `set_num_threads` was called, so only a number that is not its own shows that."""
    return bool(_from_environment()) or torch.get_num_threads() not in cores.defaults


def _from_environment() -> int | None:
    values = (os.environ.get(name, "").partition(",")[0].strip() for name in _VARIABLES)
    return next((int(value) for value in values if value.isdecimal() and int(value)), None)


def _allowed() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


_cores_of = cache(Cores.of)


def _cores() -> Cores:
    return _cores_of(_allowed())


def _fastest(allowed: frozenset[int], root: Path) -> frozenset[int]:
    """Intel lists its performance cores, and Arm gives each core a capacity."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(root / "sys/devices/cpu_core/cpus"))
    if listed := allowed & {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}:
        return listed
    try:
        capacities = {cpu: int(_read(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity")) for cpu in allowed}
    except ValueError:
        return allowed
    least = _LEAST_CAPACITY * max(capacities.values())
    return frozenset(cpu for cpu, capacity in capacities.items() if capacity >= least)


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores, for cgroup v2 and v1. A further thread would be throttled while the others wait for it."""
    for folder in host.cgroups(root, "cpu"):
        first_version = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        with suppress(ValueError, ZeroDivisionError):
            quota, period = map(int, _read(folder / "cpu.max").split() or first_version)
            if quota > 0:
                yield max(1, quota // period)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
