"""Text files in the encodings that editors and spreadsheets save, plain or compressed."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from snugfit.data.checks import limits
from snugfit.data.formats.sources import File
from snugfit.errors import DataError

log = logging.getLogger(__name__)
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PACKINGS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ": lzma.open}
_LEGACY = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "iso8859-2", "koi8-r"),
    *("mac-roman", "cp850", "cp866", "cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
# What another encoding's letters look like in Windows-1252: a sign or a capital within a word, or several in a row.
_ODD = re.compile(
    r"[a-z][À-ÞŠŒŽŸ]|[a-zA-Z][¡-³µ¶¸-¿×÷†‡‰ˆ˜ƒ„‚‹›][a-z]|[^\x00-\x7f\xa0“”‘’«»–—…]{3}"  # noqa: RUF001
)
_HEAD, _DETECTED_FROM = 2**18, 2**16
_ASCII = bytes(range(128))


@dataclass(frozen=True)
class TextFile:
    file: File
    encoding: str

    @classmethod
    def at(cls, file: File, encoding: str | None = None) -> "TextFile":
        """`encoding` is for a file that is not Unicode, so one setting serves files of both kinds."""
        with _open(file.path) as raw:
            return cls(file, _encoding(raw, file.name, encoding))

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
                yield line.lstrip("\ufeff") if number > 1 and line.startswith('\ufeff{"') else line

    @contextmanager
    def reading(self) -> Iterator[IO[str]]:
        try:
            with io.TextIOWrapper(_open(self.file.path), self.encoding) as text:
                yield text
        except UnicodeError as error:
            raise DataError(
                f"{self.name} is not readable text ({error}). Save it as UTF-8, or name its encoding with --encoding."
            ) from None
        except READ_ERRORS as error:
            raise DataError(
                f"Cannot read {self.name}: {error}. Check that it is whole, and leave it in place."
            ) from None


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(10)
    unpack = next((unpack for magic, unpack in _PACKINGS.items() if re.match(magic, start)), None)
    return unpack(path) if unpack else path.open("rb")


def _encoding(file: IO[bytes], name: str, given: str | None) -> str:
    head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if given and "\n".encode(given) != b"\n":
        return given
    if b"\n\0" in head or b"\0\n" in head or head.count(0) > len(head) / 4:
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > 4 * min(even, odd) + 1:
            return "utf-16-le" if odd > even else "utf-16-be"
    if len(re.findall(rb"[\0\2-\x08\x0e-\x1a]", head)) > max(2, len(head) / 50):
        raise DataError(
            f"{name} is neither text nor a table that snugfit reads. Save it as CSV (UTF-8), and give that."
        )
    file.seek(0)
    return "utf-8-sig" if _is_utf8(file, name) else given or _legacy_encoding(file, name)


def _is_utf8(file: IO[bytes], name: str) -> bool:
    decoder, run = codecs.getincrementaldecoder("utf-8")(), 0
    try:
        while block := file.read(2**20):
            decoder.decode(block)
            run = 0 if b"\n" in block or b"\r" in block or b"}" in block else run + len(block)
            if run > 4 * limits.ROW:
                raise limits.too_long(name, "line")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _legacy_encoding(file: IO[bytes], name: str) -> str:
    file.seek(0)
    sample, first_bad, bad, good = bytearray(), 0, 0, 0
    lines = (line for part in iter(partial(file.readline, limits.ROW), b"") for line in part.splitlines(keepends=True))
    for number, line in enumerate(lines, 1):
        try:
            good += not line.decode().isascii()
        except UnicodeDecodeError:
            first_bad, bad = first_bad or number, bad + 1
            if len(sample) < _DETECTED_FROM:
                # From a little before its first byte that is not ASCII.
                sample += line[max(0, len(line) - len(line.lstrip(_ASCII)) - 200) :][:2000]
    # A line of a legacy encoding is seldom valid UTF-8 by chance.
    if good > bad / 20:
        raise DataError(
            f"{name}, line {first_bad}, is not UTF-8 like the rest of the file. Retype or remove it; "
            "or, if the whole file has another encoding, name that with --encoding."
        )
    encoding = "cp1252" if _is_western(bytes(sample)) else _detected(bytes(sample), name)
    words = re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", sample.decode(encoding, "ignore"))
    log.warning(
        f"{name} is not UTF-8, so it is read as {encoding.replace('cp125', 'Windows-125')}, with words such as "
        f"{', '.join(map(repr, list(dict.fromkeys(words))[:4]))}. "
        "If those are wrong, name its encoding with --encoding."
    )
    return encoding


def _is_western(sample: bytes) -> bool:
    """Detectors often miss the commonest case, English with a few accents or signs."""
    with suppress(UnicodeDecodeError):
        text = sample.decode("cp1252")
        return len(_ODD.findall(text)) <= 0.15 * len(re.findall(r"[^\x00-\x7f]+", text))
    return False


def _detected(sample: bytes, name: str) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=(*_LEGACY, "utf-8"))["encoding"]
    if not found or found == "utf-8":
        raise DataError(f"Cannot tell the encoding of {name}. Save it as UTF-8, or name its encoding with --encoding.")
    return codecs.lookup(found).name
