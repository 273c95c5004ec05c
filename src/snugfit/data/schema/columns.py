"""Which columns hold the text, and which the labels."""

from collections.abc import Mapping, Sequence

from snugfit.data.schema.label_cells import bit, looks_multiple
from snugfit.data.schema.names import LABEL_NAMES, TEXT_NAMES, is_identifier
from snugfit.data.table import Cell, Table, as_number, as_text
from snugfit.errors import DataError, listing

Cells = Mapping[str, Sequence[Cell]]


def choose_columns(
    table: Table, cells: Cells, text: Sequence[str] | None, label: Sequence[str] | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Complete what the user named. Where two readings are as likely, ask instead of guessing."""
    texts = [table.require(column, "--text") for column in text or ()]
    labels = [table.require(column, "--label") for column in label or ()]
    if both := set(texts) & set(labels):
        raise DataError(f"{listing(both)} is given as both --text and --label. Name a different column for each.")
    filled = {name: values for name, values in cells.items() if any(as_text(cell).strip() for cell in values)}
    labels = labels or _label_columns(table, {name: filled[name] for name in filled if name not in texts})
    texts = texts or text_columns(table, {name: filled[name] for name in filled if name not in labels})
    return tuple(texts), tuple(labels)


def text_columns(table: Table, cells: Cells) -> list[str]:
    if plain := [name for name in cells if name.lower() == "text"]:
        return plain[:1]
    if len(plain := [name for name in cells if _leaf(table, name) == "text"]) == 1:
        return plain
    worded = [name for name in cells if not is_numeric(cells[name]) and not is_identifier(name)]
    prose = [name for name in worded if _leaf(table, name) in TEXT_NAMES or is_prose(cells[name])]
    if all(name.lower() in TEXT_NAMES for name in prose):
        prose.sort(key=lambda name: TEXT_NAMES.index(name.lower()))
    if prose or len(worded) == 1:
        return prose or worded
    raise DataError(
        f"No column of {table.name} is filled with what looks like text. "
        f"Its columns are {listing(table.columns, 20)}. Name the text column with --text."
    )


def _label_columns(table: Table, cells: Cells) -> list[str]:
    by_name = {name.lower(): name for name in cells}
    known = [by_name[name] for name in LABEL_NAMES if name in by_name]
    known = known or [name for name in cells if _leaf(table, name) in LABEL_NAMES]
    if known and (len(known) == 1 or known[0].lower() in ("label", "labels", "target")):
        if not (all(map(_is_bit, cells[known[0]])) and len(_flag_columns(cells)) > 2):
            return known[:1]
        known = []
    options = known or [name for name in cells if could_be_label(name, cells[name])]
    if len(options) == 1:
        return options
    if len(flags := _flag_columns(cells)) > 1 and not known:
        return flags
    doubt = f"It could be {listing(options)}" if options else f"Its columns are {listing(table.columns, 20)}"
    if len(table.columns) == 1:
        doubt = "It reads as one column: if it has more, remove any lines above the table"
    raise DataError(
        f"Cannot tell which column of {table.name} holds the label. {doubt}. Name one with --label. "
        "For text with no labels, give --task masked-lm or causal-lm."
    )


def _leaf(table: Table, name: str) -> str:
    """The field `review.text` holds what a column `text` would. A dot in a column's own name means nothing."""
    return (name.rpartition(".")[2] if name in table.fields else name).lower()


def _is_bit(cell: Cell) -> bool:
    return bit(cell) is not None


def _flag_columns(cells: Cells) -> list[str]:
    return [name for name, values in cells.items() if all(map(_is_bit, values)) and not is_identifier(name)]


def could_be_label(name: str, values: Sequence[Cell]) -> bool:
    if is_identifier(name) or name.lower() in TEXT_NAMES:
        return False
    distinct = {as_text(cell) for cell in values}
    if is_numeric(values):
        return len(distinct) < len(values) or not all(cell.strip().isdecimal() for cell in distinct)
    repeats = len(distinct) < 0.7 * len(values) and not is_prose(values)
    return repeats or (looks_multiple(values) and not _is_long(values))


def is_numeric(values: Sequence[Cell]) -> bool:
    return sum(as_number(cell) is not None or cell == "" for cell in values) >= 0.9 * len(values)


def _is_long(values: Sequence[Cell]) -> bool:
    return sum(len(as_text(cell).split()) for cell in values) > 4 * len(values)


def is_prose(values: Sequence[Cell]) -> bool:
    """Varied cells of several words, or of a script without spaces. Dates and codes are not."""
    texts = [text for cell in values if (text := as_text(cell).strip())]
    wordy = sum(
        (" " in text or not text.isascii()) and sum(map(str.isalpha, text)) > len(text) / 2 for text in texts[:2000]
    )
    varied = len(set(texts)) > len(texts) / 2 or _is_long(texts)
    return varied and wordy > len(texts[:2000]) / 2
