"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import gzip
import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from snugfit.errors import DataError

log = logging.getLogger(__name__)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def at(cls, path: Path) -> "TextFile":
        with _open(path) as file:
            return cls(path, _encoding(file, path))

    def lines(self) -> Iterator[str]:
        """Lines with their ends, every kind of which reads as a line feed."""
        try:
            with io.TextIOWrapper(_open(self.path), self.encoding) as file:
                yield from file
        except UnicodeError as error:
            raise DataError(f"{self.path} is not readable text ({error}). Save it as UTF-8.") from None
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error}. Leave it in place while snugfit runs.") from None


def _open(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _encoding(file: IO[bytes], path: Path) -> str:
    head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a workbook or an archive. Save the table as CSV (UTF-8), and give that file.")
    if head.count(0) > len(head) / 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    file.seek(0)
    first_bad, has_utf8 = 0, False
    for number, line in enumerate(file, 1):
        try:
            has_utf8 |= not line.decode().isascii()
        except UnicodeDecodeError:
            first_bad = first_bad or number
    if first_bad and has_utf8:
        raise DataError(f"{path}, line {first_bad}, is not UTF-8 like the rest of the file. Retype or remove it.")
    if first_bad:
        log.warning(f"{path} is not UTF-8, so it is read as Windows-1252. If it is not that, save it as UTF-8.")
    return "cp1252" if first_bad else "utf-8-sig"
