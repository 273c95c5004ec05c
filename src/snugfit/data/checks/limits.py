"""How large the parts of a table may be. Past these, a file is almost surely not what it was taken for."""

from typing import Any

from snugfit.errors import DataError

CELL = 2**24
"""Characters. The longest novels have a fifth of this."""
ROW = 4 * CELL
COLUMNS = 2**14
NESTING = 64
BLANK_LINES = 1_100_000
"""A spreadsheet may write all its 1,048,576 rows."""
LABELS = 50_000
DOCUMENT = 2**30
"""Characters in a JSON file that is no list of rows, and so is read whole."""
UNSIZED_ROWS = 5_000_000
"""Drawn from an iterable before it is taken for endless."""


def too_long(where: str, part: str = "cell") -> DataError:
    return DataError(
        f"{where}: a {part} is longer than the limit of {CELL if part == 'cell' else ROW:,} characters. "
        "Look for a missing quote or line break, or cut the text into several rows."
    )


def too_deep(where: str) -> DataError:
    return DataError(f"{where}: lists or objects are nested deeper than the limit of {NESTING}. Flatten them.")


def check_columns(count: int, where: str) -> None:
    if count > COLUMNS:
        raise DataError(
            f"{where} has more columns than the limit of {COLUMNS:,}. Give one example per row, and many labels as a "
            "list in one column."
        )


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING + 1):
        nests = [one for one in level if isinstance(one, dict | list | tuple)]
        if not nests:
            return False
        level = [item for one in nests for item in (one.values() if isinstance(one, dict) else one)]
    return True
