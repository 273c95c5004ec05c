"""CSV and TSV: the separator, the quoting and the header are worked out, and no row is merged or dropped."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from snugfit.data.names import LABEL_NAMES, TEXT_NAMES
from snugfit.data.table import Row, Table, as_number
from snugfit.data.text_file import TextFile
from snugfit.errors import DataError

log = logging.getLogger(__name__)
Record = tuple[int, list[str]]
_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"
_SAMPLE = 500
_CELL_LIMIT = 2**27


@dataclass(frozen=True)
class _Dialect:
    file: TextFile
    separator: str
    quoted: bool = True
    spaced: bool = False

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        """Rows with their line numbers, without blank rows and a spreadsheet's `sep=` line."""
        reader = csv.reader(
            self.file.lines(),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )
        line = 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and not (line == 1 and cells[0].startswith("sep=")):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{self.file.path}, line {line}: a quoted cell does not end where it should ({error}). "
                'Inside a quoted cell, write each " twice; or save the file again from a spreadsheet.'
            ) from None


def read_delimited(file: TextFile, header: bool | None, expected: Collection[str]) -> Table:
    """`expected` are column names which, in the first row, show that it is a header."""
    csv.field_size_limit(max(csv.field_size_limit(), _CELL_LIMIT))
    dialect = _dialect(file)
    sample = list(islice(dialect.records(), _SAMPLE))
    titles = _count_titles(sample)
    if titles:
        log.info(f"{file.path}: the table starts at line {sample[titles][0]}; what is above it is a title.")
    rows = [cells for _, cells in sample[titles:]]
    if not rows:
        return Table(str(file.path), (), lambda: iter(()))
    named = _is_header(rows, expected) if header is None else header
    columns = _column_names(rows[0] if named else [""] * len(rows[0]))
    width = _filled_width(rows[0])

    def scan() -> Iterator[Row]:
        for line, cells in islice(dialect.records(), titles + named, None):
            if len(cells) < width or _filled_width(cells) > len(columns):
                raise DataError(
                    f"{file.path}, line {line}, has {len(cells)} cells where the first row has {len(columns)}. "
                    f"Add the missing cell, or put quotes around text that holds {dialect.separator!r} or a line break."
                )
            yield line, dict(zip(columns, cells + [""] * len(columns), strict=False))

    return Table(str(file.path), columns, scan, "line", named)


def _dialect(file: TextFile) -> _Dialect:
    spaced = all(re.search(r", ", line) and not re.search(r',"', line) for line in islice(file.lines(), 20))
    options = [_Dialect(file, mark, spaced=spaced and mark == ",") for mark in _SEPARATORS]
    dialect = max(options, key=_evenness)
    if not _evenness(dialect)[0]:
        dialect = _Dialect(file, _NO_SEPARATOR)
    if dialect.separator not in ("\t", _NO_SEPARATOR):
        return dialect
    # Many tab-separated files do not escape their quotes. Then CSV quoting fails, or swallows whole lines.
    plain = replace(dialect, quoted=False)
    widths = Counter(len(cells) for _, cells in plain.records())
    try:
        quoted_rows = sum(1 for _ in dialect.records())
    except DataError:
        return plain
    swallows_rows = dialect.separator == "\t" and len(widths) == 1 and quoted_rows < widths.total()
    return plain if swallows_rows else dialect


def _evenness(dialect: _Dialect) -> tuple[float, bool]:
    """The share of rows as wide as the table's first, if that is over one cell. A tab wins a tie."""
    best = 0.0
    for variant in (dialect, replace(dialect, quoted=False)):
        sample = list(islice(variant.records(strict=False), _SAMPLE))
        widths = [len(cells) for _, cells in sample[_count_titles(sample) :]]
        if widths and widths[0] > 1:
            best = max(best, widths.count(widths[0]) / len(widths))
    return best, dialect.separator == "\t"


def _count_titles(sample: list[Record]) -> int:
    """Rows of one cell above a header that names a known column."""
    for count, (_, cells) in enumerate(sample[:10]):
        if _names_a_column(cells, ()):
            return count if _filled_width(cells) > 1 else 0
        if _filled_width(cells) > 1 and len(cells) == len(sample[-1][1]):
            break
    return 0


def _filled_width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _names_a_column(cells: list[str], expected: Collection[str]) -> bool:
    known = {*TEXT_NAMES, *LABEL_NAMES, *(name.lower() for name in expected if not name.isdecimal())}
    return any(cell.strip().lower() in known for cell in cells)


def _is_header(rows: list[list[str]], expected: Collection[str]) -> bool:
    first = [cell.strip() for cell in rows[0]]
    if len(first) > 1 and first == [str(place) for place in range(len(first))]:
        return True
    below = [{row[place].strip() for row in rows[1:] if place < len(row)} for place in range(len(first))]
    is_value = [
        cell != "" and (as_number(cell) is not None or cell in seen) for cell, seen in zip(first, below, strict=True)
    ]
    if _names_a_column([cell for cell, value in zip(first, is_value, strict=True) if not value], expected):
        return True
    if any(is_value) or len(first) == 1:
        return False
    over_numbers = any(seen and all(as_number(cell) is not None for cell in seen) for seen in below)
    return over_numbers or all(len(cell.split()) <= 3 or cell.endswith("?") for cell in first)


def _column_names(cells: list[str]) -> tuple[str, ...]:
    """A column with no name, or a repeated one, goes by its number."""
    names: list[str] = []
    for place, cell in enumerate(cells, 1):
        name = cell.strip().lstrip("\ufeff") or str(place)
        names.append(f"{name} ({place})" if name in names else name)
    return tuple(names)
