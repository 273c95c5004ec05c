"""What a run's folder holds for a report, whether or not the run has finished."""

import json
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.metrics import Array
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import Record
from snugfit.runs.steps import StepFile

SPLIT_NAMES = {"test": "test", "eval": "validation"}


def show_score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"


_SHOWN = ("step", "loss", "eval", "stats")


@dataclass(frozen=True)
class StoredRun:
    """`metrics` and `details` are empty until the run has finished. `memory` has the bytes in use after each step."""

    name: str
    path: Path
    record: Record
    metrics: dict[str, dict[str, float]]
    details: dict[str, Any]
    log: list[dict[str, Any]]
    memory: Array

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "StoredRun":
        folder = RunFolder(path)
        record = folder.require_record("Give the folder that snugfit train wrote.")
        lines = []
        # The last line may be half written.
        with suppress(OSError, ValueError), (folder.path / "log.jsonl").open("rb") as file:
            for line in file:
                lines.append({key: value for key, value in json.loads(line).items() if key in _SHOWN})
        is_done = record.status == "finished"
        memory = StepFile(folder.path).read()[: len(lines), 0]
        metrics, details = (folder.metrics(), folder.details()) if is_done else ({}, {})
        details = {name: value for name, value in details.items() if name in metrics or name not in ("eval", "test")}
        return cls(folder.path.resolve().name, folder.path.resolve(), record, metrics, details, lines, memory)

    @property
    def task(self) -> str:
        return self.record.recipe.task or "module"

    @property
    def split(self) -> str | None:
        """The one whose scores are the most honest."""
        return next((name for name in ("test", "eval") if name in self.metrics), None)

    @property
    def scores(self) -> dict[str, float]:
        """Those of the `split`."""
        return self.metrics.get(self.split or "", {})

    @property
    def scored(self) -> dict[str, Any]:
        """The details of the `split`."""
        return self.details.get(self.split or "", {})

    @property
    def metric(self) -> str:
        """The one that chose the weights, if the final scores have it."""
        scores, chosen = self.scores, str(self.record.recipe.metric)
        return chosen if chosen in scores or not scores else next(iter(scores))

    def training_loss(self, stat: str | None = None) -> tuple[Array, Array]:
        """Steps and losses, or one of the steps' `stats`, as the means of at most 150 stretches."""
        points = np.array([(line["step"], line["stats"][stat] if stat else line["loss"]) for line in self.log])
        points = points.reshape(-1, 2)
        parts = np.array_split(points, min(150, len(points))) if len(points) else []
        steps, losses = np.array([part.mean(0) for part in parts]).reshape(-1, 2).T
        return steps, losses

    def evaluations(self, name: str) -> tuple[Array, Array]:
        found = [(line["step"], line["eval"][name]) for line in self.log if name in line.get("eval", ())]
        steps, scores = np.array(found, float).reshape(-1, 2).T
        return steps, scores
