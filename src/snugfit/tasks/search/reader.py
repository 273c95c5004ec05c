"""A row for an embedding model or a reranker. By the schema's kind, its target is a `Judged`, a score or a class."""

from collections.abc import Mapping
from typing import Any

from snugfit.data.checks.findings import BadRow, Notes
from snugfit.data.formats.retrieval import GRADES, document_text
from snugfit.data.hashes import normalised
from snugfit.data.schema import Schema, label_cells
from snugfit.data.table import Cell, Nested, Row, Table, Unlabelled, as_structure, as_text
from snugfit.tasks.search.schema import RETRIEVAL, SCORES, score_of

Judged = tuple[list[str], list[str], list[float]]
"""A query's positives, its negatives, and each positive's grade."""


class SearchReader:
    def __init__(self, table: Table, schema: Schema, notes: Notes) -> None:
        self.table = table
        self.kind = schema.kind
        self.notes = notes
        self.columns = [table.require(column, "--text") for column in schema.text_columns]
        self.columns += [table.require(column, "--label") for column in schema.label_columns]

    def read(self, row: Row) -> tuple[tuple[str, ...], Any]:
        number, cells = row
        if self.kind == RETRIEVAL:
            return self._judged(row)
        *texts, target = (cells[column] for column in self.columns)
        if isinstance(target, Unlabelled):
            raise BadRow("", "unlabelled")
        if not (label := label_cells.clean(as_text(target))):
            raise self._empty(number, "label", self.columns[-1], "missing-label")
        if self.kind == SCORES and score_of(label) is None:
            raise BadRow(f"{self.table.where(number)}: the score {label!r} is not a number. Correct it.", "bad-label")
        return tuple(map(as_text, texts)), float(score_of(label) or 0) if self.kind == SCORES else label

    def _judged(self, row: Row) -> tuple[tuple[str], Judged]:
        (number, cells), (asked, relevant, *others) = row, self.columns
        query, given = as_text(cells[asked]), documents_in(cells[relevant])
        grades = [*map(float, cells[GRADES])] if self.table.corpus and GRADES in cells else [1.0] * len(given)
        positives = {
            normalised(text): (text, grade) for text, grade in zip(given, grades, strict=False) if text.strip()
        }
        if not query.strip():
            raise self._empty(number, "query", asked, "empty-query")
        if not positives:
            raise self._empty(number, "positive", relevant, "missing-label")
        negatives = {normalised(text): text for name in others for text in documents_in(cells[name]) if text.strip()}
        if positives.keys() & negatives.keys():
            self.notes.add(number, "contradictory-documents")
        if normalised(query) in positives:
            self.notes.add(number, "query-as-positive")
        kept = [text for key, text in negatives.items() if key not in positives]
        return (query,), ([text for text, _ in positives.values()], kept, [grade for _, grade in positives.values()])

    def _empty(self, number: int, what: str, column: str, kind: str) -> BadRow:
        where = self.table.where(number)
        return BadRow(f"{where}: the {what} in column {column!r} is empty. Fill it in, or remove the row.", kind)


def documents_in(cell: Cell) -> list[str]:
    """One, or a list of them, also as a CSV file spells a list."""
    if isinstance(cell, list | Nested):
        return [document_text(one.value if isinstance(one, Nested) else one) for one in _as_list(cell)]
    listed = as_structure(cell) if cell.lstrip().startswith("[") else None
    if isinstance(listed, list) and all(isinstance(one, str | Mapping) for one in listed):
        return [*map(document_text, listed)]
    return [cell]


def _as_list(cell: Cell) -> list[str]:
    return cell if isinstance(cell, list) else [cell]
