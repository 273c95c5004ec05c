"""CSV and TSV: the separator and the quoting are worked out, and no row is merged or dropped."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from snugfit.data.checks import limits
from snugfit.data.formats.grid import SAMPLE, Record, count_titles, grid_table, names_a_column
from snugfit.data.formats.labelled_lines import read_labelled_lines
from snugfit.data.formats.text_file import TextFile
from snugfit.data.table import Origin, Table
from snugfit.data.version import is_first_version
from snugfit.errors import DataError

_SEPARATORS = "\t,;|"
# These are common in text, so they count only under a header with a known name.
_RARE_SEPARATORS = "\x01\x1f^~: "
_NO_SEPARATOR = "\x1e"
_ESCAPES = re.compile(r'\\[\\"]')


@dataclass(frozen=True)
class _Dialect:
    """`quote` is None where quotes are only text. `escaped` is for quotes that have a backslash before them."""

    file: TextFile
    separator: str
    quote: str | None = '"'
    spaced: bool = False
    escaped: bool = False

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        """Rows with their line numbers, without blank rows and a spreadsheet's `sep=` line."""
        lines: Iterable[str] = self.file.lines()
        if self.escaped:
            lines = (_ESCAPES.sub(lambda match: '""' if match[0][1] == '"' else "\\", line) for line in lines)
        quoting: Any = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        reader = csv.reader(
            lines, delimiter=self.separator, quotechar=self.quote, quoting=quoting, skipinitialspace=self.spaced,
            strict=strict,
        )  # fmt: skip
        line = 1
        try:
            for cells in reader:
                if "".join(cells).strip(" \t\n\xa0\x1a") and not (line == 1 and cells[0].startswith("sep=")):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(f"{self.file.name}, line {line}") from None
            raise DataError(
                f"{self.file.name}, line {line}: a quoted cell does not end where it should ({error}). "
                f"Inside a quoted cell, write each {self.quote} twice; or save the file again from a spreadsheet."
            ) from None

    def sample(self, *, strict: bool) -> list[list[str]]:
        """The first rows of the table; none if they cannot be read this way."""
        records, size = [], 0
        try:
            for record in islice(self.records(strict=strict), SAMPLE):
                records.append(record)
                if (size := size + sum(map(len, record[1]))) > 2**20 and len(records) > 2:
                    break
        except DataError:
            return []
        return [cells for _, cells in records[count_titles(records) :]]


