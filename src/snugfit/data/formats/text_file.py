"""Text files in the encodings that editors and spreadsheets save, plain or compressed."""

import bz2
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from snugfit.data.checks import limits
from snugfit.data.formats.sources import File
from snugfit.errors import DataError

log = logging.getLogger(__name__)
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_PACKINGS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ": lzma.open}
# Without iso8859-1, which is read as Windows-1252, chardet takes much English for cp850.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "iso8859-2", "koi8-r"),
    *("iso8859-1", "mac-roman", "cp850", "cp866", "cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
# Separators, the end mark of DOS and terminal colours, any of which chardet takes for a sign of a binary file.
_NO_CONTROLS = bytes.maketrans(b"\x01\x1f\x1a\x1b", b"    ")
_HEAD, _BLOCK, _SAMPLE, _BUFFER = 2**18, 2**12, 2**20, 2**16


@dataclass(frozen=True)
class TextFile:
    file: File
    encoding: str

    @classmethod
    def at(cls, file: File, encoding: str | None = None) -> "TextFile":
        """`encoding` is for a file that is not Unicode, so one setting serves files of both kinds."""
        return cls(file, _encoding(file, encoding))

    @property
    def name(self) -> str:
        return self.file.name

    @cached_property
    def head(self) -> str:
        """Enough to tell the format by. Its last line may be cut short."""
        with self.reading() as text:
            return text.read(_HEAD)

    @property
    def first_lines(self) -> list[str]:
        return self.head.split("\n")[: -1 if len(self.head) == _HEAD else None][:2000]

    def lines(self) -> Iterator[str]:
        """Lines with their ends, every kind of which reads as a line feed."""
        with self.reading() as text:
            for number, line in enumerate(iter(partial(text.readline, limits.ROW + 1), ""), 1):
                if len(line) > limits.ROW:
                    raise limits.too_long(f"{self.name}, line {number}", "line")
                yield line.lstrip("\ufeff") if line[0] == "\ufeff" and number > 1 and line[1:3] == '{"' else line

    def holds(self, wanted: str) -> bool:
        with self.reading() as text:
            block = ""
            while more := text.read(_BUFFER):
                if wanted in (block := block[-len(wanted) :] + more):
                    return True
        return False

    @contextmanager
    def reading(self) -> Iterator[IO[str]]:
        try:
            with io.TextIOWrapper(_open(self.file.path), self.encoding) as text:
                yield text
        except UnicodeError as error:
            if self.encoding in ("utf-8", "utf-8-sig"):
                raise _not_utf8(self.file) from None
            raise DataError(
                f"{self.name} is not readable text ({error}). Save it as UTF-8, or name its encoding with --encoding."
            ) from None
        except READ_ERRORS as error:
            raise DataError(
                f"Cannot read {self.name}: {error}. Check that the file is complete, and do not move it while it is "
                "read."
            ) from None


class _Counted(io.RawIOBase):
    """Stops at a file that is blank nearly throughout, which a few compressed kilobytes can make endless."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self.file = file
        self.path = path
        self.size = self.lines = self.content = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self.file.read(len(buffer))
        self.size += len(block)
        self.lines += max(_count(block, b"\n"), _count(block, b"\r"))
        self.content += len(block) - _count(block, b' \t\r\n\0,;"')
        if self.lines > limits.BLANK_LINES + 4 * self.content or self.size > 2 * limits.ROW + 1000 * self.content:
            raise DataError(
                f"{self.path} is nearly all blank: it is past the limit of {limits.BLANK_LINES:,} blank lines or "
                f"{2 * limits.ROW:,} blank characters. Remove them, or export the file again."
            )
        buffer[: len(block)] = block
        return len(block)

    def close(self) -> None:
        self.file.close()
        super().close()


def _count(block: bytes, wanted: bytes) -> int:
    """NumPy counts several times as fast as `bytes` does."""
    codes = np.frombuffer(block, np.uint8)
    return sum([int(np.count_nonzero(codes == code)) for code in wanted if code in block])


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(10)
    unpack = next((unpack for magic, unpack in _PACKINGS.items() if re.match(magic, start)), None)
    return io.BufferedReader(_Counted(unpack(path) if unpack else path.open("rb"), path), _BUFFER)


def _sample(path: Path) -> bytes:
    """The start of the file, and what follows its first byte that is not ASCII, which may come late."""
    with _open(path) as file:
        start = file.read(_BLOCK)
        for block in iter(partial(file.read, _BLOCK), b""):
            if not (start.isascii() and block.isascii()):
                return start + block + file.read(_SAMPLE)
    return start


def _encoding(file: File, given: str | None) -> str:
    import chardet

    sample = _sample(file.path)
    shown = sample if b"\0" in sample else sample.translate(_NO_CONTROLS)
    found = chardet.detect(
        shown, max_bytes=2 * _SAMPLE, include_encodings=_ENCODINGS, prefer_superset=True, compat_names=False
    )["encoding"]
    if found and found.startswith("utf"):
        return found
    if given:
        return given
    if not found:
        raise DataError(
            f"{file.name} is neither text nor a table that snugfit reads. Save it as CSV (UTF-8); or, if it is text, "
            "name its encoding with --encoding."
        )
    # If the file starts as UTF-8, the guess would garble all of it for the sake of one line.
    first = next((line for line in sample.splitlines() if not line.isascii()), None)
    if first and first.decode(errors="ignore").encode() == first:
        raise _not_utf8(file)
    if words := re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", sample[: 2**16].decode(found, "ignore")):
        log.warning(
            f"{file.name} is not UTF-8, so it is read as {found.replace('cp125', 'Windows-125')}, with words such "
            f"as {', '.join(map(repr, list(dict.fromkeys(words))[:4]))}. "
            "If those are wrong, name its encoding with --encoding."
        )
    return found


def _not_utf8(file: File) -> DataError:
    with io.TextIOWrapper(_open(file.path), "utf-8", "surrogateescape") as text:
        lines = enumerate(iter(partial(text.readline, limits.ROW), ""), 1)
        number = next((number for number, line in lines if re.search("[\udc80-\udcff]", line)), 1)
    return DataError(
        f"{file.name}, line {number}, is not UTF-8 like the rest of the file. Retype or remove it; or, if the whole "
        "file has another encoding, name the encoding with --encoding."
    )
