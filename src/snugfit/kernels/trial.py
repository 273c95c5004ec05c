"""A child process that tries kernels: python -m snugfit.kernels.trial DEVICE PRECISION NAME...

It prints a line of JSON before and after each, and stops at the first exception, which may have ruined its context.
"""

import json
import sys
from collections.abc import Sequence

import torch

from snugfit.kernels.cases import TOLERANCES, TRIALS, difference
from snugfit.runtime.device import DTYPES, Device, is_out_of_memory


def _say(name: str, problem: str | None) -> None:
    print("\n" + json.dumps({"kernel": name, "problem": problem}), flush=True)


def main(device: str, precision: str, names: Sequence[str]) -> None:
    where, dtype = Device(device), DTYPES[precision]
    with where.current():
        torch.ones(1, device=where.torch).cpu()  # A device that cannot start says nothing about any kernel.
        for name in names:
            _say(name, "it crashed or hung")
            try:
                found = float(torch.tensor([difference(name, case, where.torch, dtype) for case in TRIALS[name]]).max())
            except Exception as error:
                _say(name, None if is_out_of_memory(error) else f"{type(error).__name__}: {error}".strip()[:200])
                return
            _say(name, "" if found <= TOLERANCES[dtype] else f"it differs from plain torch by {found:.1e}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
