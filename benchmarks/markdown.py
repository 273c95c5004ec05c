"""Tables and paragraphs for the docs."""

import re
import textwrap


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = "|---" * len(header) + "|"
    return "\n".join([_line(header), rule, *map(_line, rows)])


def _line(cells: list[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def under(label: str, rows: list[list[str]]) -> list[list[str]]:
    """Add a first column, which only the first row fills."""
    return [["" if place else label, *row] for place, row in enumerate(rows)]


def paragraph(text: str) -> str:
    """Wrapped, but never inside a code span."""
    joined = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    return textwrap.fill(joined, 120, break_long_words=False, break_on_hyphens=False).replace("\0", " ")
