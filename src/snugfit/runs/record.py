"""run.json: what a run is. Every checkpoint holds a copy. docs/reference/run-folder.md describes the format."""

import base64
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.config import Execution, Recipe
from snugfit.errors import FolderError
from snugfit.utils import rng as keys

FORMAT = 9
LEVELS = ("identical", "equivalent", "statistical")


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("snugfit", "torch", "transformers", "tokenizers", "safetensors", "peft"):
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            versions[name] = "unknown"
    return versions


def check_format(stored: dict[str, Any], name: object) -> None:
    if stored["format_version"] > FORMAT:
        raise FolderError(
            f"{name} has format {stored['format_version']}, and this snugfit reads up to {FORMAT}. Upgrade snugfit."
        )


@dataclass(kw_only=True)
class Record:
    format_version: int = FORMAT
    status: str = "running"
    recipe: Recipe
    execution: Execution
    level: str = "identical"
    schema: dict[str, Any] | None = None
    data: dict[str, dict[str, Any] | None]
    files: dict[str, str] = field(default_factory=dict)
    first_step: int = 0
    steps: int
    speedups: list[str] = field(default_factory=list)
    base_checksum: int | None = None
    base_commit: str | None = None
    plan: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)
    key_versions: dict[str, int] = field(default_factory=lambda: dict(keys.VERSIONS))
    versions: dict[str, str] = field(default_factory=library_versions)
    machine: str = ""
    oom_kills: dict[str, int] = field(default_factory=dict)
    held_out: str = ""
    before: dict[str, dict[str, float]] = field(default_factory=dict)
    replaced: dict[str, Any] = field(default_factory=dict)
    tracked_as: dict[str, str] = field(default_factory=dict)
    teacher_checksum: str | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any], name: object) -> "Record":
        """Older formats only lack fields, whose defaults are what they meant; but for those given here."""
        check_format(stored, name)
        earlier = {"eval_cap": 0, "calibrate": False, "base_precision": "fp32", "data_version": 1}
        earlier |= {"few_shot": False, "fit_head": False}
        recipe = Recipe(**earlier | stored["recipe"])
        return cls(
            **{**stored, "format_version": FORMAT, "recipe": recipe, "execution": Execution(**stored["execution"])}
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def lower_level(self, level: str) -> None:
        self.level = max(self.level, level, key=LEVELS.index)


def pack_rows(rows: NDArray[np.int64]) -> str:
    """Row numbers as a bit for each row, in base64."""
    return base64.b64encode(np.packbits(np.bincount(rows).astype(bool)).tobytes()).decode()


def unpack_rows(packed: str) -> NDArray[np.int64]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(base64.b64decode(packed), np.uint8)))
