"""A folder for each class, with a file for each text."""

import logging
from collections.abc import Iterator
from pathlib import Path

from snugfit.data.checks import limits
from snugfit.data.formats.folder_contents import SPLITS, entries_in
from snugfit.data.formats.sources import File
from snugfit.data.formats.spool import Spool
from snugfit.data.formats.text_file import TextFile
from snugfit.data.table import PART, Row, Table
from snugfit.errors import DataError, listing

log = logging.getLogger(__name__)
_TABLES = {".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow", ".xlsx"}


def read_folder(folder: Path, files: list[Path], encoding: str | None) -> Table:
    """`files` are all those under it."""
    entries = entries_in(folder)
    classes = [path for path in entries if path.is_dir()]
    paths = [(path, path.relative_to(folder).parts[0]) for path in files if path.parent != folder]
    if (
        len(classes) < 2
        or {path.name.lower() for path in classes} <= SPLITS
        or any(p.suffix in _TABLES for p, _ in paths)
    ):
        raise DataError(
            f"{folder} is a folder, but it does not have a subfolder of texts for each class. Give one of "
            f"{listing(path.name for path in entries)}, or a pattern such as '{folder / '*.csv'}'."
        )
    if unread := sorted({path.name for path in entries} - {label for _, label in paths}):
        log.warning(f"{folder}: these are not folders of texts, so they are not read: {listing(unread)}.")
    spool = Spool.of({"text": _text(path, encoding), "label": label, "file": path.name} for path, label in paths)

    def scan() -> Iterator[Row]:
        return ((place * PART + 1, cells) for place, cells in enumerate(spool))

    return Table(str(folder), ("text", "label", "file"), scan, unit="file", parts=[str(path) for path, _ in paths])


def _text(path: Path, encoding: str | None) -> str:
    with TextFile.at(File(path, str(path)), encoding).reading() as file:
        text = file.read(limits.CELL + 1)
    if len(text) > limits.CELL:
        raise limits.too_long(str(path))
    return text.rstrip("\n")
