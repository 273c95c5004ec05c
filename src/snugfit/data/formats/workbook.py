"""Excel and OpenDocument sheets."""

import logging
from collections.abc import Collection
from datetime import date, time
from typing import Any

from snugfit.data.formats.grid import Record, grid_table, names_a_column
from snugfit.data.formats.sources import File
from snugfit.data.table import Origin, Table
from snugfit.errors import DataError, did_you_mean, listing

log = logging.getLogger(__name__)
MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_workbook(file: File, header: bool | None, expected: Collection[str]) -> Table:
    """Of several sheets, the one named after a #, or else the first with a known header, or else the longest."""
    sheets = _sheets(file)
    if file.part is not None and file.part not in sheets:
        raise DataError(
            f"{file.path} has no sheet {file.part!r} with data.{did_you_mean(file.part, sheets)} "
            f"Name one of {listing(sheets)}."
        )
    known = [name for name, rows in sheets.items() if any(names_a_column(cells, expected) for _, cells in rows[:20])]
    chosen = file.part or (known[0] if known else max(sheets, key=lambda name: len(sheets[name]), default=""))
    if len(sheets) > 1 and not file.part:
        log.warning(
            f"{file.name}: only the sheet {chosen!r} is read. "
            f"For {listing(name for name in sheets if name != chosen)}, "
            f"give its name after a #, as in {file.path.name}#Sheet2."
        )
    records = sheets.get(chosen, [])
    return grid_table(Origin(file.name), lambda: iter(records), header, expected, "Give each column a name.")


def _sheets(file: File) -> dict[str, list[Record]]:
    """Those that are not empty."""
    import python_calamine as calamine

    try:
        with file.path.open("rb") as raw:
            book = calamine.load_workbook(raw)
        names = [file.part] if file.part in book.sheet_names else book.sheet_names
        grids = {str(name): book.get_sheet_by_name(str(name)).to_python(skip_empty_area=False) for name in names}
    except BaseException as error:
        # A damaged file can make the library's Rust code panic, which is no Exception.
        if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
            raise
        raise DataError(
            f"Cannot read {file.name} as a workbook: {error}. If it is an archive, unpack it. "
            "Otherwise remove any password or far-off cell. Save the table as CSV if it still fails."
        ) from None
    numbered = {name: enumerate(([*map(_text, row)] for row in grid), 1) for name, grid in grids.items()}
    sheets = {name: [row for row in rows if "".join(row[1]).strip()] for name, rows in numbered.items()}
    return {name: rows for name, rows in sheets.items() if rows}


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return value.isoformat() if isinstance(value, date | time) else str(value).replace("\r\n", "\n")
