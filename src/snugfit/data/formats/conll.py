"""A word a line, with a blank line after each sentence; or a word a row of a table. A row becomes a sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

from snugfit.data.checks import limits
from snugfit.data.formats.text_file import TextFile
from snugfit.data.schema.names import TAG_NAMES, WORD_NAMES, is_identifier
from snugfit.data.table import Cell, Row, Table
from snugfit.data.tags import are_tags, is_tag

_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes"}
_UNIVERSAL = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DOCUMENT = "-DOCSTART-"
_LOOKED_AT = 2000
# A word comes with a few features and tags, as in the dozens of columns of CoNLL-2012.
_MOST_COLUMNS = 100
Word = tuple[int, bool, list[str]]
"""Its line, whether it starts a sentence, and its cells."""


def read_conll(file: TextFile) -> Table | None:
    """None if it is no such file. One with tabs and a header is read as a table, and then by `in_sentences`."""
    lines = [line for line in file.first_lines if line.strip() and not line.startswith((_DOCUMENT, "#"))]
    has_tabs = sum("\t" in line for line in lines) > len(lines) / 2
    rows = [_cells(line, has_tabs) for line in lines]
    width = max(Counter(map(len, rows)).most_common(1), default=(0,))[0]
    has_header = bool(rows) and rows[0][-1].lower() in TAG_NAMES
    rows = [row for row in rows[has_header:] if len(row) == width]
    is_sure, is_even = bool(file.file.suffixes & _SUFFIXES), rows and len(rows) >= 0.8 * (len(lines) - has_header)
    if not (2 <= width <= 20 and is_even) or (has_header and has_tabs and not is_sure):
        return None
    names = _names([*zip(*rows, strict=True)], is_sure)
    if names is None:
        return None
    # A spreadsheet saves the word " as four of them.
    is_quoted = '""""' in file.head and not any(row[names.index("tokens")] == '"' for row in rows)

    def words() -> Iterator[Word]:
        found = islice(_words(file, has_tabs, names), has_header, None)
        return ((line, starts, [*map(_unquoted, cells)]) for line, starts, cells in found) if is_quoted else found

    return Table(file.name, names, lambda: _sentences(words(), names, file.name), unit="line")


def _cells(line: str, has_tabs: bool) -> list[str]:
    return line.rstrip(" \t\n").split("\t") if has_tabs and "\t" in line else re.findall(r"[^ \t\n]+", line)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 2 and cell[0] == cell[-1] == '"' else cell


def _names(columns: Sequence[Sequence[str]], is_sure: bool) -> tuple[str, ...] | None:
    """The words are `tokens`, their tags `tags`, and other columns go by number."""
    is_numbered = len(columns) > 2 and all(cell[:1].isdecimal() for cell in columns[0])
    tagged = _tag_column(dict(list(enumerate(columns))[is_numbered + 1 :]))
    if tagged is None and is_numbered and len(columns) == len(_UNIVERSAL) and is_sure:
        return _UNIVERSAL
    if not is_sure and (tagged is None or not _are_words(columns[is_numbered])):
        return None
    known = {int(is_numbered): "tokens", tagged or len(columns) - 1: "tags"}
    return tuple(known.get(place, str(place + 1)) for place in range(len(columns)))


def _tag_column(columns: dict[int, Sequence[str]]) -> int | None:
    """CoNLL-2003 has tags for phrases too, and GermEval for entities within entities."""

    def rank(place: int) -> tuple[bool, int]:
        return not {"B-NP", "I-NP"} & {*columns[place]}, sum(cell != "O" for cell in columns[place])

    def holds_tags(cells: Sequence[str]) -> bool:
        distinct = {*cells}
        is_shown = any(len(cell) > 2 and is_tag(cell) for cell in distinct) or distinct in ({"O"}, {"O", "B", "I"})
        return is_shown and are_tags([cell.strip() for cell in cells])

    return max((place for place in reversed(columns) if holds_tags(columns[place])), key=rank, default=None)


