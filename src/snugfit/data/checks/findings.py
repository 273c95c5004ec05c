"""What is wrong with a table, or worth knowing of it, and in which rows."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from snugfit.data.table import Origin
from snugfit.errors import DataError
from snugfit.utils.messages import handled_by

log = logging.getLogger(__name__)
LEVELS = ("error", "warning", "note")
MOST_LINES = 1000
_WARNINGS = {
    "empty-text": "rows with no text, which are kept",
    "moved-span": "rows with offsets that miss the span's text, so the span is moved to the nearest match",
    "overlapping-spans": "rows with overlapping spans, of which only the longest is used",
    "span-inside-word": "rows with a span that starts or ends inside a word, which may be off by a character",
    "empty-answer": "rows with an empty answer, which are treated as unanswerable",
    "not-accepted": "rows that the annotator rejected, skipped or has not reached, which are left out",
    "unlabelled": "rows whose class is -1 (unlabelled), which are left out",
    "skipped-rows": "rows that cannot be used, which are left out",
    "spilled-cells": "rows with more cells than the header (extra cells are ignored; put their text in quotes)",
    "repeated-header": "rows that repeat the header, which are left out",
    "contradictory-documents": "rows with a document that is both positive and negative, which counts as positive",
    "query-as-positive": "rows with a positive that is the query itself, which teaches little",
    "equal-answers": "pairs whose two answers are equal, which teach nothing",
    "blank-chosen": "rows whose preferred answer is blank, which teach the model to say nothing",
    "merged-rows": "cells that seem to contain other rows, probably because of a stray quote",
}
_NOTES = {"no-label": "rows to which no label applies", "blank-rejected": "rows whose rejected answer is blank"}


class BadRow(DataError):
    """A row that cannot be trained on. `kind` is that of its finding."""

    def __init__(self, message: str, kind: str = "bad-row") -> None:
        super().__init__(message)
        self.kind = kind


def is_left_out(error: DataError) -> bool:
    """Whether the file itself says that the row is not for use."""
    return getattr(error, "kind", "") == "unlabelled"


@dataclass(frozen=True)
class Finding:
    """One thing that `check` noticed in the data.

    Attributes:
        kind: A short name for the kind of problem.
        level: `error`, which stops training, `warning` or `note`.
        message: What was found, and how to fix it.
        file: The file that it was found in.
        count: The number of rows affected.
        lines: The line or row numbers of the first 1,000 of them.

    Example:
        ```python
        import snugfit

        for finding in snugfit.check("support.csv", test="support.csv").findings:
            print(finding.level, finding.count, finding.message)
        ```
    """

    kind: str
    level: str
    message: str
    file: str = ""
    count: int = 0
    lines: list[int] = field(default_factory=list)

    @classmethod
    def at(cls, kind: str, level: str, message: str, origin: Origin, numbers: Sequence[int], count: int) -> "Finding":
        lines = [origin.place(int(number))[1] for number in numbers[:MOST_LINES]]
        return cls(kind, level, message, origin.name, int(count), lines)


def report(findings: Iterable[Finding]) -> None:
    """Raise the first error, or else log them all."""
    for finding in sorted(findings, key=lambda finding: LEVELS.index(finding.level)):
        if finding.level == "error":
            raise DataError(finding.message)
        level = logging.WARNING if finding.level == "warning" else logging.INFO
        log.log(level, finding.message, extra={"finding": finding})


def warn(kind: str, count: int, message: str) -> None:
    """Of so many rows, in any of a run's files."""
    report([Finding(kind, "warning", message, count=int(count))])


class _Gatherer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.findings: list[Finding] = []

    def emit(self, record: logging.LogRecord) -> None:
        level = "warning" if record.levelno >= logging.WARNING else "note"
        finding = getattr(record, "finding", None) or Finding("reading", level, record.getMessage())
        if finding not in self.findings:
            self.findings.append(finding)


@contextmanager
def gathering() -> Iterator[list[Finding]]:
    """Inside, what the readers log becomes findings. If they fail it is logged after all, as it may explain why."""
    gatherer = _Gatherer()
    try:
        with handled_by(gatherer, "snugfit.data"):
            yield gatherer.findings
    except DataError:
        report(gatherer.findings)
        raise


@dataclass
class _Pile:
    detail: str
    count: int = 0
    numbers: list[int] = field(default_factory=list)


class Notes:
    """Gathers what is seen in single rows. If `strict`, the first bad row raises."""

    def __init__(self, origin: Origin, *, strict: bool = False) -> None:
        self.origin = origin
        self.strict = strict
        self._piles: dict[str, _Pile] = {}

    def add(self, number: int, kind: str, detail: str = "") -> None:
        """The first row's `detail` stands as the example."""
        pile = self._piles.get(kind) or self._piles.setdefault(kind, _Pile(detail))
        if pile.numbers[-1:] != [number]:
            pile.count += 1
            pile.numbers[MOST_LINES - 1 :] = [number]

    def at(self, number: int) -> Callable[[str, str], None]:
        return partial(self.add, number)

    def has(self, kind: str) -> bool:
        return kind in self._piles

    def refuse(self, number: int, error: DataError) -> None:
        if self.strict and not is_left_out(error):
            raise error
        self.add(number, getattr(error, "kind", "bad-row"), str(error))

    def findings(self, most_listed: int = 6) -> list[Finding]:
        return [self._finding(kind, pile, most_listed) for kind, pile in self._piles.items()]

    def _finding(self, kind: str, pile: _Pile, most_listed: int) -> Finding:
        places = self.origin.listing(pile.numbers, pile.count, most_listed)
        if text := _WARNINGS.get(kind) or _NOTES.get(kind):
            level = "warning" if kind in _WARNINGS else "note"
            example = f" The first is {pile.detail.removesuffix('.')}." if pile.detail else ""
            message = f"{self.origin.name}: {text}: {pile.count:,} ({places}).{example}"
        else:
            level = "error"
            message = pile.detail + (f" There are {pile.count:,} such rows: {places}." if pile.count > 1 else "")
        return Finding.at(kind, level, message, self.origin, pile.numbers, pile.count)
