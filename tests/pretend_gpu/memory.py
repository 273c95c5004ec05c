"""Tensors in host memory that torch takes for a device's."""

import ctypes
import hashlib
import subprocess
import sysconfig
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("shim.cpp")
BUILD = SOURCE.parents[2] / "build" / "pretend_gpu"


def _compiled():
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library, root = BUILD / f"{key}.so", Path(torch.__file__).parent
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD / "lock"):
        if not library.exists():
            headers = [f"-I{root / 'include'}", f"-I{sysconfig.get_path('include')}"]
            libraries = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
            command = ["c++", "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", library, *headers, *libraries]
            subprocess.run(command, check=True)
    return library


shim = ctypes.PyDLL(_compiled())
shim.to_device.restype = shim.to_host.restype = ctypes.py_object
shim.to_device.argtypes, shim.to_host.argtypes = [ctypes.c_void_p, ctypes.c_bool, ctypes.c_int], [ctypes.c_void_p]
shim.get_allocated.restype = ctypes.c_int64


def on_device(tensor, device):
    return shim.to_device(tensor._cdata, device.type == "cuda", device.index)


def on_host(value):
    """A CPU tensor with the same memory. Anything else stays as it is."""
    return shim.to_host(value._cdata) if isinstance(value, torch.Tensor) and not value.is_cpu else value
