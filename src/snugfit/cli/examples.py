"""`snugfit examples`: the data files that the manual's commands read."""

from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from snugfit.errors import FolderError
from snugfit.utils.terminal import printable


def examples(out: str = ".") -> None:
    folder = Path(out).expanduser()
    bundled = [entry for entry in _entries(files("snugfit") / "examples") if entry.name != "README.md"]
    contents = {path: content for entry in bundled for path, content in _contents(entry, folder)}
    try:
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content:
                raise FolderError(f"{path} exists and differs from the example. Choose another folder with --out.")
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise FolderError(
            f"Cannot write {error.filename}: {error.strerror}. Choose another folder with --out."
        ) from error
    print(printable("\n".join(str(folder / entry.name) for entry in bundled)))


def _entries(folder: Traversable) -> list[Traversable]:
    return sorted(folder.iterdir(), key=lambda entry: entry.name)


def _contents(entry: Traversable, folder: Path) -> Iterator[tuple[Path, bytes]]:
    if entry.is_file():
        yield folder / entry.name, entry.read_bytes()
    for inner in _entries(entry) if entry.is_dir() else ():
        yield from _contents(inner, folder / entry.name)
