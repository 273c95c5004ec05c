"""`snugfit.check`: what a table holds and what is wrong with it. Without a model it imports no torch."""

from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from typing import Any

from snugfit.config import Recipe
from snugfit.config.given import UserSettings, with_config
from snugfit.data.checks.describe import describe, spread_of
from snugfit.data.checks.findings import LEVELS, Finding
from snugfit.data.formats.sources import Source
from snugfit.data.load import load_data
from snugfit.data.schema.outline import Outline
from snugfit.errors import shortened
from snugfit.utils.messages import showing_messages
from snugfit.utils.terminal import one_line

_STREAM_ROWS = 10_000


@dataclass(frozen=True)
class Check:
    """`labels` counts each label's rows, or in tagging each type's entities.

    `lengths` has the spread of the texts in `characters` and `words`. With a model, `tokens` is among them,
    `truncated` is the share of rows that lose some, and `example` is a row with its trained tokens between ⟦ and ⟧.
    """

    rows: int
    task: str
    text_columns: list[str]
    label_columns: list[str]
    labels: dict[str, int]
    lengths: dict[str, dict[str, int]]
    findings: list[Finding]
    max_length: int | None = None
    truncated: float | None = None
    example: str | None = None
    summary: list[str] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        lines = list(self.summary)
        for unit, spread in self.lengths.items():
            lines.append(f"Length:  {unit}: " + ", ".join(f"{name} {size:,}" for name, size in spread.items()))
        if self.example is not None:
            lines.append(f"Cut:     {self.truncated:.1%} of the rows are truncated at {self.max_length} tokens")
            lines.append(f"Example: {shortened(self.example, 1000)}")
        lines.append("")
        lines += [f"{finding.level.title()}: {finding.message}" for finding in self.findings] or ["Nothing is wrong."]
        return "\n".join(map(one_line, lines))


def check(
    data: Source = None, *, eval: Source = None, test: Source = None, config: str | PathLike[str] | None = None,
    **settings: Any,
) -> Check:  # fmt: skip
    """Read the data as `train` would with the same arguments. Bad rows are findings; an unreadable file raises."""
    settings = with_config(config, {"data": data, "eval": eval, "test": test, "out": None, **settings})
    data, eval, test, _ = (settings.pop(name) for name in ("data", "eval", "test", "out"))
    given = UserSettings.of(settings)
    recipe = Recipe(**given.recipe)

    @cache
    def source() -> Any:
        from snugfit.models.source import ModelSource

        return ModelSource.open(str(recipe.model))

    with showing_messages(quiet=False):
        most = _STREAM_ROWS if recipe.max_steps else None
        found = load_data(data, eval, test, recipe, lambda: source().outline if recipe.model else Outline(), most)
        scan, schema = found.training, found.training.schema
        sizes = zip(("characters", "words"), scan.arrays["sizes"].T if scan.size else (), strict=False)
        lengths, tokenized = {unit: spread_of(column) for unit, column in sizes}, dict[str, Any]()
        findings = list(found.findings)
        if recipe.model and scan.size:
            from snugfit.training.model_checks import check_with_model

            further, spread, tokenized = check_with_model(found, recipe, given.own_metric)
            findings += further
            lengths |= {"tokens": spread} if spread else {}
    rows = scan.size + scan.bad_rows
    return Check(
        rows=rows,
        task=schema.task,
        text_columns=list(schema.text_columns),
        label_columns=list(schema.label_columns),
        labels=scan.counts,
        lengths=lengths,
        findings=sorted(findings, key=lambda finding: LEVELS.index(finding.level)),
        summary=[f"Data:    {scan.origin.name}; {rows:,} rows", *describe(scan, most_labels=100)],
        **tokenized,
    )
