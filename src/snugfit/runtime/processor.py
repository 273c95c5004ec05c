"""What kind of CPU this is, as far as the system says."""

import platform
from functools import cache
from pathlib import Path


@cache
def _facts() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().partition("\n\n")[0].splitlines() if path.is_file() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_amd() -> bool:
    return "AuthenticAMD" in (_facts().get("vendor_id") or platform.processor())


def family() -> int:
    return int(_facts().get("cpu family", 0))


def has(instructions: str) -> bool:
    return instructions in _facts().get("flags", "").split()
