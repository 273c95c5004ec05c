"""A row for extractive-qa: a question, a passage, and the answers that stand in it."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from snugfit.data.checks.findings import BadRow, Notes
from snugfit.data.schema import Schema
from snugfit.data.schema.label_cells import bit
from snugfit.data.schema.names import ANSWER_START_NAMES
from snugfit.data.table import Cell, Row, Table, as_list, as_structure, as_text, as_whole, to_text
from snugfit.data.words import nearest, trimmed

Answer = tuple[int, str]
"""Where it starts in the passage, and its text."""


def answers_of(cell: Cell, starts: Cell = "") -> list[tuple[int | None, str]] | None:
    """With the offsets that the table gives. None if the cell is empty, which an empty list is not."""
    if isinstance(cell, str) and not cell.strip():
        return None
    found: Any
    if isinstance(cell, list) or cell.lstrip().startswith(("{", "[{")):
        found = _listed(as_structure(cell))
    else:
        found = as_list(cell) if cell.lstrip().startswith(("['", '["', "[]")) else None
        found = [str(cell)] if found is None else found
    places = as_list(starts) or [as_text(starts)]
    pairs: list[tuple[Any, Any]] = []
    for one, place in zip_longest(found, places[: len(found)]):
        if isinstance(one, Mapping):
            own = next((one[key] for key in ANSWER_START_NAMES if key in one), None)
            pairs += zip_longest(_listed(own), _listed(one.get("text", one.get("answer"))))
        else:
            pairs.append((place, one))
    return [(as_whole(place), to_text(text)) for place, text in pairs if to_text(text).strip()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class AnswerReader:
    def __init__(self, table: Table, schema: Schema, notes: Notes) -> None:
        self.table = table
        self.notes = notes
        self.texts = [table.require(column, "--text") for column in schema.text_columns]
        self.label = table.require(schema.label_columns[0], "--label")
        self.starts = next(filter(None, map(table.column, ANSWER_START_NAMES)), "")

    def read(self, row: Row) -> tuple[tuple[str, str], list[Answer]]:
        """The first answer is trained on. The others are only references, and need not stand in the passage."""
        number, cells = row
        question, passage = (as_text(cells[column]) for column in self.texts)
        given = answers_of(cells[self.label], cells.get(self.starts, ""))
        if "is_impossible" in cells and bit(cells["is_impossible"]):
            given = []
        elif given is None and self.table.unit == "question":
            raise BadRow(
                f"{self.table.where(number)}: the answer is missing. Give one, or set is_impossible.", "missing-label"
            )
        elif given is None:
            self.notes.add(number, "empty-answer")
        answers = [(self._start(passage, start, text, number), text) for start, text in given or ()]
        if answers and answers[0][0] < 0:
            raise BadRow(
                f"{self.table.where(number)}: the answer {answers[0][1][:60]!r} does not appear in its passage. Copy "
                "it exactly from the passage; for free-form answers, give --task seq2seq.",
                "missed-span",
            )
        return (question, passage), [(start, text.strip()) for start, text in answers]

    def _start(self, passage: str, start: int | None, text: str, number: int) -> int:
        if start is not None and start >= 0 and passage.startswith(text, start):
            return trimmed(passage, start, start + len(text))[0]
        found = nearest(passage, text.strip(), start or 0)
        if found is not None and start is not None:
            self.notes.add(number, "moved-span", f"{text[:60]!r}, at {found} and not {start}")
        return -1 if found is None else found
