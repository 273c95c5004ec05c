"""One pass over a table, which leaves its rows in a store with all that the checks and the split need of each."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from hashlib import sha256
from typing import Any

import numpy as np

from snugfit.data.checks.findings import BadRow, Finding, Notes
from snugfit.data.corpus import Corpus, CorpusWriter
from snugfit.data.examples import Examples, Fingerprint, good_rows, objects, target_characters
from snugfit.data.hashes import hashes, normalised
from snugfit.data.schema import Schema
from snugfit.data.schema.dates import Clock
from snugfit.data.store import Array, Arrays, Stored, StoreWriter, gather, release
from snugfit.data.table import CHUNK, CHUNK_CHARACTERS, Origin, Row, Table, as_number, as_text
from snugfit.utils.messages import Counting

# Losses times weights are summed in fp32.
_HEAVIEST = 1e15
# A row with such an error is still among the good rows.
_KEPT = ("bad-date", "bad-weight")


@dataclass(frozen=True)
class Grouping:
    """The column of --split-by, or the one that a task splits by, and its clock if it holds dates."""

    column: str
    clock: Clock | None

    def moment(self, origin: Origin, row: Row) -> float | None:
        """None if the column holds no dates."""
        value = as_text(row[1][self.column]).strip()
        if self.clock and (moment := self.clock(value)) is not None:
            return moment
        if self.clock:
            where = origin.where(row[0])
            raise BadRow(
                f"{where}: {value!r} is not a date like the others in {self.column!r}. Correct it.", "bad-date"
            )
        return None


def weight_of(origin: Origin, column: str, row: Row) -> float:
    """`column` is that of --weight."""
    value = as_text(row[1][column]).strip()
    if (weight := as_number(value)) is None or not 0 <= weight <= _HEAVIEST:
        raise BadRow(
            f"{origin.where(row[0])}: the weight {value!r} in {column!r} is not a number from 0 to {_HEAVIEST:g}. "
            "Correct it.",
            "bad-weight",
        )
    return weight


@dataclass(frozen=True)
class Scan:
    """The arrays have a row for each good row of the table:

    `numbers`: where it is in `origin`. `sizes`: its two sizes, in the task's `size_units`.
    `texts`, `targets`: hashes of these. Texts that differ only in case or spacing have the same.
    `groups`: what the split must not part, or its moment.
    `classes`: what `TaskSpec.classes` gives. `weights`: those of --weight.
    `rows` is the rows themselves, as JSON, and `ends` where each ends. A search task's `corpus` has further arrays.
    """

    origin: Origin
    columns: Sequence[str]
    named: bool
    schema: Schema
    fingerprint: dict[str, Any]
    counts: dict[str, int]
    bad_rows: int
    dated: bool
    findings: list[Finding]
    arrays: Arrays
    grouped_by: str | None = None

    @classmethod
    def of(cls, stored: Stored) -> "Scan":
        facts = {
            field: stored.facts[field] for field in ("columns", "named", "fingerprint", "counts", "bad_rows", "dated")
        }
        return cls(
            origin=Origin(**stored.facts["origin"]),
            schema=Schema.from_json(stored.facts["schema"]),
            findings=[Finding(**finding) for finding in stored.facts["findings"]],
            arrays=stored.arrays,
            grouped_by=stored.facts.get("grouped_by"),
            **facts,
        )

    @property
    def size(self) -> int:
        return self.fingerprint["rows"]

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.arrays)

    def examples(self, rows: Array | None = None) -> Iterator[Examples]:
        """All, or these."""
        at, count = 0, self.size if rows is None else len(rows)
        extra = target_characters(self.schema)
        while at < count:
            wanted = np.arange(at, min(at + CHUNK, count)) if rows is None else rows[at : at + CHUNK]
            ends = self.arrays["ends"][wanted]
            starts = np.where(wanted, self.arrays["ends"][wanted - 1], 0)
            taken = int((ends - starts + extra).cumsum().searchsorted(CHUNK_CHARACTERS)) + 1
            yield self._read(wanted[:taken], starts[:taken].tolist(), ends[:taken].tolist())
            at += len(wanted[:taken])

    def _read(self, rows: Array, starts: list[int], ends: list[int]) -> Examples:
        raw, parts = self.arrays["rows"].data, []
        for start, end, before in zip(starts, ends, [0, *starts], strict=False):
            if start >> 21 != before >> 21:  # See `store.gather`.
                release(self.arrays["rows"])
            parts.append(bytes(raw[start:end]))
        read = json.loads(b"[%s]" % b",".join(parts))
        is_labelled = self.schema.spec.has_array_targets
        targets = gather(self.arrays["classes"], rows) if is_labelled else objects([target for _, target in read])
        examples = Examples(
            [tuple(row[0]) for row in read], targets, self.arrays["numbers"][rows].tolist(), self.origin
        )
        release(*self.arrays.values())
        return examples


def write_scan(
    table: Table, schema: Schema, writer: StoreWriter, grouping: Grouping | None = None, rows: int = 0,
    weight: str | None = None,
) -> dict[str, Any]:  # fmt: skip
    """Return the facts. `rows` is their number, if it is known, and `weight` the column of --weight."""
    weights = sha256()
    notes, fingerprint, counts = Notes(table), Fingerprint(schema), Counter[str]()
    counting, end, spec = Counting("Checked", rows), 0, schema.spec
    corpus = CorpusWriter(writer) if spec.has_corpus(schema) else None
    for kept, examples in good_rows(table, schema, notes):
        if corpus:
            corpus.add(spec.documents(schema, examples))
        texts, targets = fingerprint.add(examples)
        lines = [*map("[{}]".format, texts)] if spec.has_array_targets else [*map("[{},{}]".format, texts, targets)]
        plain = [normalised("\0".join(row)) for row in spec.contents(examples.texts)]
        arrays = {
            "rows": np.frombuffer("".join(lines).encode(), np.uint8),
            "ends": end + np.cumsum([*map(len, lines)]),
            "numbers": np.array(examples.numbers, np.int64),
            "sizes": spec.sizes(examples.texts, plain),
            "texts": hashes(plain),
            "targets": _repeating_hashes(targets),
            "classes": spec.classes(schema, examples, counts),
        }
        if grouping:
            arrays["groups"] = _given_groups(table, grouping, kept, plain, notes)
        elif groups := spec.groups(schema, kept, examples):
            arrays["groups"] = hashes(groups)
        if weight:
            arrays["weights"] = _numbers(partial(weight_of, table, weight), kept, notes)
            weights.update(arrays["weights"].tobytes())
        writer.append(arrays)
        end = arrays["ends"][-1]
        counting.add(len(kept))
    findings, further = notes.findings(), {"weights": weights.hexdigest()} if weight else dict[str, Any]()
    if corpus and table.corpus:
        corpus.add(table.corpus())
        further |= {"corpus": corpus.digest.hexdigest()}
    return {
        "origin": {"name": table.name, "unit": table.unit, "parts": list(table.parts)},
        "columns": table.columns,
        "named": table.named,
        "schema": asdict(schema),
        "fingerprint": fingerprint.to_json() | further,
        "counts": {name: counts[name] for name in spec.class_names(schema)},
        "bad_rows": sum(found.count for found in findings if found.level == "error" and found.kind not in _KEPT),
        "dated": bool(grouping and grouping.clock),
        "grouped_by": grouping and grouping.column,
        "findings": [*map(asdict, findings)],
    }


def _repeating_hashes(texts: Sequence[str]) -> Array:
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    return hashes([*places])[[*map(places.__getitem__, texts)]]


def _given_groups(table: Table, grouping: Grouping, rows: Sequence[Row], texts: Sequence[str], notes: Notes) -> Array:
    """A row with no group goes with its duplicates."""
    values = [as_text(cells[grouping.column]).strip() for _, cells in rows]
    if not grouping.clock:
        return hashes([value.casefold() or f"\0{text}" for value, text in zip(values, texts, strict=True)])
    return _numbers(partial(grouping.moment, table), rows, notes)


def _numbers(read: Callable[[Row], float | None], rows: Sequence[Row], notes: Notes) -> Array:
    numbers = np.full(len(rows), np.nan)
    for place, row in enumerate(rows):
        try:
            numbers[place] = read(row)
        except BadRow as error:
            notes.refuse(row[0], error)
    return numbers
