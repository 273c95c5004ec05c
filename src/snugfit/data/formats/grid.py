"""Rows of cells, from delimited text or a sheet: where the table starts, and whether it has a header."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice, pairwise, takewhile, zip_longest

from snugfit.data import tags
from snugfit.data.checks import limits
from snugfit.data.checks.findings import Notes, report
from snugfit.data.schema.names import KNOWN_NAMES
from snugfit.data.table import Origin, Row, Table, as_number
from snugfit.data.version import is_first_version
from snugfit.data.words import is_spaceless
from snugfit.errors import DataError, plural

log = logging.getLogger(__name__)
Record = tuple[int, list[str]]
SAMPLE = 500
_MOST_TITLES = 20
# With more of them filled, a column without a name is a column all the same.
_SPILLED_SHARE = 0.2
_RULE = re.compile(r" *(:?-{3,}:?)? *")
_DETAIL = re.compile(
    r"(?i)[#\s]*(export(ed)?|generated|created|downloaded|report|date|source|project|user|author|version|filters?|rows)"
    r"( \w+){0,2}\s*(:.*)?"
)
_NO_NAME = re.compile(r"(?i)^(|-+|\?|n/?a|nan|null|none|-?inf\w*|#\S+)$|\d[.,]\d+$")


def grid_table(
    origin: Origin, records: Callable[[], Iterator[Record]], header: bool | None, expected: Collection[str], fix: str
) -> Table:
    """`records` has no blank rows. `expected` are names which show that a row is the header.

    `fix` says how to mend a row of the wrong width.
    """
    sample = list(islice(records(), SAMPLE))
    titles = count_titles(sample, expected) if header is not False else 0
    if titles:
        log.info(
            f"{origin.name}: the table starts at {origin.unit} {sample[titles][0]}; the lines above it are skipped as "
            "a title."
        )
    rows = [cells for _, cells in sample[titles:]]
    if not rows:
        return Table(origin.name, (), lambda: iter(()))
    limits.check_columns(len(rows[0]), origin.name)
    named = _is_header(rows, expected) if header is None else header
    columns = _column_names(rows[0] if named else [""] * len(rows[0]))
    width, heading = _filled_width(rows[0]), rows[0] if named and len(columns) > 1 else None
    beyond = sum(_filled_width(cells) > width for cells in rows) if named and width < len(columns) else len(rows)
    may_spill = beyond <= _SPILLED_SHARE * len(rows)
    has_rule = len(rows) > 1 and all(map(_RULE.fullmatch, rows[1])) and not is_first_version()

    def scan() -> Iterator[Row]:
        notes = Notes(origin)
        for line, cells in islice(records(), titles + named + (named and has_rule), None):
            if len(cells) != len(columns):
                if len(cells) < width or _filled_width(cells) > len(columns):
                    raise DataError(
                        f"{origin.where(line)}, has {plural(len(cells), 'cell')} where the first row has "
                        f"{len(columns)}. {fix}"
                    )
                cells = cells + [""] * len(columns)
            if heading and cells[1] == heading[1] and _column_names(cells[: len(columns)]) == columns:
                notes.add(line, "repeated-header")
                continue
            if may_spill and len(cells) > width and _filled_width(cells) > width:
                notes.add(line, "spilled-cells")
            yield line, dict(zip(columns, cells))  # noqa: B905  A keyword makes the call slower.
        report(notes.findings())

    return Table(origin.name, columns, scan, named, unit=origin.unit)


def count_titles(sample: list[Record], expected: Collection[str] = ()) -> int:
    """Narrower rows above a header that names a known column. Failing that, single cells set off from the table."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in sample[: _MOST_TITLES + 1]]
    for count, (_, cells) in enumerate(sample[:_MOST_TITLES]):
        if names_a_column(cells, expected) and filled[count] > 1:
            above = zip(sample[:count], filled, strict=False)
            is_data = any(n > 1 and n >= filled[count] and len(row) == len(cells) for (_, row), n in above)
            names = {cell for cell in cells if names_a_column([cell], ())}
            is_value = any(not names.isdisjoint(row) for _, row in sample[count + 1 :])
            if not (count and (is_data or is_value or len(cells) != len(sample[-1][1]))):
                return count
    if not is_first_version() and (count := _count_details(sample)):
        return count
    count = next((place for place, cells in enumerate(filled) if cells > 1), 0)
    rows = [cells for _, cells in sample[count:]]
    if not count or len(rows) < 4 or len(set(map(len, rows))) > 1 or names_a_column(sample[0][1], expected):
        return 0
    is_set_off = sample[count][0] > sample[count - 1][0] + 1 and "\n" not in "".join(sample[count - 1][1])
    return count if is_set_off or _is_header(rows, expected) else 0


