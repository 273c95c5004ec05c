"""What reading a table needs to know of the model, which may need no model to be opened."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outline:
    """What the choice of task needs to know of the model. The defaults are for a model that the user left open.

    `labels` are those of a trained classifier.
    """

    form: str | None = None
    summary_prefix: str = "summarize: "
    labels: tuple[str, ...] = ()

    @property
    def writes(self) -> bool:
        return self.form in ("decoder", "encoder-decoder")
