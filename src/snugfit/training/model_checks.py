"""What `train` says of a run before it reads any weights, as findings for `check`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from snugfit.config import Execution, Recipe
from snugfit.config.given import UserSettings
from snugfit.data.checks.describe import spread_of
from snugfit.data.checks.findings import Finding
from snugfit.data.load import LoadedData
from snugfit.errors import DataError
from snugfit.training.run_spec import checked_task
from snugfit.training.splits import check_labels, split_data
from snugfit.training.start import RunStart
from snugfit.training.validation import check_recipe
from snugfit.utils.messages import handled_by

_LOGGERS = ("snugfit.data", "snugfit.models", "snugfit.tasks", "snugfit.training")


def check_with_model(found: LoadedData, given: UserSettings) -> tuple[list[Finding], dict[str, int], dict[str, Any]]:
    """The findings; and, unless one stops the encoding, the spread of the tokens and the other fields of `Check`."""
    scan, recipe = found.training, Recipe(**given.recipe)
    check_recipe(recipe, scan.schema.task)
    if found.evaluation and not found.evaluation.size:
        found = replace(found, evaluation=None)
    with _gathering() as findings:
        try:
            splits = split_data(replace(found, test=None), RunStart(recipe, Execution()))
            check_labels(splits)
            task = checked_task(given, splits)
        except DataError as error:
            return [*findings, Finding("setup", "error", str(error), scan.origin.name)], {}, {}
        example = task.preview().example(scan)
    lengths = task.lengths[: scan.size, 0] if task.owners is None else task.lengths[task.owners < scan.size, 0]
    truncated = max((finding.count for finding in findings if finding.kind == "truncated"), default=0) / splits.size
    fields = {"max_length": task.recipe.max_length, "truncated": truncated, "example": example}
    return findings, spread_of(lengths), fields


class _SetupGatherer(logging.Handler):
    """What is neither a finding nor a warning is shown as usual."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: list[Finding] = []

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "finding") and record.levelno < logging.WARNING:
            logging.getLogger("snugfit").handle(record)
            return
        finding = getattr(record, "finding", None) or Finding("setup", "warning", record.getMessage())
        if finding not in self.findings:
            self.findings.append(finding)


@contextmanager
def _gathering() -> Iterator[list[Finding]]:
    gatherer = _SetupGatherer()
    with ExitStack() as stack:
        for name in _LOGGERS:
            stack.enter_context(handled_by(gatherer, name))
        yield gatherer.findings
