"""One way to read a table, and how much speaks for it."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from snugfit.data.schema import Schema


class Evidence(IntEnum):
    """It rests only on the columns that the reading uses."""

    NONE = 0
    """The reading only explains why the table is refused."""
    WEAK = 1
    """It is possible, but the target's name or its values speak against it."""
    VALUES = 2
    TARGET_NAME = 3
    """A usual name for what a model writes, such as `answer`."""
    LABEL_NAME = 4
    """A usual name for labels, such as `category`, over values that are labels."""
    LAYOUT = 5
    """Conversations, spans, tags, or the columns of a well-known format."""
    LABEL = 6
    """The column is called `label`."""
    SETTING = 7
    """A setting was given that only this task takes."""


@dataclass(frozen=True)
class Reading:
    """`schema` is called only for the one that is chosen. It may read the whole table, or raise `DataError`.

    `is_structured` says that the target's cells have this task's own form, so that they are no plain labels.
    """

    task: str
    targets: tuple[str, ...]
    evidence: Evidence
    schema: Callable[[], Schema]
    is_structured: bool = False

    @classmethod
    def of(cls, schema: Schema, evidence: Evidence) -> "Reading":
        return cls(schema.task, schema.label_columns, evidence, lambda: schema)

    @property
    def flags(self) -> str:
        """Those that pick it."""
        return shlex.join(["--task", self.task, *(word for name in self.targets for word in ("--label", name))])