def read_delimited(
    file: TextFile, header: bool | None, expected: Collection[str], labels: Collection[str] | None = None
) -> Table:
    """Or as labelled lines, unless `labels` is None, if it makes no table."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL))
    dialect = _quoting(_separated(file, expected))
    if labels is not None and not header and (lines := _as_labelled_lines(dialect, expected, labels)):
        return lines
    fix = f"Add the missing cell, or put quotes around text that holds {dialect.separator!r} or a line break."
    table = grid_table(Origin(file.name, unit="line"), dialect.records, header, expected, fix)
    return replace(table, quoted=bool(dialect.quote))


def _as_labelled_lines(dialect: _Dialect, expected: Collection[str], labels: Collection[str]) -> Table | None:
    rows = dialect.sample(strict=False)
    if not rows or names_a_column(rows[0], expected):
        return None
    width, count = Counter(map(len, rows)).most_common(1)[0]
    if width == 1 or count < 0.9 * len(rows):
        return read_labelled_lines(dialect.file, labels)
    # Sentences may have the same number of commas by chance.
    if dialect.separator != "," or ".txt" not in dialect.file.file.suffixes or is_first_version():
        return None
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    has_short_column = any(all(len(cell.split()) < 3 for cell in column) for column in columns)
    return None if has_short_column else read_labelled_lines(dialect.file, labels, ",")


def _separated(file: TextFile, expected: Collection[str]) -> _Dialect:
    lines = [line for line in file.first_lines[:20] if line]
    spaced = all(", " in line and ',"' not in line for line in lines)
    options = [_Dialect(file, mark, spaced=spaced and mark == ",") for mark in _SEPARATORS if mark in file.head]
    fits = {option: _fit(option, expected) for option in options}
    if not any(evenness == 1 for evenness, *_ in fits.values()):
        rare = [_Dialect(file, mark) for mark in _RARE_SEPARATORS if lines and mark in lines[0]]
        fits |= {option: fit for option in rare if (fit := _fit(option, expected))[:2] == (1, True)}
    best = max(fits, key=fits.__getitem__, default=None)
    return best if best and fits[best][0] else _Dialect(file, _NO_SEPARATOR)


def _fit(dialect: _Dialect, expected: Collection[str]) -> tuple[float, bool, bool, bool]:
    """How even its rows are. A tie goes to a known header, then to a tab, then to one that leaves 3,5 whole."""
    rows = max((variant.sample(strict=False) for variant in _variants(dialect)), key=_evenness)
    has_decimals = any(re.fullmatch(r"-?\d+,\d+", cell) for row in rows for cell in row if "," in cell)
    is_named = len(rows) > 1 and names_a_column(rows[0], expected)
    return _evenness(rows), is_named, dialect.separator == "\t", has_decimals


def _variants(dialect: _Dialect) -> list[_Dialect]:
    head, variants = dialect.file.head, [dialect]
    if '\\"' in head:
        variants.append(replace(dialect, escaped=True))
    if re.search(rf"(?m)(^|{re.escape(dialect.separator)} ?)'", head):
        variants.append(replace(dialect, quote="'"))
    return [*variants, replace(dialect, quote=None)] if '"' in head else variants


def _evenness(rows: list[list[str]]) -> float:
    """The share of rows as wide as the first, if that is over one cell."""
    widths = list(map(len, rows))
    return widths.count(widths[0]) / len(widths) if widths and widths[0] > 1 else 0.0


def _quoting(dialect: _Dialect) -> _Dialect:
    usual = _evenness(dialect.sample(strict=True))
    for variant in _variants(dialect)[1:]:
        if (
            variant.quote
            and _evenness(variant.sample(strict=True)) == 1
            and (usual < 1 or _shows_single_quotes(variant))
        ):
            return variant
    if dialect.separator not in ("\t", _NO_SEPARATOR):
        # The first quote with a backslash may come late in the file.
        escaped = replace(dialect, escaped=True)
        is_escaped = dialect.file.holds('\\"') and _rows(dialect) is None and _rows(escaped) is not None
        return escaped if is_escaped else dialect
    if not dialect.file.holds('"'):
        return dialect
    # Many tab-separated files do not escape their quotes. Then CSV quoting fails, or swallows whole lines.
    plain = replace(dialect, quote=None)
    widths = Counter(len(cells) for _, cells in plain.records())
    if (quoted_rows := _rows(dialect)) is None:
        return plain
    swallows_rows = dialect.separator == "\t" and len(widths) == 1 and quoted_rows < widths.total()
    quotes_all = (
        dialect.file.head.startswith('"') and dialect.file.head.count('"\t"') >= len(dialect.file.first_lines) / 2
    )
    return plain if swallows_rows and not quotes_all else dialect


def _rows(dialect: _Dialect) -> int | None:
    """None if the file cannot be read this way."""
    try:
        return sum(1 for _ in dialect.records())
    except DataError:
        return None


def _shows_single_quotes(dialect: _Dialect) -> bool:
    """Where either quote gives even rows: most rows have a cell in single quotes, or one is doubled inside them."""
    mark, lines = re.escape(dialect.separator), [line for line in dialect.file.first_lines[:SAMPLE] if line]
    quoted = [match[1] for line in lines if (match := re.search(rf"(?:^|{mark} ?)'((?:[^']|'')*+)'(?:$|{mark})", line))]
    return dialect.quote == "'" and (len(quoted) > len(lines) / 2 or any("''" in cell for cell in quoted))
