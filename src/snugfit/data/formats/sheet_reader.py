"""A script: print the filled rows of a workbook's sheets as JSON. It imports nothing of snugfit, to start quickly."""

import json
import sys
from datetime import date, time
from pathlib import Path
from typing import Any


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return value.isoformat() if isinstance(value, date | time) else str(value).replace("\r\n", "\n")


def _filled_rows(grid: list[list[Any]]) -> list[tuple[int, list[str]]]:
    rows = ((number, [*map(_text, row)]) for number, row in enumerate(grid, 1) if row.count("") < len(row))
    return [row for row in rows if "".join(row[1]).strip()]


def main(path: str, wanted: str) -> None:
    import python_calamine as calamine

    with Path(path).open("rb") as raw:
        book = calamine.load_workbook(raw)
    names = [wanted] if wanted in book.sheet_names else book.sheet_names
    sheets = {name: _filled_rows(book.get_sheet_by_name(name).to_python(skip_empty_area=False)) for name in names}
    json.dump({name: rows for name, rows in sheets.items() if rows}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
