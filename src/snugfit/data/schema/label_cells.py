"""What a label cell means, and what a column of them says about the task."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from snugfit.data.checks import limits
from snugfit.data.table import Cell, as_list, as_number, as_text
from snugfit.data.version import is_first_version
from snugfit.errors import DataError

_BITS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


def clean(label: str) -> str:
    """Without outer spaces or the `.0` that a table library adds to a whole number; NaN is no label."""
    label = unicodedata.normalize("NFC", label).strip()
    return "" if label in ("nan", "NaN") else re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def look_alikes(labels: Sequence[str]) -> list[str]:
    """Labels that differ from another only in case, spacing, letter width or a final full stop."""
    counts = Counter(map(bare, labels))
    return [label for label in labels if counts[bare(label)] > 1]


def bare(label: str) -> str:
    return re.sub(r"[\s_]+|[.!?]+$", "", unicodedata.normalize("NFKC", label).casefold())


def bit(cell: Cell) -> bool | None:
    text = as_text(cell)
    return _BITS.get(text if text in _BITS else clean(text).lower())


def plain_bits(cells: Sequence[Cell | None]) -> list[bool] | None:
    """`bit` of each, quickly, if all are written 0 or 1."""
    return [cell == "1" for cell in cells] if cells.count("0") + cells.count("1") == len(cells) else None


def split(cell: Cell, separator: str | None) -> list[str]:
    """The labels in a list, a list written as text, or a joined string."""
    items = as_list(cell)
    if items is None:
        items = as_text(cell).split(separator) if separator else [as_text(cell)]
    return [label for item in items if (label := clean(item))]


def find_separator(cells: Sequence[Cell]) -> str | None:
    """The character that joins labels. One that is only part of a name, as in "Arts, Culture", does not count."""
    distinct = {cell.strip() for cell in cells if isinstance(cell, str)}
    for mark in (mark for mark in "|;," if any(mark in cell for cell in distinct)):
        parts = Counter(part for cell in distinct for part in set(split(cell, mark)))
        joined = {part for cell in distinct if mark in cell for part in split(cell, mark)}
        if joined and sum(parts[part] > 1 for part in joined) > len(joined) / 2:
            return mark
    # doccano's mark. It also stands inside names, such as C# and FOOD#PRICES, whose parts are no labels themselves.
    joined = {part for cell in distinct if re.search(r"[^\s#]#[^\s#]", cell) for part in split(cell, "#")}
    return "#" if len(joined & distinct) > len(joined) / 2 and not is_first_version() else None


def any_separator(cells: Sequence[Cell]) -> str | None:
    """For a column that is known to hold several labels a row."""
    marks = (mark for mark in "|;," if any(mark in cell for cell in cells))
    return find_separator(cells) or next(marks, " " if are_joined_by_spaces(cells) else None)


def are_joined_by_spaces(cells: Iterable[Cell]) -> bool:
    """Most words of the longer labels are labels themselves, which `very good` beside `good` does not make."""
    distinct = {cell.strip() for cell in cells if isinstance(cell, str)}
    words = {word for label in distinct if " " in label for word in label.split()}
    return len(words & distinct) > 0.8 * len(words)


def looks_multiple(cells: Sequence[Cell]) -> bool:
    return (
        any(isinstance(cell, list) or ("[" in cell and as_list(cell) is not None) for cell in cells)
        or find_separator(cells) is not None
    )


def in_order(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then words by alphabet."""
    return sorted(set(labels), key=lambda label: (as_number(label) is None, as_number(label) or 0, label))


def require_few(count: int, name: str, column: str) -> None:
    if count > limits.LABELS:
        raise DataError(
            f"Column {column!r} of {name} has more different labels than the limit of {limits.LABELS:,}. "
            "Name another column with --label; for numbers give --task regression, and for texts --task seq2seq."
        )
