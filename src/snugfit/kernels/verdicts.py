"""Which kernels work on a device. A bad memory access ruins a CUDA context, so they are tried in a child process.

The verdicts are kept under a hash of the card, the libraries and the kernels' source.
"""

import atexit
import hashlib
import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from snugfit.data.store import cache
from snugfit.kernels import Kernels
from snugfit.runtime.device import Device
from snugfit.utils import files

log = logging.getLogger(__name__)
COMMAND = [sys.executable, "-P", "-m", "snugfit.kernels.trial"]
_SECONDS = 300
# Each kernel's problem: empty if it passed, and None if the trial could not tell.
Verdicts = dict[str, str | None]


def candidates(device: Device, precision: str) -> list[str]:
    if device.kind != "cuda" or not device.present:
        return []
    major = torch.cuda.get_device_capability(device.torch)[0]
    is_flash = major >= 8 and precision != "fp32"
    names = ["norm", "activation", "rotary", "loss", "softmax", "decoding", *["attention"] * is_flash]
    has_varlen = is_flash and find_spec("torch.nn.attention.varlen") is not None
    return names * (major >= 7 and find_spec("triton") is not None) + ["varlen"] * has_varlen


class _Trials:
    def __init__(self, device: Device, precision: str, names: list[str]) -> None:
        self._arguments, self._names = [f"cuda:{device.index}", precision], names
        libraries = [torch.__version__, version("triton") if find_spec("triton") else None]
        card = [device.describe(), torch.cuda.get_device_capability(device.torch)]
        sources = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
        key = hashlib.sha256(json.dumps([libraries, card, precision, sources]).encode()).hexdigest()
        self._path = cache.folder().parent / "kernels" / f"{key[:32]}.json"
        self._child: subprocess.Popen[str] | None = None
        self._is_told = False
        self.verdicts: Verdicts = {}
        with suppress(OSError, ValueError, TypeError):
            self.verdicts |= json.loads(self._path.read_bytes())

    @property
    def _untried(self) -> list[str]:
        return [name for name in self._names if name not in self.verdicts]

    def start(self) -> None:
        if self._untried and not self._child:
            paths = os.pathsep.join(path or os.getcwd() for path in sys.path)  # noqa: PTH109
            quiet = subprocess.DEVNULL
            self._child = subprocess.Popen(
                [*COMMAND, *self._arguments, *self._untried], env=os.environ | {"PYTHONPATH": paths},
                stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, text=True,
            )  # fmt: skip
            atexit.register(self._child.kill)

    def finish(self) -> None:
        """A child that ends early is followed by another, for the kernels that it did not reach."""
        if self._untried:
            log.info("Testing the GPU kernels (only once on this device) ...")
            while untried := self._untried:
                self.verdicts |= self._read_child() or dict.fromkeys(untried)
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                files.write_json(self._path, {name: kept for name, kept in self.verdicts.items() if kept is not None})
        problems = {name: problem or "no trial could run" for name, problem in self.verdicts.items() if problem != ""}
        if problems and not self._is_told:
            listed = "; ".join(f"{name} ({problem})" for name, problem in problems.items())
            log.warning(
                f"These GPU kernels are off: {listed}. The result is the same, only slower. To try them again, delete "
                f"{self._path}."
            )
        self._is_told = True

    def _read_child(self) -> Verdicts:
        self.start()
        child, self._child = self._child, None
        assert child
        try:
            output = child.communicate(timeout=_SECONDS)[0]
        except subprocess.TimeoutExpired:
            child.kill()
            output = child.communicate()[0]
        lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"kernel"')]
        return {line["kernel"]: line["problem"] for line in lines}


_KNOWN: dict[tuple[int, str], _Trials] = {}


def _trials(device: Device, precision: str) -> _Trials | None:
    if not (names := candidates(device, precision)):
        return None
    if (key := (device.index, precision)) not in _KNOWN:
        _KNOWN[key] = _Trials(device, precision, names)
    return _KNOWN[key]


def start_trials(device: Device, precision: str) -> None:
    """They run while this process does something else."""
    if trials := _trials(device, precision):
        trials.start()


def proven(device: Device, precision: str, *, tries: bool = True) -> Kernels | None:
    """Unless it `tries` the others, these are the kernels that have passed before. None on a CPU, where the layers
    are faster unfused."""
    if not (trials := _trials(device, precision)):
        return None if device.is_cpu else Kernels()
    if tries:
        trials.finish()
    return Kernels(frozenset(name for name in candidates(device, precision) if trials.verdicts.get(name) == ""))
