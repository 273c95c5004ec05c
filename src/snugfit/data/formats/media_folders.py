"""Images or clips in a folder: one for each class, one for each split, or any with a metadata file."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from os.path import isdir
from pathlib import Path

from snugfit.data.formats.folder_contents import SPLITS, TRAINING, entries_in, files_under
from snugfit.data.formats.sources import File
from snugfit.data.formats.text_file import TextFile
from snugfit.data.media.embedded import medium_of
from snugfit.data.table import PART, Row, Table
from snugfit.errors import DataError, listing

log = logging.getLogger(__name__)

_COLUMNS = {"images": "image", "audio": "audio"}
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")


def split_folders(folder: Path) -> dict[str, Path]:
    """By name. Empty unless it has a training folder of images or clips, or has no other kind of folder."""
    inside = {path.name.lower(): path for path in entries_in(folder) if path.is_dir()} if isdir(folder) else {}  # noqa: PTH112
    found = {name: path for name, path in inside.items() if name in SPLITS}
    # One class among several may be called train.
    is_split = found and (len(found) == len(inside) or (len(found) > 1 and found.keys() & TRAINING))
    return found if is_split and not _metadata(folder) and _medium(files_under(next(iter(found.values())))) else {}


def has_targets(folder: Path) -> bool:
    """A competition's test folder has none."""
    return bool(_metadata(folder)) or any(path.is_dir() for path in entries_in(folder))


def read_media_folder(folder: Path, walk: Callable[[Path], list[Path]], read: Callable[[File], Table]) -> Table | None:
    """None unless most files that `walk` finds are images or clips. Of split folders, it reads the training one."""
    if splits := split_folders(folder):
        if not (name := next((name for name in TRAINING if name in splits), None)):
            raise DataError(f"{folder} has no training split. Give one of {listing(map(str, splits.values()))}.")
        if len(splits) > 1:
            log.info(f"{folder}: the rows are those of {splits[name].name!r}. To use another split's, give its folder.")
        folder = splits[name]
    if not (medium := _medium(paths := walk(folder))):
        return None
    if metadata := _metadata(folder):
        return read(File(metadata, str(metadata)))
    if medium not in _COLUMNS:
        raise DataError(f"{folder} holds {medium}, which snugfit cannot train on. Give it texts, images or audio.")
    kept = [path for path in paths if medium_of(path.name) == medium]
    labels = [path.relative_to(folder).parts[0] * (path.parent != folder) for path in kept]
    if len({*labels}) < 2 and (tables := [str(path) for path in entries_in(folder) if path.suffix in _TABLES]):
        raise DataError(
            f"{folder} has no subfolder for each class. Give the table that lists its files: {listing(tables)}."
        )
    if others := [str(path.relative_to(folder)) for path in paths if medium_of(path.name) != medium]:
        log.warning(f"{folder}: these files are not {medium}, so they are not read: {listing(others)}.")
    return _table(str(folder), medium, kept, labels)


def read_media_file(file: File) -> Table | None:
    """One image or clip, as a row."""
    medium = medium_of(file.path.name)
    return _table(file.name, medium, [file.path], [""]) if medium and medium in _COLUMNS else None


def read_ljspeech(text: TextFile, folder: Path) -> Table | None:
    """Lines of ID|text|normalised text, with no header and no quoting, beside wavs/ID.wav. The last text is read."""
    first, bar, _ = text.head.partition("\n")[0].partition("|")
    if not (bar and len(first) < 200 and (folder / "wavs" / f"{first}.wav").is_file()):
        return None

    def scan() -> Iterator[Row]:
        for number, line in enumerate(text.lines(), 1):
            name, *texts = line.strip().split("|")
            if name:
                yield number, {"audio": f"wavs/{name}.wav", "transcription": next(filter(None, texts[::-1]), "")}

    return Table(text.name, ("audio", "transcription"), scan, unit="line")


def _table(name: str, medium: str, paths: list[Path], labels: list[str]) -> Table:
    columns = (_COLUMNS[medium], "label")[: 1 + any(labels)]

    def scan() -> Iterator[Row]:
        for place, (path, label) in enumerate(zip(paths, labels, strict=True)):
            yield place * PART + 1, dict(zip(columns, (str(path.absolute()), label), strict=False))

    return Table(name, columns, scan, unit="file", parts=[*map(str, paths)])


def _medium(paths: list[Path]) -> str | None:
    """Each image or clip may have a file of notes beside it."""
    counts = Counter(filter(None, (medium_of(path.name) for path in paths))).most_common(1)
    return counts[0][0] if counts and 2 * counts[0][1] >= len(paths) else None


def _metadata(folder: Path) -> Path | None:
    return next((folder / name for name in _METADATA if (folder / name).is_file()), None)
