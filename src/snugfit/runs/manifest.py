"""model/snugfit.json: how to use a saved model, and which of its files snugfit wrote. An export.json is alike."""

from pathlib import Path
from typing import Any

from snugfit.errors import ModelError
from snugfit.runs.record import FORMAT, check_format
from snugfit.utils import files

NAME = "snugfit.json"


def write(folder: Path, name: str = NAME, /, **content: Any) -> None:
    """Call this last, so that it lists every file."""
    written = sorted({name, *(path.name for path in folder.iterdir())})
    files.write_json(folder / name, {"format_version": FORMAT, **content, "files": written})


def read(folder: Path, name: str = NAME) -> dict[str, Any] | None:
    if not (folder / name).is_file():
        return None
    try:
        content = files.read_json(folder / name)
        check_format(content, folder)
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{folder / name} is damaged ({error}). Copy the model again, whole.") from None
    return content
