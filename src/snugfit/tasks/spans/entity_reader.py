"""A row for tagging: words with a tag each, or a text with spans by character offset."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from snugfit.data import tags
from snugfit.data.checks.findings import BadRow, Notes
from snugfit.data.formats.annotations import is_from_doccano
from snugfit.data.schema import Schema
from snugfit.data.schema.label_cells import clean
from snugfit.data.table import Cell, Row, Table, as_list, as_structure, as_text, as_whole, to_text
from snugfit.data.tags import Entity
from snugfit.data.version import is_first_version
from snugfit.data.words import Span, is_inside_word, joined, nearest, trimmed
from snugfit.errors import did_you_mean, listing, plural

Tagged = tuple[Sequence[Entity], Sequence[Span] | None]
"""A text's entities; and its words, if the table gave them."""
SpanParts = tuple[int, int, str, str | None]
_STARTS, _ENDS = ("start", "start_offset", "begin", "start_char"), ("end", "end_offset", "stop", "end_char")
_PAIRS = ("span", "offset", "offsets", "position", "pos", "range", "indices", "char_span")
_TYPES = ("label", "labels", "type", "tag", "entity", "entity_group", "entity_type")


def words_of(cell: Cell) -> list[str]:
    listed = as_list(cell)
    return as_text(cell).split() if listed is None else listed


def tags_of(cell: Cell) -> list[str]:
    listed = as_list(cell)
    return as_text(cell).replace(",", " ").split() if listed is None else [tag.strip() for tag in listed]


def spans_of(cell: Cell) -> list[Any] | None:
    """None if the cell holds no list."""
    found = as_structure(cell)
    found = found.get("entities") if isinstance(found, dict) else found
    return [] if found == "" else found if isinstance(found, list) else None


def span_parts(span: Any) -> SpanParts | None:
    """Its start, end and type, and the text that it claims to cover. None if it is no span."""
    if isinstance(span, dict):
        parts = [
            next((span[key] for key in keys if span.get(key) is not None), None) for keys in (_STARTS, _ENDS, _TYPES)
        ]
        pair = next((span[key] for key in _PAIRS if isinstance(span.get(key), list) and len(span[key]) == 2), None)
        parts[:2] = pair if pair and parts[0] is None else parts[:2]
        claimed = span.get("text")
    elif isinstance(span, list) and len(span) == 2 and isinstance(span[0], list) and len(span[0]) == 2:
        parts, claimed = [*span[0], span[1]], None
    elif isinstance(span, list) and len(span) in (3, 4):
        parts, claimed = span[:3], None
    else:
        return None
    start, end = as_whole(parts[0]), as_whole(parts[1])
    kind = clean(to_text(parts[2][0] if isinstance(parts[2], list) and len(parts[2]) == 1 else parts[2]))
    if start is None or end is None or not kind:
        return None
    return start, end, kind, claimed if isinstance(claimed, str) and claimed.strip() else None


def untagged(cell: Cell) -> tuple[tuple[str], Tagged]:
    """A text to predict for."""
    listed = as_list(cell) if isinstance(cell, list) or cell.lstrip().startswith(("['", '["')) else None
    text, words = (as_text(cell), None) if listed is None else joined(listed)
    return (text,), ((), words)


