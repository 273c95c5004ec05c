"""Compile the C++ kernels, once for each kind of CPU, and call them.

They use no header of torch's, so they compile in seconds and suit any version of it. They share its OpenMP threads.
"""

import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.data.store import cache as stored
from snugfit.kernels import masks
from snugfit.runtime import processor
from snugfit.utils import files

log = logging.getLogger(__name__)
_FOLDER = Path(__file__).parent
_OPTIONS = ["-std=c++17", "-O2", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-fno-strict-aliasing"]
_INSTRUCTIONS = {"AVX2": ["avx2", "fma"], "AVX512": ["avx512f", "avx512bw", "avx512dq", "avx512vl", "fma"]}
_SECONDS = 300


def instructions() -> tuple[str, ...]:
    """Empty where there are no kernels. Off Linux, torch brings another OpenMP than the compiler's."""
    usual = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), []) if sys.platform == "linux" else []
    return (*usual, *["avx512bf16"] * ("avx512f" in usual and processor.has("avx512_bf16")))


class Library:
    """Calls take tensors or None for pointers, and whole numbers, floats and structures. The threads come last."""

    def __init__(self, path: Path) -> None:
        self._loaded = ctypes.CDLL(str(path))

    def call(self, name: str, *arguments: Any) -> None:
        getattr(self._loaded, name)(*map(_converted, arguments), ctypes.c_int64(torch.get_num_threads()))


def _converted(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    return ctypes.c_double(argument) if isinstance(argument, float) else ctypes.c_int64(argument or 0)


def structure(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def integers(names: str) -> dict[str, Any]:
    """Fields that are whole numbers or pointers."""
    return dict.fromkeys(names.split(), ctypes.c_int64)


DropoutArguments = structure("Dropout", **integers("bank keys salt key_bits bank_size position_stride lane_stride"))


def dropout_arguments(dropout: masks.Dropout | None, width: int) -> Any:
    if dropout is None:
        return DropoutArguments()
    # A kernel reads whole vectors of a mask.
    bank = masks.bank(dropout.rate, 1 / (1 - dropout.rate), width + 16, torch.float32, torch.device("cpu"))
    keys, rules = dropout.keys.contiguous(), (masks.KEY_BITS, masks.BANK, masks.POSITION_STRIDE, masks.LANE_STRIDE)
    arguments = DropoutArguments(bank.data_ptr(), keys.data_ptr(), dropout.salt, *rules)
    arguments.held = keys
    return arguments


def find_library(targets: tuple[str, ...], *, builds: bool) -> Library | None:
    """None without a compiler. Unless it `builds`, only one that an earlier run has built."""
    path = stored.folder().parent / "kernels" / f"cpu-{_fingerprint(targets)}.so"
    return _opened(path, targets) if targets and (path.is_file() or (builds and shutil.which("g++"))) else None


@cache
def _fingerprint(targets: tuple[str, ...]) -> str:
    sources = [path.read_bytes() for path in sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])]
    return hashlib.sha256(repr([sources, _OPTIONS, targets]).encode()).hexdigest()[:32]


@cache
def _opened(path: Path, targets: tuple[str, ...]) -> Library | None:
    try:
        if not path.is_file():
            _build(path, targets)
        return Library(path)
    except (OSError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[0]
        advice = f"delete {path}" if path.is_file() else f"install g++ 10 or later, and make {path.parent} writable"
        log.warning(f"The CPU kernels are off ({cause}). The result is the same, only slower. To use them, {advice}.")
        return None


def _build(path: Path, targets: tuple[str, ...]) -> None:
    """Processes that start together each build their own, and the last one's stays."""
    log.info("Compiling the CPU kernels (only once on this machine) ...")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compiler(*arguments: object) -> None:
            command = ["g++", *_OPTIONS, *(f"-m{name}" for name in targets), *map(str, arguments)]
            subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, timeout=_SECONDS)

        list(pool.map(lambda source: compiler("-c", source), _FOLDER.glob("*.cpp")))
        compiler("-shared", *sorted(Path(folder).glob("*.o")), "-o", path.name)
        files.publish(Path(folder) / path.name, path)
