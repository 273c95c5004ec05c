"""What a table means: its task, its columns and its labels."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from snugfit.tasks.registry import spec_of

if TYPE_CHECKING:
    from snugfit.tasks.spec import TaskSpec


@dataclass(frozen=True)
class Schema:
    """`labels` are the model's outputs in order. `aliases` maps a label's number in the file to its name.

    In a language task there are no labels, and each label column holds references. `prompt` is the template for what
    the model is given, and `kind` decides the scores: see `text_metrics.NAMES`. In tagging, `kind` is the table's
    form: `spans`, or one of `tags.scheme_of`.
    """

    task: str
    text_columns: tuple[str, ...]
    label_columns: tuple[str, ...]
    labels: tuple[str, ...]
    aliases: dict[str, str] = field(default_factory=dict)
    separator: str | None = None
    prompt: str | None = None
    kind: str | None = None

    @property
    def spec(self) -> "TaskSpec":
        return spec_of(self.task)

    @property
    def has_answers(self) -> bool:
        """Plain text has none."""
        return bool(self.labels or self.label_columns or self.kind)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        values: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}
        return cls(**values)
