"""What a result was measured on: the machine, the libraries' versions, the commit and the date."""

import os
import platform
import re
import subprocess
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

import snugfit

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = (
    "torch", "transformers", "tokenizers", "numpy", "peft", "trl", "accelerate", "bitsandbytes", "triton",
    "liger-kernel", "onnxruntime", "ctranslate2",
)  # fmt: skip


def current() -> dict:
    """`uncommitted_changes` counts only code. It and `commit` are None outside a Git checkout."""
    changes = _git("status", "--porcelain", "--", "*.py")
    return {
        "transcribed": None,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": _git("rev-parse", "HEAD"),
        "uncommitted_changes": None if changes is None else bool(changes),
        "machine": _machine(),
        "versions": _versions(),
    }


def _git(*arguments: str) -> str | None:
    try:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _machine() -> dict:
    import torch

    cards = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    return {
        "cpu": _cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "gpus": [{"name": card.name, "memory_gib": round(card.total_memory / 2**30, 1)} for card in cards],
        "system": platform.system(),
    }


def _cpu_name() -> str:
    described = Path("/proc/cpuinfo")
    if described.is_file() and (match := re.search(r"model name\s*: (.+)", described.read_text())):
        return match[1]
    return platform.processor() or platform.machine()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "snugfit": snugfit.__version__}
    for library in LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return versions
