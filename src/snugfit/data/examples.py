"""A table's rows as texts and targets, read by a schema."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.data.checks.findings import Notes, report
from snugfit.data.schema import Schema
from snugfit.data.table import Origin, Row, Table, as_text, in_chunks
from snugfit.errors import DataError

Texts = list[tuple[str, ...]]


@dataclass(frozen=True)
class Examples:
    """`numbers` say where each row is in `origin`. A row's target is, by task:

    a class number; a row of booleans; a row of numbers; its references; `entities.Tagged`; its `answers.Answer`s; or
    its judged documents. If they `are_documents`, they are no rows but part of the table's corpus.
    """

    texts: Texts
    targets: NDArray[Any]
    numbers: Sequence[int] = ()
    origin: Origin | None = None
    are_documents: bool = False

    @classmethod
    def of(cls, pairs: Sequence[tuple[tuple[str, ...], Any]]) -> "Examples":
        """From each row's texts and a target that is no number."""
        return cls([texts for texts, _ in pairs], objects([target for _, target in pairs]))

    @property
    def places(self) -> list[str]:
        return [self.origin.where(number) for number in self.numbers] if self.origin else ["a row"] * len(self.texts)

    def first(self, count: int) -> "Examples":
        return self._part(slice(count))

    def split(self, characters: int) -> Iterator["Examples"]:
        """Into equal numbers of rows, with about so many characters each."""
        parts = 1 + sum(len(text) for row in self.texts for text in row) // characters
        size = -(-len(self.texts) // parts)
        return (self._part(slice(start, start + size)) for start in range(0, len(self.texts), size or 1))

    def _part(self, rows: slice) -> "Examples":
        return Examples(self.texts[rows], self.targets[rows], self.numbers[rows], self.origin)

    def fingerprint(self, schema: Schema) -> dict[str, Any]:
        fingerprint = Fingerprint(schema)
        fingerprint.add(self)
        return fingerprint.to_json()


class Fingerprint:
    """Depends on the content alone, so a file that is renamed or saved another way keeps it."""

    def __init__(self, schema: Schema) -> None:
        self._digest = hashlib.sha256(json.dumps(schema.labels).encode())
        self._rows, self._spec = 0, schema.spec

    def add(self, examples: Examples) -> tuple[list[str], list[str]]:
        """Return each row's texts and target as JSON."""
        texts, targets = _texts_as_json(examples.texts), _targets_as_json(examples.targets)
        contents = _texts_as_json(self._spec.contents(examples.texts)) if self._spec.medium else texts
        self._digest.update("".join(map("[{}, {}]".format, contents, targets)).encode())
        self._rows += len(texts)
        return texts, targets

    def to_json(self) -> dict[str, Any]:
        return {"rows": self._rows, "sha256": self._digest.hexdigest()}


def _texts_as_json(texts: Texts) -> list[str]:
    """`json.dumps` of each row, without the encoder that it makes for every call."""
    if {*map(len, texts)} == {1}:
        return [f"[{encode_basestring_ascii(text)}]" for (text,) in texts]
    return [f"[{', '.join(map(encode_basestring_ascii, row))}]" for row in texts]


def _targets_as_json(targets: NDArray[Any]) -> list[str]:
    """`json.dumps` of each row. Numbers hold no separator, so they are written in one call and cut apart."""
    if targets.dtype.kind not in "biuf" or targets.ndim > 2 or not targets.size:
        return [*map(json.dumps, targets.tolist())]
    text = json.dumps(targets.tolist())[1:-1]
    return text.split(", ") if targets.ndim == 1 else text.replace("], [", "]\n[").split("\n")


def objects(items: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(items, object, len(items))


def chunks(table: Table, extra: int = 0) -> Iterator[list[Row]]:
    """Each row counts for `extra` characters more."""
    return in_chunks(table.scan(), lambda row: extra + sum(map(len, row[1].values())))


def target_characters(schema: Schema) -> int:
    """A multi-label row has a flag for every label, which takes this room in a list or in JSON."""
    return 16 * len(schema.labels) * (schema.spec.label_form == "classes")


def texts_of(rows: Sequence[Row], columns: Sequence[str]) -> Texts:
    return [tuple(as_text(cells[column]) for column in columns) for _, cells in rows]


def stream_examples(table: Table, schema: Schema) -> Iterator[Examples]:
    """The first bad row raises."""
    notes = Notes(table, strict=True)
    yield from (examples for _, examples in good_rows(table, schema, notes))
    report(notes.findings())


def stream_corpus(table: Table) -> Iterator[Examples]:
    for texts in in_chunks(table.corpus() if table.corpus else (), len):
        yield Examples([(text,) for text in texts], np.empty(0), are_documents=True)


def good_rows(table: Table, schema: Schema, notes: Notes) -> Iterator[tuple[list[Row], Examples]]:
    """The bad ones go to `notes`."""
    read, is_labelled = schema.spec.reader(table, schema, notes), bool(schema.label_columns)
    for rows in chunks(table, target_characters(schema)):
        kept, texts, targets = [], [], []
        for row in rows:
            try:
                parts, target = read(row)
            except DataError as error:
                notes.refuse(row[0], error)
                continue
            if is_labelled and not "".join(parts).strip():
                notes.add(row[0], "empty-text")
            kept.append(row)
            texts.append(parts)
            targets.append(target)
        if kept:
            stacked = np.array(targets) if schema.spec.has_array_targets else objects(targets)
            yield kept, Examples(texts, stacked, [number for number, _ in kept], table)
