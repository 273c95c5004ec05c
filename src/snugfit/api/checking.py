"""`snugfit.check`: what a table holds and what is wrong with it. Without a model it imports no torch."""

from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from typing import Any, Unpack

from snugfit.config import Recipe
from snugfit.config.given import UserSettings, with_config
from snugfit.config.typed import PreviewSettings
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
    """What `check` found in the data. Print it for a summary.

    Attributes:
        rows: The number of training rows, bad ones included.
        task: The task, given or inferred.
        text_columns: The columns that the model reads.
        label_columns: The columns that it learns to predict.
        labels: The number of rows with each label, or in tagging the number of entities of each type.
        lengths: The spread of text lengths in `characters` and `words`, or of the sizes of images or clips; and with a
            model in `tokens`.
        findings: A `Finding` for each problem, errors first.
        max_length: With a model, the most tokens that a row keeps.
        truncated: With a model, the share of rows that are truncated.
        example: With a model, one tokenized row. The tokens that count towards the loss are between ⟦ and ⟧.
        summary: The opening lines of the printed summary.

    Example:
        ```python
        import snugfit

        found = snugfit.check("support.csv")
        print(found.task, found.rows, found.labels)
        ```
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
        if self.max_length:
            lines.append(f"Tokens:  {self.truncated:.1%} of the rows are truncated at {self.max_length} tokens")
        if self.example is not None:
            lines.append(f"Example: {shortened(self.example, 1000)}")
        lines.append("")
        lines += [f"{finding.level.title()}: {finding.message}" for finding in self.findings] or ["No problems found."]
        return "\n".join(map(one_line, lines))


def check(
    data: Source = None, *, eval: Source = None, test: Source = None, config: str | PathLike[str] | None = None,
    **settings: Unpack[PreviewSettings],
) -> Check:  # fmt: skip
    """Read the data as `train` would, and report what it holds and what is wrong with it.

    Args:
        data: The training data, as in `train`.
        eval: Validation data, which is also checked for overlap with `data`.
        test: Test data, checked in the same way.
        config: A YAML, JSON or TOML file of settings. Arguments override it.
        **settings: Any field of `Recipe` or `Execution`. With `model`, the rows are also tokenized, to show their
            lengths and how many are truncated. Without it, torch is not imported.

    Returns:
        A `Check`. Print it for a summary. Bad rows are among its `findings`, and raise nothing.

    Raises:
        DataError: A file cannot be read.

    Example:
        ```python
        import snugfit

        print(snugfit.check("support.csv", test="support-test.csv"))
        ```
    """
    arguments = with_config(config, {"data": data, "eval": eval, "test": test, "out": None, **settings})
    data, eval, test, _ = (arguments.pop(name) for name in ("data", "eval", "test", "out"))
    given = UserSettings.of(arguments)
    recipe = Recipe(**given.recipe)

    @cache
    def source() -> Any:
        from snugfit.models.source import ModelSource

        return ModelSource.open(str(recipe.model))

    with showing_messages(quiet=False):
        most = _STREAM_ROWS if recipe.max_steps else None
        found = load_data(data, eval, test, recipe, lambda: source().outline if recipe.model else Outline(), most)
        scan, schema = found.training, found.training.schema
        sizes = zip(schema.spec.size_units, scan.arrays["sizes"].T if scan.size else (), strict=False)
        lengths, tokenized = {unit: spread_of(column) for unit, column in sizes}, dict[str, Any]()
        findings = list(found.findings)
        if recipe.model and scan.size:
            from snugfit.training.model_checks import check_with_model

            further, spread, tokenized = check_with_model(found, given)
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
