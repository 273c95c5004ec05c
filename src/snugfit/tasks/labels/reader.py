"""A row for classification, multi-label or regression: its texts and its target."""

import re
from functools import lru_cache
from typing import Any

from snugfit.data.checks.findings import BadRow, Notes
from snugfit.data.schema import Schema, label_cells
from snugfit.data.table import Cell, Row, Table, Unlabelled, as_number, as_text
from snugfit.errors import did_you_mean, listing

_ROW_ENDS = re.compile(r"[,;|\t]([^,;|\t\n]*)\n|\n([^,;|\t\n]*)[,;|\t]")
_clean = lru_cache(maxsize=4096)(label_cells.clean)


class LabelReader:
    def __init__(self, table: Table, schema: Schema, notes: Notes) -> None:
        self.table = table
        self.schema = schema
        self.notes = notes
        self.form = schema.spec.label_form
        self.texts = [table.require(column, "--text") for column in schema.text_columns]
        self.columns = [table.require(column, "--label") for column in schema.label_columns]
        places = {label: place for place, label in enumerate(schema.labels)}
        self.places = places | {alias: places[label] for alias, label in schema.aliases.items()}

    def read(self, row: Row) -> tuple[tuple[str, ...], Any]:
        number, cells = row
        texts = tuple([as_text(cells[column]) for column in self.texts])
        target = self._target(cells, number)
        if self.form == "classes" and not any(target):
            self.notes.add(number, "no-label")
        if self.table.quoted and "\n" in (text := " ".join(texts)) and self._holds_rows(text):
            self.notes.add(number, "merged-rows")
        return texts, target

    def _holds_rows(self, text: str) -> bool:
        """Two stray quotes make valid CSV, with all the rows between them in one cell."""
        return any((end or start).strip() in self.places for end, start in _ROW_ENDS.findall(text))

    def _target(self, cells: dict[str, Cell], number: int) -> Any:
        if self.form == "class":
            return self._place(self._filled(cells, self.columns[0], number), number)
        if self.form == "classes" and len(self.columns) == 1:
            marked = [False] * len(self.schema.labels)
            for name in label_cells.split(cells[self.columns[0]], self.schema.separator):
                marked[self._place(name, number)] = True
            return marked
        if self.form == "classes" and (flags := label_cells.plain_bits([*map(cells.get, self.columns)])):
            return flags
        values = [self._filled(cells, column, number) for column in self.columns]
        parse, kind = (as_number, "a number") if self.form != "classes" else (label_cells.bit, "0 or 1")
        parsed = [parse(value) for value in values]
        if None in parsed:
            raise BadRow(
                f"{self.table.where(number)}: the label {values[parsed.index(None)]!r} is not {kind}, which "
                f"{self.schema.task} needs. Correct the cell, or choose the task and column with --task and --label.",
                "bad-label",
            )
        return parsed

    def _filled(self, cells: dict[str, Cell], column: str, number: int) -> str:
        if isinstance(cells[column], Unlabelled):
            raise BadRow("", "unlabelled")
        if not (label := _clean(as_text(cells[column]))):
            raise BadRow(
                f"{self.table.where(number)}: the label in column {column!r} is empty or NaN. "
                "Fill it in, or remove the row.",
                "missing-label",
            )
        return label

    def _place(self, label: str, number: int) -> int:
        if label not in self.places:
            known = self.schema.labels
            raise BadRow(
                f"{self.table.where(number)}: the label {label!r} is not one that the model is trained on "
                f"({listing(known)}).{'' if self.notes.has('unknown-label') else did_you_mean(label, known)} "
                "Correct it, remove the row, or add rows with this label to the training data.",
                "unknown-label",
            )
        return self.places[label]
