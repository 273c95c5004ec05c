"""A table's rows as texts and targets, read by a schema."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.config.settings import LANGUAGE_TASKS
from snugfit.data import labels
from snugfit.data.pairs import PairReader
from snugfit.data.schema import Schema
from snugfit.data.table import Cell, Row, Table, as_number, as_text
from snugfit.errors import DataError, did_you_mean, listing

log = logging.getLogger(__name__)
Texts = list[tuple[str, ...]]
CHUNK = 2048


@dataclass(frozen=True)
class Examples:
    """Targets are class numbers, a row of booleans for multi-label, or a row of numbers for regression.

    In a language task a row has one text, its target is a tuple of references, and `places` says where it is.
    """

    texts: Texts
    targets: NDArray[Any]
    places: Sequence[str] = ()

    @classmethod
    def joined(cls, parts: Iterable["Examples"]) -> "Examples":
        parts = list(parts)
        texts, places = [row for part in parts for row in part.texts], [at for part in parts for at in part.places]
        return cls(texts, np.concatenate([part.targets for part in parts]), places)

    def take(self, rows: NDArray[np.int64]) -> "Examples":
        places = [self.places[row] for row in rows] if self.places else ()
        return Examples([self.texts[row] for row in rows], self.targets[rows], places)

    def fingerprint(self, schema: Schema) -> dict[str, Any]:
        """Depends on the content alone, so a file that is renamed or saved another way keeps it."""
        digest = hashlib.sha256(json.dumps(schema.labels).encode())
        for texts, target in zip(self.texts, self.targets.tolist(), strict=True):
            digest.update(json.dumps([texts, target]).encode())
        return {"rows": len(self.texts), "sha256": digest.hexdigest()}


def chunks(table: Table) -> Iterator[list[Row]]:
    rows = table.scan()
    while chunk := list(islice(rows, CHUNK)):
        yield chunk


def texts_of(rows: Sequence[Row], columns: Sequence[str]) -> Texts:
    return [tuple(as_text(cells[column]) for column in columns) for _, cells in rows]


def read_examples(table: Table, schema: Schema) -> Examples:
    return Examples.joined(stream_examples(table, schema))


def stream_examples(table: Table, schema: Schema) -> Iterator[Examples]:
    return _written(table, schema) if schema.task in LANGUAGE_TASKS else _labelled(table, schema)


def _written(table: Table, schema: Schema) -> Iterator[Examples]:
    reader, blank = PairReader(table, schema), 0
    for rows in chunks(table):
        pairs = [reader.pair(row) for row in rows]
        blank += sum(not text.strip() for text, _ in pairs)
        targets = np.fromiter((references for _, references in pairs), object, len(pairs))
        yield Examples([(text,) for text, _ in pairs], targets, [table.where(number) for number, _ in rows])
    if blank and schema.label_columns:
        log.warning(f"{table.name}: rows with no text are kept: {blank:,}.")


def _labelled(table: Table, schema: Schema) -> Iterator[Examples]:
    text_columns = [table.require(column, "--text") for column in schema.text_columns]
    reader = _Targets(schema, [table.require(column, "--label") for column in schema.label_columns])
    blank: list[int] = []
    unlabelled = 0
    for rows in chunks(table):
        texts = texts_of(rows, text_columns)
        blank += [number for (number, _), parts in zip(rows, texts, strict=True) if not "".join(parts).strip()]
        targets = np.array([reader.read(cells, table.where(number)) for number, cells in rows])
        unlabelled += int((~targets.any(1)).sum()) if schema.task == "multi-label" else 0
        yield Examples(texts, targets)
    if blank:
        log.warning(f"{table.name}: rows with no text are kept: {len(blank):,} ({table.unit} {listing(blank)}).")
    if unlabelled:
        log.info(f"{table.name}: rows to which no label applies: {unlabelled:,}.")


class _Targets:
    def __init__(self, schema: Schema, columns: Sequence[str]) -> None:
        self.schema = schema
        self.columns = columns
        places = {label: place for place, label in enumerate(schema.labels)}
        self.places = places | {alias: places[label] for alias, label in schema.aliases.items()}

    def read(self, cells: dict[str, Cell], where: str) -> Any:
        if self.schema.task == "multi-label" and len(self.columns) == 1:
            marked = {self._place(name, where) for name in labels.split(cells[self.columns[0]], self.schema.separator)}
            return [place in marked for place in range(len(self.schema.labels))]
        values = [self._filled(cells, column, where) for column in self.columns]
        if self.schema.task == "classification":
            return self._place(values[0], where)
        parse, kind = (as_number, "a number") if self.schema.task == "regression" else (labels.bit, "0 or 1")
        parsed = [parse(value) for value in values]
        if None in parsed:
            raise DataError(
                f"{where}: the label {values[parsed.index(None)]!r} is not {kind}, which {self.schema.task} needs. "
                "Correct the cell, or choose the task and column with --task and --label."
            )
        return parsed

    def _filled(self, cells: dict[str, Cell], column: str, where: str) -> str:
        if not (label := labels.clean(as_text(cells[column]))):
            raise DataError(f"{where}: the label in column {column!r} is empty or NaN. Fill it in, or remove the row.")
        return label

    def _place(self, label: str, where: str) -> int:
        if label not in self.places:
            raise DataError(
                f"{where}: the label {label!r} is not one that the model is trained on "
                f"({listing(self.schema.labels)}).{did_you_mean(label, self.schema.labels)} "
                "Correct it, remove the row, or add rows with this label to the training data."
            )
        return self.places[label]