def _count_details(sample: list[Record]) -> int:
    """Rows such as `Exported by,Ann` above a table, which need have no header."""
    top = sample[: min(_MOST_TITLES, len(sample) // 3)]
    gaps = [
        place
        for place, (above, below) in enumerate(pairwise(sample), 1)
        if below[0] > above[0] + 1 + "".join(above[1]).count("\n")
    ]
    width = _filled_width(sample[-1][1]) if sample else 0
    narrow = sum(1 for _ in takewhile(lambda row: len(row[1]) < width, top))
    detailed = sum(1 for _ in takewhile(lambda row: _DETAIL.fullmatch(row[1][0]), top))
    is_export = bool(top) and bool(re.search("(?i)export|generated|download", top[0][1][0][:40]))
    counts = [gaps[0]] if len(gaps) == 1 and gaps[0] <= len(top) else []
    counts += [count for count in (max(narrow, detailed),) if count > 1 or (count and is_export)]
    for count in counts:
        above, rows = ([cells for _, cells in part] for part in (sample[:count], sample[count:]))
        if len(set(map(len, rows))) > 1 or len(rows[0]) < 2:
            continue
        # A row that shares a label with the table, or a header, is part of it.
        seen = {(place, cell) for cells in rows for place, cell in enumerate(cells) if cell.strip()}
        is_data = any(len(cells) == len(rows[0]) and seen & {*enumerate(cells)} for cells in above)
        if not is_data and (count > 1 or narrow or is_export) and not _DETAIL.fullmatch(rows[0][0]):
            return count
    return 0


def names_a_column(cells: list[str], expected: Collection[str]) -> bool:
    names = {cell.strip().lower() for cell in cells if len(cell) < 200}
    return bool(names & KNOWN_NAMES or names & {name.lower() for name in expected if not name.isdecimal()})


def _filled_width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_header(rows: list[list[str]], expected: Collection[str]) -> bool:
    first = [cell.strip() for cell in rows[0]]
    if len(first) > 1 and first == [str(place) for place in range(len(first))]:
        return True
    others = [row for row in rows[1:] if row[1:] != rows[0][1:] or not names_a_column(row, expected)]
    below = [{*map(str.strip, {*column[1:]} - {None})} for column in zip_longest(first, *others)][: len(first)]
    is_value = [
        cell != ""
        and (as_number(cell) is not None or cell in seen or (len(cell) > 2 and tags.is_tag(cell) and "O" in seen))
        for cell, seen in zip(first, below, strict=True)
    ]
    names = [cell for cell, value in zip(first, is_value, strict=True) if not value]
    if names_a_column(names, expected) or sum(names_a_column([cell], expected) for cell in first) > 1:
        return True
    if any(is_value) or len(first) == 1:
        return False
    # A first row whose number is missing or spoilt is no header.
    over_numbers = any(
        seen and all(as_number(cell) is not None for cell in seen) and not _NO_NAME.search(name)
        for name, seen in zip(first, below, strict=True)
    )
    return over_numbers or all(_may_be_name(cell) for cell in first)


def _may_be_name(cell: str) -> bool:
    """Short, or a survey's question."""
    return (len(cell.split()) <= 3 and not (is_spaceless(cell) and len(cell) > 8)) or cell.endswith("?")


def _column_names(cells: list[str]) -> tuple[str, ...]:
    """A column with no name, or a repeated one, goes by its number."""
    names: dict[str, None] = {}
    for place, cell in enumerate(cells, 1):
        name = cell.strip().lstrip("\ufeff") or str(place)
        names[f"{name} ({place})" if name in names else name] = None
    return tuple(names)