class EntityReader:
    """A schema with no labels takes any type."""

    def __init__(self, table: Table, schema: Schema, notes: Notes) -> None:
        self.table = table
        self.schema = schema
        self.notes = notes
        self.text = table.require(schema.text_columns[0], "--text")
        self.label = table.require(schema.label_columns[0], "--label")
        self.types = dict.fromkeys(tags.types_of(schema.labels))

    def read(self, row: Row) -> tuple[tuple[str], Tagged]:
        number, cells = row
        text, where = as_text(cells[self.text]), self.table.where(number)
        if self.schema.kind == "spans":
            entities, words = self._from_spans(text, cells[self.label], where, self.notes.at(number)), None
        else:
            text, words = joined(words_of(cells[self.text]))
            entities = self._from_tags(words, tags_of(cells[self.label]), where)
        for _, _, kind in entities if self.types else ():
            if kind not in self.types:
                raise BadRow(
                    f"{where}: the type {kind!r} is not one that the model is trained on ({listing(self.types)})."
                    f"{did_you_mean(kind, self.types)} Correct it, or add rows with this type to the training data.",
                    "unknown-label",
                )
        return (text,), (entities, words)

    def _from_tags(self, words: list[Span], found: list[str], where: str) -> list[Entity]:
        if len(found) != len(words):
            raise BadRow(
                f"{where}: the sentence has {plural(len(words), 'word')} and {plural(len(found), 'tag')}. Give each "
                "word one tag."
            )
        found = [self.schema.aliases.get(tag, tag) for tag in found]
        for tag in set(found):
            if not tag or (self.schema.kind == "prefixed" and not tags.is_tag(tag)):
                raise BadRow(
                    f"{where}: word {found.index(tag) + 1} of the sentence has the tag {tag!r}. "
                    "Write O, or a prefix and a type, such as B-person.",
                    "bad-tag",
                )
        counted = tags.entities_in(found, str(self.schema.kind))
        return [(words[first][0], words[end - 1][1], kind) for first, end, kind in counted]

    def _from_spans(self, text: str, cell: Cell, where: str, note: Callable[[str, str], None]) -> list[Entity]:
        listed = spans_of(cell)
        given = [parts for span in listed or () if (parts := span_parts(span))]
        if listed is None or len(given) < len(listed):
            raise BadRow(f'{where}: {self.label!r} is not a list of spans like {{"start": 0, "end": 3, "label": "X"}}.')
        given = self._in_characters(text, given)
        placed = {(*_placed(text, start, end, claimed, where, note), kind) for start, end, kind, claimed in given}
        kept: list[Entity] = []
        taken = bytearray(len(text))
        for start, end, kind in sorted(placed, key=lambda span: (span[0] - span[1], span)):
            if taken.find(1, start, end) >= 0:
                note("overlapping-spans", repr(text[start:end]))
                continue
            if is_inside_word(text, start) or is_inside_word(text, end):
                note("span-inside-word", repr(text[start:end]))
            taken[start:end] = b"\1" * (end - start)
            kept.append((start, end, kind))
        return sorted(kept)

    def _in_characters(self, text: str, spans: list[SpanParts]) -> list[SpanParts]:
        """A browser counts an emoji as two. Word boundaries tell which count a row has; doccano's wins a tie."""
        if not spans or text.isascii() or max(text) <= "\uffff" or is_first_version():
            return spans
        units = [0, *accumulate(1 + (character > "\uffff") for character in text)]
        places = {unit: place for place, unit in enumerate(units)}
        if not all(start in places and end in places for start, end, *_ in spans):
            return spans
        moved = [span if span[3] else (places[span[0]], places[span[1]], *span[2:]) for span in spans]
        before, after = (sum(_is_ragged(text, start, end) for start, end, *_ in some) for some in (spans, moved))
        return moved if after < before or (after == before and is_from_doccano(self.table)) else spans


def _is_ragged(text: str, start: int, end: int) -> bool:
    covered = text[start:end]
    return end > len(text) or covered != covered.strip() or is_inside_word(text, start) or is_inside_word(text, end)


def _placed(text: str, start: int, end: int, claimed: str | None, where: str, note: Callable[[str, str], None]) -> Span:
    """Tools that run in a browser count an emoji as two characters, so a span's own text outranks its offsets."""
    # Label Studio writes a line break in a span's text as \n.
    spellings = [claimed.strip(), claimed.replace("\\n", "\n").strip()] if claimed else []
    is_inside = 0 <= start < end <= len(text)
    if is_inside and (covered := text[start:end].strip()) and (not claimed or covered in spellings):
        return trimmed(text, start, end)
    for spelt in spellings:
        if (found := nearest(text, spelt, start)) is not None:
            note("moved-span", f"{spelt!r}, at {found} and not {start}")
            return found, found + len(spelt)
    fault = f"covers {text[start:end]!r}" if is_inside else f"is not within the {len(text)} characters of its text"
    raise BadRow(
        f"{where}: the span from {start} to {end}{f' for {claimed!r}' if claimed else ''} {fault}. Correct its "
        "offsets, which count characters from 0, with an exclusive end.",
        "missed-span",
    )
