"""Text files that hold no table."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

from snugfit.config import Recipe
from snugfit.data.language import Outline
from snugfit.data.readers import Source, read_lines, read_table
from snugfit.data.schema import cells_by_column
from snugfit.data.table import Table
from snugfit.errors import DataError


def read_plain_text(path: Path) -> Table:
    """The lines that are not blank."""
    lines = read_lines(path)
    table = replace(lines, scan=lambda: (row for row in lines.scan() if str(row[1]["text"]).strip()))
    if next(table.scan(), None) is None:
        raise DataError(f"{table.name} is empty: it has no text. Check that it is the one that you meant.")
    return table


def read_table_or_text(data: Source, recipe: Recipe, outline: Callable[[], Outline]) -> Table:
    """A .txt file may be a table, or plain text for a language model."""
    is_text = isinstance(data, str | PathLike) and bool({".txt", ".md"} & {*map(str.lower, Path(data).suffixes[-2:])})
    if is_text and recipe.task in ("causal-lm", "masked-lm") and not recipe.label:
        return read_plain_text(Path(data).expanduser())
    if is_text and not (recipe.task or recipe.label or recipe.text):
        plain = read_plain_text(Path(data).expanduser())
        if not _is_table(data, recipe) and outline().form == "decoder":
            return plain
    return read_table(data, header=recipe.header, expected=(recipe.text or ()) + (recipe.label or ()))


def _is_table(data: Source, recipe: Recipe) -> bool:
    try:
        table = read_table(data, header=recipe.header)
        return len(table.columns) > 1 and bool(cells_by_column(table))
    except DataError:
        return any("\t" in cells["text"] for _, cells in read_plain_text(Path(data).expanduser()).scan())
