"""sweep.json: all that a sweep needs to go on."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from snugfit.config.search_space import Space
from snugfit.errors import FolderError
from snugfit.runs.record import FORMAT, check_format
from snugfit.tasks.registry import direction_of
from snugfit.utils import files

NAME, BEST = "sweep.json", "best"


@dataclass
class Trial:
    """`state` is running, finished, pruned or failed. `curve` pairs hundredths of an epoch with the score then."""

    name: str
    settings: dict[str, Any]
    state: str = "running"
    score: float | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)
    seconds: float = 0.0
    error: str | None = None


@dataclass
class Ledger:
    """`recipe` has what the user fixed. `chosen` is the trial in best/, which the `repeats` are of."""

    recipe: dict[str, Any]
    search: Space
    limits: dict[str, int | None]
    data: dict[str, Any]
    metric: str | None = None
    trials: list[Trial] = field(default_factory=list)
    chosen: str | None = None
    repeats: list[str] = field(default_factory=list)
    summary: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    format_version: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> "Ledger | None":
        if not (folder / NAME).is_file():
            return None
        try:
            stored = files.read_json(folder / NAME)
            check_format(stored, folder)
            ledger = cls(**{**stored, "trials": [Trial(**trial) for trial in stored["trials"]]})
            if ledger.format_version < 6:
                ledger.recipe["data_version"] = 1
            elif ledger.format_version < 9:
                ledger.recipe.setdefault("data_version", ledger.format_version - 4)
            if any(Path(name).name != name or name.startswith(".") for name in ledger.runs):
                raise ValueError("it names a run outside its folder")
        except (ValueError, KeyError, TypeError) as error:
            raise FolderError(f"{folder / NAME} is damaged ({error}). Choose another --out.") from None
        return ledger

    def write(self, folder: Path) -> None:
        files.write_json(folder / NAME, asdict(self))

    @property
    def runs(self) -> list[str]:
        return [*(trial.name for trial in self.trials), *self.repeats, BEST]

    @property
    def sign(self) -> int:
        return direction_of(self.metric)

    @property
    def best(self) -> Trial | None:
        finished = [trial for trial in self.trials if trial.state == "finished"]
        return max(finished, key=lambda trial: self.sign * (trial.score or 0), default=None)