def _are_words(cells: Sequence[str]) -> bool:
    return sum(len(cell.split()) <= 1 for cell in cells) >= 0.9 * len(cells)


def _words(file: TextFile, has_tabs: bool, names: Sequence[str]) -> Iterator[Word]:
    starts, place = True, names.index("tags" if "tags" in names else "upos")
    for number, line in enumerate(file.lines(), 1):
        cells = _cells(line, has_tabs)
        if not line.strip() or line.startswith(_DOCUMENT):
            starts = True
            continue
        if len(cells) == len(names) - 1 and not has_tabs and line.startswith(" "):
            cells.insert(0, " ")  # The word is a space.
        is_tagged = len(cells) == len(names) and ("\t" in line or is_tag(cells[place]) or cells[place].isupper())
        is_comment = starts and line.startswith(("# ", "#\t")) and not is_tagged
        # CoNLL-U lists a contraction, such as 1-2, before its words.
        if is_comment or (names == _UNIVERSAL and not cells[0].isdecimal()):
            continue
        spare = max(0, len(cells) - len(names))
        yield number, starts, [" ".join(cells[: spare + 1]), *cells[spare + 1 :], *[""] * len(names)][: len(names)]
        starts = False


def _sentences(words: Iterable[Word], names: Sequence[str], name: str) -> Iterator[Row]:
    rows: list[list[str]] = []
    first = 0

    def sentence() -> Row:
        cells: dict[str, Cell] = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
        return first, cells

    for number, starts, cells in words:
        if starts and rows:
            yield sentence()
            rows = []
        first = first if rows else number
        rows.append(cells)
        if len(rows) > limits.CELL // 16:
            raise limits.too_long(f"{name}, line {first}")
    if rows:
        yield sentence()


def in_sentences(table: Table) -> Table:
    """If each row is a word. A sentence ends at a blank row, or where a column that numbers them changes."""
    if len(table.columns) > _MOST_COLUMNS:
        return table
    # A word is short, so the start of a cell tells enough.
    rows = [{name: str(cells[name][:100]) for name in table.columns} for _, cells in islice(table.scan(), _LOOKED_AT)]
    columns = [[cells[name] for cells in rows] for name in table.columns]
    tagged = _tag_column(dict(enumerate(columns))) if rows else None
    if tagged is None or not _are_words(columns[tagged]):
        return table
    others = {name: cells for name, cells in zip(table.columns, columns, strict=True) if cells is not columns[tagged]}
    counter = next((name for name, cells in others.items() if _numbers_sentences(name, cells)), None)
    worded = [name for name, cells in others.items() if name != counter and not "0".join(cells).isdecimal()]
    word = next((name for name in worded if name.lower() in (*WORD_NAMES, "text")), worded[0] if worded else None)
    if word is None or not _are_words(others[word]):
        return table
    renamed = {word: "tokens", table.columns[tagged]: "tags"}
    renamed = {
        old: new
        for old, new in renamed.items()
        if old.isdecimal() or (new == "tokens" and old.lower() not in WORD_NAMES)
    }
    names = tuple(renamed.get(name, name) for name in table.columns)

    def words() -> Iterator[Word]:
        last, sentence, starts = 0, "", True
        for number, cells in table.scan():
            own = str(cells[counter]).strip() if counter else ""
            starts |= own not in ("", sentence) if counter else number > last + 1
            last, sentence = number, own or sentence
            if cells[word] != _DOCUMENT:
                yield number, starts, [str(cells[name]) for name in table.columns]
            starts = cells[word] == _DOCUMENT

    return replace(table, columns=names, scan=lambda: _sentences(words(), names, table.name), fields=(), quoted=False)


def _numbers_sentences(name: str, cells: Sequence[str]) -> bool:
    changes = sum(cell not in ("", before) for before, cell in pairwise(cells))
    is_named = "sent" in name.lower() or is_identifier(name) or (name.isdecimal() and cells[0].isdecimal())
    return is_named and bool(cells[0]) and changes < 0.7 * len(cells)
