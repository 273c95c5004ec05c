"""steps.bin: the memory in use after each step, and each of its rows' losses."""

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

    def cut(self, steps: int, rows: int) -> None:
        """Keep the first steps. `rows` is the most that a step has."""
        with (self.folder / NAME).open("ab") as file:
            file.truncate(4 * (1 + steps * (1 + rows)))
        with (self.folder / NAME).open("r+b") as file:
            file.write(rows.to_bytes(4, "little"))

    def write(self, step: int, memory: int, losses: Sequence[float]) -> None:
        """`step` counts from 1."""
        with (self.folder / NAME).open("r+b") as file:
            record = np.zeros(1 + int.from_bytes(file.read(4), "little"), "<f4")
            record[: 1 + len(losses)] = [max(1, memory), *losses]
            file.seek(4 + (step - 1) * record.nbytes)
            file.write(record.tobytes())

    def read(self) -> NDArray[np.float32]:
        raw = (self.folder / NAME).read_bytes() if (self.folder / NAME).is_file() else b""
        width = 1 + int.from_bytes(raw[:4], "little")
        return np.frombuffer(memoryview(raw)[4:][: (len(raw) - 4) // (4 * width) * 4 * width], "<f4").reshape(-1, width)
