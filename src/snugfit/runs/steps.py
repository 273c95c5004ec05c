"""steps.bin: for each step, the memory in use and each row's loss, as little-endian float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

NAME = "steps.bin"


@dataclass(frozen=True)
class StepFile:
    """A step has a fixed place, so one that is run again replaces itself. One that was never written has no memory."""

    folder: Path
    batch_size: int

    def write(self, step: int, memory: int, losses: Sequence[float]) -> None:
        """`step` counts from 1."""
        record = np.zeros(1 + self.batch_size, "<f4")
        record[: 1 + len(losses)] = [max(1, memory), *losses]
        with (self.folder / NAME).open("r+b") as file:
            file.seek((step - 1) * record.nbytes)
            file.write(record.tobytes())

    def cut(self, steps: int) -> None:
        with (self.folder / NAME).open("ab") as file:
            file.truncate(steps * 4 * (1 + self.batch_size))

    def read(self) -> NDArray[np.float32]:
        path, width = self.folder / NAME, 1 + self.batch_size
        found = np.fromfile(path, "<f4") if path.is_file() else np.empty(0, "<f4")
        return found[: len(found) // width * width].reshape(-1, width)
