"""The host's memory: what this process holds, what is free, and what the kernel has killed."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC_LARGEST_HEAP_BLOCK = 32 * 2**20
# For cgroup v2, then v1: the limit, the use, and the part of the use that the kernel can take back.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
)


def resident() -> int:
    """The resident set with mapped pages; on Windows, the working set."""
    return _process(os.getpid()).memory_info().rss


@cache
def _process(number: int) -> psutil.Process:
    return psutil.Process(number)


def available(root: Path = Path("/")) -> int:
    """Bytes that this process could still take, under the tightest cgroup limit above it."""
    room = [psutil.virtual_memory().available]
    for folder in cgroups(root):
        for limit, use, reclaimable in _CGROUP_FILES:
            with suppress(OSError, ValueError):
                cached = sum(_counters(folder / "memory.stat").get(name, 0) for name in reclaimable)
                room.append(int((folder / limit).read_text()) - int((folder / use).read_text()) + cached)
    return max(0, min(room))


def kill_counts(root: Path = Path("/")) -> dict[str, int]:
    """The kernel's counts of out-of-memory kills, from the narrowest to the widest, under opaque names."""
    try:
        boot = (root / "proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return {}
    files = [folder / name for folder in cgroups(root) for name in ("memory.events", "memory.oom_control")]
    return {
        sha256(f"{boot}{file}{file.parent.stat().st_ino}".encode()).hexdigest()[:12]: count
        for file in [*files, root / "proc/vmstat"]
        if (count := _counters(file).get("oom_kill")) is not None
    }


def killed_since(before: dict[str, int], root: Path = Path("/")) -> bool:
    """Whether the narrowest count that still exists has risen."""
    return next((count > before[name] for name, count in kill_counts(root).items() if name in before), False)


def cgroups(root: Path, controller: str = "memory") -> list[Path]:
    """This process's cgroup and its ancestors. In a container only the topmost may be visible."""
    try:
        entries = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    return [
        root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor
        for _, controllers, path in entries
        if not controllers or controller in controllers.split(",")
        for ancestor in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents)
    ]


def _counters(path: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError):
        return {}


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    """Hand freed memory back to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from returning each micro-batch's memory to the kernel, only to fault it in again."""
    libc = _glibc()
    if libc:
        libc.mallopt(_M_MMAP_THRESHOLD, _GLIBC_LARGEST_HEAP_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _GLIBC_LARGEST_HEAP_BLOCK)
        trim()
