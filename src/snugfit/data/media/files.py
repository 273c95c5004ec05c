"""Finding, opening and identifying a file of either medium."""

import base64
import binascii
import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from snugfit.data.checks.findings import BadRow
from snugfit.errors import shortened


class MediaRow(NamedTuple):
    """What a row of images or audio has in place of texts. All but its `location` is of its content.

    Its two sizes are in the task's `size_units`.
    """

    location: str
    digest: str
    first_size: str
    second_size: str

    @classmethod
    def of(cls, location: str, sizes: tuple[int, int]) -> "MediaRow":
        with opened(location) as file:
            return cls(location, hashlib.file_digest(file, "sha256").hexdigest(), *map(str, sizes))


def is_inline(location: str) -> bool:
    return location.startswith("data:")


def data_uri(kind: str, content: bytes) -> str:
    """`kind` is its media type."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def name_of(location: str) -> str:
    return "the embedded file" if is_inline(location) else shortened(location, 300)


def locate(cell: str, folder: Path | None) -> str:
    """A relative path starts from its table's `folder`, and must stay inside. With no table, it is taken as it is."""
    if is_inline(cell := cell.strip()):
        return cell
    if not cell:
        raise BadRow("no file is given. Give its path, or remove the row.", "missing-file")
    if re.match(r"(?i)[a-z][a-z\d]+://", cell):
        raise BadRow(f"{name_of(cell)} is a URL, which snugfit does not fetch. Download it, and give its path.", "url")
    if folder is None or Path(cell).is_absolute():
        return cell
    relative = Path(os.path.normpath(cell.replace("\\", "/")))
    if relative.parts[:1] == ("..",) or relative.is_absolute():
        raise BadRow(
            f"{name_of(cell)} leads out of the data's folder. Move the file into that folder, or give its absolute "
            "path.",
            "outside-path",
        )
    return str(folder.absolute() / relative)


@contextmanager
def opened(location: str) -> Iterator[io.BufferedReader | io.BytesIO]:
    if is_inline(location):
        try:
            content = base64.b64decode(location.partition(",")[2])
        except (binascii.Error, ValueError) as error:
            raise BadRow(f"the embedded file is not base64 ({error}). Encode it again.", "corrupt-file") from None
        yield io.BytesIO(content)
        return
    try:
        if not Path(location).is_file():  # Reading a pipe or a device might never end.
            raise BadRow(f"there is no file {name_of(location)}. Correct the path.", "missing-file")
        file = Path(location).open("rb")  # noqa: SIM115
    except OSError as error:
        raise BadRow(f"cannot read {name_of(location)} ({error.strerror}). Check the path.", "missing-file") from None
    with file:
        yield file
