"""Excel and OpenDocument sheets."""

import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress

from snugfit.data.formats import sheet_reader
from snugfit.data.formats.grid import Record, grid_table, names_a_column
from snugfit.data.formats.sources import File
from snugfit.data.table import Origin, Table
from snugfit.errors import DataError, did_you_mean, listing

log = logging.getLogger(__name__)
MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# A sheet full of short cells takes about 100 bytes for each of its file's, and one that repeats itself more.
_SPARE_BYTES, _BYTES_A_BYTE = 160 * 2**20, 500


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
    """Those that are not empty.

    calamine fills the whole rectangle up to a sheet's farthest cell, which can take gigabytes or abort the process.
    So it runs in a process of its own, which is stopped if it takes more memory than the content explains.
    """
    most = _SPARE_BYTES + _BYTES_A_BYTE * file.path.stat().st_size
    command = [sys.executable, "-P", sheet_reader.__file__, str(file.path), file.part or ""]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=errors) as reader:
            is_too_large = _stop_past(reader, most)
        out.seek(0)
        errors.seek(0)
        if not reader.returncode:
            return json.load(out)
        said = errors.read().decode(errors="replace").strip()
    if is_too_large or "memory allocation" in said or "MemoryError" in said:
        raise DataError(
            f"{file.name} has a cell far from its table, so a sheet is too large to read. Find it with Ctrl+End and "
            "delete its row and column, or copy the table to a new file."
        )
    raise DataError(
        f"Cannot read {file.name} as a workbook: {said.splitlines()[-1].split(': ', 1)[-1] if said else 'it is damaged'}. "
        "If it is an archive, unpack it. Otherwise remove any password. Save the table as CSV if it still fails."
    )


def _stop_past(reader: subprocess.Popen[bytes], most: int) -> bool:
    """Wait for it to end, and return whether it had to be stopped."""
    import psutil

    try:
        with suppress(psutil.Error):
            process = psutil.Process(reader.pid)
            while reader.poll() is None:
                # On Windows, a virtual environment's python starts the real one as a child.
                family = [process, *process.children()] if sys.platform == "win32" else [process]
                if sum(one.memory_info().rss for one in family) > most:
                    reader.kill()
                    return True
                time.sleep(0.005)
    except KeyboardInterrupt:
        reader.kill()
        raise
    return False
