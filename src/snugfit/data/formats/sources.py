"""Where data is: the files that a name stands for, standard input, or an iterable."""

import glob
import hashlib
import re
import shutil
import sys
from collections.abc import Iterable, Sequence, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from os import PathLike
from os.path import exists, expanduser, isfile
from pathlib import Path
from typing import Any

from snugfit.data.formats.hub import dataset_rows, is_dataset
from snugfit.data.formats.spool import Spool
from snugfit.data.store.cache import scratch
from snugfit.errors import DataError

Source = Any
"""A name as `files_of` takes it, a list of paths, an iterable of dicts, a dict of lists, or a library's table."""
# Smaller files are read again in a second or two.
LARGE_BYTES = 8 * 2**20
_TEXTS = re.compile(r"(?<![a-z])(texts?|sentences?|words|tokens|data|docs|reviews|tweets|inputs?|x)(?![a-z])", re.I)


@dataclass(frozen=True)
class File:
    """`part` is the sheet, the key or the split named after a #. `holder` keeps a temporary copy alive."""

    path: Path
    name: str
    part: str | None = None
    holder: object = None

    @property
    def suffixes(self) -> set[str]:
        """With that of any compression."""
        return {suffix.lower() for suffix in self.path.suffixes[-2:]}


def settled(source: Source, most: int | None = None) -> Source:
    """A source that can be read more than once. `most` limits the rows drawn from an iterable with no length."""
    if isinstance(source, str | PathLike):
        path = Path(expanduser(source))
        if source == "-" or (exists(path) and not (path.is_file() or path.is_dir())):
            return _copied(path, source == "-")
    elif _are_paths(source):
        return list(map(settled, source))
    elif isinstance(source, Iterable) and not isinstance(source, Sized | Spool):
        return Spool.of(dataset_rows(source) if is_dataset(source) else source, most)
    return source


def _are_paths(source: Source) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(isinstance(one, PathLike | File) for one in source)


def _copied(path: Path, is_input: bool) -> File:
    name, holder = "standard input" if is_input else str(path), scratch()
    if path.is_char_device() or (is_input and (sys.stdin is None or sys.stdin.isatty())):
        raise DataError(f"{name} is a terminal or a device, not data. Pipe the rows in, or give a file.")
    copy = Path(holder.name, "input" if is_input else path.name)
    try:
        with nullcontext(sys.stdin.buffer) if is_input else path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
    except OSError as error:
        raise DataError(
            f"Cannot copy {name} to {copy.parent}: {error}. Save it to a file, and give the file."
        ) from None
    return File(copy, name, holder=holder)


def files_of(source: Source) -> list[File] | None:
    """For a path, a pattern such as `parts/*.csv`, `book.xlsx#Sheet`, or a list of paths. They need not exist."""
    if isinstance(source, File):
        return [source]
    if _are_paths(source):
        return [file for item in source for file in files_of(item) or ()]
    if not isinstance(source, str | PathLike):
        return None
    name = str(expanduser(source))
    whole, _, part = name.rpartition("#")
    if not exists(name) and whole and exists(whole):
        return [File(Path(whole), name, part)]
    paths = [name] if exists(name) else sorted(filter(isfile, glob.glob(name, recursive=True)))
    return [File(Path(path), str(Path(path))) for path in paths or [name]]


def is_litter(name: str) -> bool:
    """What a file manager leaves in a folder."""
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def paths_of(*sources: Source) -> set[Path]:
    """Of the files that these name, with links followed."""
    return {file.path.resolve() for source in sources for file in files_of(source) or ()}


def file_of(source: Source) -> File | None:
    """If it is a single one."""
    found = files_of(source) or ()
    return found[0] if len(found) == 1 else None


def label_file(source: Source, label: Sequence[str] | None) -> File | None:
    """The file that --label names in place of a column."""
    # A bare name may be a column's, with some file of that name in the working folder.
    if not (label and len(label) == 1 and re.search(r"[./\\]", label[0]) and file_of(source)):
        return None
    return file_of(label[0]) if isfile(expanduser(label[0])) else None


def labels_beside(file: File) -> File | None:
    """Such as train_labels.txt for train_text.txt, or train.labels for train.txt."""
    name, stem = file.path.name, file.path.stem
    if not file.suffixes <= {".txt", ".text", ".in", ".words", ".gz"} and file.path.suffix.lower() != ".txt":
        return None
    names = ["label", "seq.out"] if name == "seq.in" else []
    for word in ("labels", "label", "tags", "targets", "y"):
        names += [_TEXTS.sub(word, name), f"{stem}.{word}", f"{stem}.{word}.txt", f"{stem}_{word}.txt"]
    paths = (file.path.parent / other for other in names if other != name)
    return next((File(path, str(path)) for path in paths if isfile(path)), None)


def identity(source: Source, labels: File | None) -> list[list[str]] | None:
    """The names and the content of large files. None for any other source."""
    found = files_of(source) or []
    found += filter(None, [labels or (labels_beside(found[0]) if found else None)])
    if any(file.path.parent.name == "qrels" for file in found):  # Their texts are in other files.
        return None
    with suppress(OSError):
        if sum(file.path.stat().st_size for file in found) >= LARGE_BYTES:
            return [[file.name, _digest(file.path)] for file in found]
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_name(source: Source) -> str:
    """For a run's folder. A pattern, or a file named for its split, takes the name of the folder that it is in."""
    found = files_of(source) if isinstance(source, str | PathLike) else None
    if not found or found[0].name == "-":
        return "data"
    path = found[0].path.resolve()
    name = path.name.partition(".")[0] if exists(path) else re.split("[.:#]", path.name)[0]
    return (path.parent.name if name == "train" or len(found) > 1 else name) or "data"
