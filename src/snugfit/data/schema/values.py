"""What the values of one column look like."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from snugfit.data.schema.dates import clock_for
from snugfit.data.schema.label_cells import looks_multiple
from snugfit.data.table import Cell, Nested, as_number, as_text, as_texts
from snugfit.data.words import is_spaceless
from snugfit.errors import DataError

Cells = Mapping[str, Sequence[Cell]]
NEARLY_EMPTY = 0.2
"""The share of filled cells up to which a column is taken for stray notes."""
_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_PLAIN_NUMBERS = re.compile(r"(?:-?\d{1,99}+(?:\.\d++)?+(?:\0|\Z))++")
_LIST_MARKS = re.compile("[,;|\u3001\uff0c\uff1b]")


def spread(values: Sequence[Cell], count: int = 100) -> Sequence[Cell]:
    """About `count` of the filled cells, from all over."""
    filled = [*filter(None, values)]
    return filled[:: max(1, len(filled) // count)]


def is_empty(values: Sequence[Cell]) -> bool:
    return not any(as_text(cell).strip() for cell in values)


def is_nearly_empty(values: Sequence[Cell]) -> bool:
    return is_empty(values) or len(values) - values.count("") <= NEARLY_EMPTY * len(values)


def is_constant(values: Sequence[Cell]) -> bool:
    """A few rows can be alike by chance."""
    return len(values) > 3 and values.count(values[0]) == len(values)


def is_numeric(values: Sequence[Cell]) -> bool:
    some = spread(values, 200)
    if _PLAIN_NUMBERS.fullmatch("\0".join(as_texts(some))) and list not in map(type, some):
        return True
    counts = Counter(cell if isinstance(cell, str) else "" for cell in some)
    others = sum(count for cell, count in counts.items() if as_number(cell) is None) / max(1, len(some))
    return others * (len(values) - values.count("")) <= 0.1 * len(values) + 1e-9


def holds_dates(values: Sequence[Cell]) -> bool:
    some = [cell for cell in spread(values, 10) if isinstance(cell, str)]
    try:
        return all(len(cell) < 40 for cell in some) and clock_for("", some, "") is not None
    except DataError:  # The order of day and month is in doubt.
        return True


def holds_objects(values: Sequence[Cell]) -> bool:
    """Or lists of them, also as the text that a CSV file has for them."""
    some = [cell for cell in spread(values, 20) if cell != "[]"]
    firsts = (cell[0] if isinstance(cell, list) else cell for cell in some)
    return sum(isinstance(cell, Nested) or bool(_OBJECT.match(cell)) for cell in firsts) > len(some) / 2


def is_long(values: Sequence[Cell]) -> bool:
    some = spread(values, 2000)
    return sum(len(as_text(cell).split()) for cell in some) > 4 * len(some)


def is_prose(values: Sequence[Cell]) -> bool:
    """Varied cells of several words. Dates and codes are not."""
    texts = [*filter(None, map(str.strip, as_texts(values)))]
    if " " not in (joined := "".join(texts[:2000])) and joined.isascii():
        return False
    varied = len(set(texts)) > len(texts) / 2 or is_long(texts)
    return varied and sum(map(_has_words, texts[:2000])) > len(texts[:2000]) / 2


def _has_words(text: str) -> bool:
    """In a script without spaces, a name or each of a list of keywords has up to about four characters."""
    if " " not in text:
        parts = _LIST_MARKS.split(text)
        if text.isascii() or not is_spaceless(text) or sum(map(len, parts)) <= 4 * len(parts):
            return False
    return sum(map(str.isalpha, text[:2000])) > len(text[:2000]) / 2 or (" " not in text and not text.isascii())


def repeats(values: Sequence[Cell]) -> bool:
    return len(set(as_texts(values))) <= len(values) / 2


def are_labels(values: Sequence[Cell]) -> bool:
    if holds_objects(values):
        return False
    return is_numeric(values) or (not is_prose(values) and (repeats(values) or looks_multiple(values)))


def is_written(values: Sequence[Cell]) -> bool:
    """Texts, or objects that may hold them."""
    return holds_objects(values) or not (is_empty(values) or are_labels(values))


def is_free_text(values: Sequence[Cell]) -> bool:
    return is_prose(values) and not repeats(values)


def are_sentences(values: Sequence[Cell]) -> bool:
    """Free text beyond doubt: many rows, nearly each with a text of its own."""
    is_varied = len(values) >= 10 and len(set(as_texts(values))) > 0.9 * len(values)
    return is_varied and is_prose(values) and not looks_multiple(values)
