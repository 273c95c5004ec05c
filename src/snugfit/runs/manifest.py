"""model/snugfit.json: how to use a saved model, and which of its files snugfit wrote. An export.json is alike."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from snugfit.errors import ModelError
from snugfit.runs.record import FORMAT, check_format
from snugfit.utils import files

NAME = "snugfit.json"


def write(folder: Path, name: str = NAME, /, **content: Any) -> None:
    """Call this last, so that it lists every file."""
    written = sorted({name, *(path.name for path in folder.iterdir())})
    files.write_json(folder / name, {"format_version": FORMAT, **content, "files": written})


def damage(folder: Path) -> str | None:
    """What is wrong with the files that snugfit wrote there, if one is missing or cut short."""
    name = NAME
    try:
        for name in [NAME, *files.read_json(folder / NAME)["files"]]:
            if name.endswith(".safetensors"):
                safe_open(folder / name, "numpy")
            elif name.endswith(".json"):
                files.read_json(folder / name)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError):
        return f"{folder / name} is {'damaged' if (folder / name).exists() else 'missing'}"
    return None


def written(folder: Path) -> set[str]:
    """The names of the files that snugfit wrote there, as far as they are known."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return set(files.read_json(folder / NAME)["files"])
    return {NAME}


def read(folder: Path, name: str = NAME) -> dict[str, Any] | None:
    if not (folder / name).is_file():
        return None
    try:
        content = files.read_json(folder / name)
        check_format(content, folder)
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{folder / name} is damaged ({error}). Copy the whole model again.") from None
    return content
