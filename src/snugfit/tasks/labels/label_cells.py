"""What a label cell means, and what a column of them says about the task."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from snugfit.data.checks import limits
from snugfit.data.schema.names import CLASS_NAMES
from snugfit.data.table import Cell, as_list, as_number, as_text
from snugfit.errors import DataError

_BITS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}
_MOST_NUMBERED_CLASSES = 20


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
    return _BITS.get(clean(as_text(cell)).lower())


def split(cell: Cell, separator: str | None) -> list[str]:
    """The labels in a list, a list written as text, or a joined string."""
    items = as_list(cell)
    if items is None:
        items = as_text(cell).split(separator) if separator else [as_text(cell)]
    return [label for item in items if (label := clean(item))]


def find_separator(cells: Sequence[Cell]) -> str | None:
    """The character that joins labels. One that is only part of a name, as in "Arts, Culture", does not count."""
    distinct = {cell.strip() for cell in cells if isinstance(cell, str)}
    for mark in "|;,":
        parts = Counter(part for cell in distinct for part in set(split(cell, mark)))
        joined = {part for cell in distinct if mark in cell for part in split(cell, mark)}
        if joined and sum(parts[part] > 1 for part in joined) > len(joined) / 2:
            return mark
    return None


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
    return any(as_list(cell) is not None for cell in cells) or find_separator(cells) is not None


def infer_task(columns: dict[str, Sequence[Cell]]) -> str:
    if len(columns) > 1:
        flags = all(bit(cell) is not None or cell == "" for cells in columns.values() for cell in cells)
        return "multi-label" if flags else "regression"
    [(name, cells)] = columns.items()
    if looks_multiple(cells) and not _has_decimal_commas(cells):
        return "multi-label"
    distinct = {clean(as_text(cell)) for cell in cells} - {""}
    numbers = [number for label in distinct if (number := as_number(label)) is not None]
    if len(numbers) < 0.8 * len(distinct) or len(distinct) <= 2:
        return "classification"
    if not all(number.is_integer() for number in numbers):
        return "regression"
    numbered_in_turn = min(numbers) in (0, 1) and max(numbers) < len(numbers) + 1 and len(cells) >= 3 * len(numbers)
    named_as_class = name.lower() in CLASS_NAMES and len(cells) >= 3 * len(numbers)
    anonymous = name.isdecimal() or name.lower() in ("target", "y")
    few = len(numbers) <= _MOST_NUMBERED_CLASSES
    return "classification" if few or named_as_class or (anonymous and numbered_in_turn) else "regression"


def _has_decimal_commas(cells: Sequence[Cell]) -> bool:
    """Whether cells such as 3,5 are numbers. As two labels, what follows the comma would also stand before one."""
    if not all(isinstance(cell, str) and re.fullmatch(r"(-?\d+(,\d+)?)?", cell.strip()) for cell in cells):
        return False
    pairs = [as_text(cell).strip().split(",") for cell in cells]
    before = {pair[0] for pair in pairs}
    after = [pair[1] for pair in pairs if len(pair) > 1]
    return (
        any(pair[0] == pair[-1] for pair in pairs if len(pair) > 1)
        or sum(part not in before for part in after) > len(after) / 4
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
