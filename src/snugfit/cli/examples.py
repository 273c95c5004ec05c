"""`snugfit examples`: the data files that the manual's commands read."""

from importlib.resources import files
from pathlib import Path

from snugfit.errors import FolderError
from snugfit.utils.terminal import printable


def examples(out: str = ".") -> None:
    folder = Path(out).expanduser()
    bundled = [file for file in (files("snugfit") / "examples").iterdir() if file.name != "README.md"]
    contents = {folder / file.name: file.read_bytes() for file in sorted(bundled, key=lambda file: file.name)}
    try:
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content:
                raise FolderError(f"{path} exists and differs from the example. Choose another folder with --out.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            path.write_bytes(content)
    except OSError as error:
        raise FolderError(
            f"Cannot write {error.filename}: {error.strerror}. Choose another folder with --out."
        ) from error
    print(printable("\n".join(map(str, contents))))
