"""What a folder of data holds, and what its splits are called."""

from pathlib import Path

from snugfit.data.formats.sources import is_litter

TRAINING, VALIDATION, TEST = ("train", "training"), ("dev", "validation", "valid", "val", "eval"), ("test", "testing")
SPLITS = {*TRAINING, *VALIDATION, *TEST}


def entries_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_litter(path.name))


def files_under(folder: Path) -> list[Path]:
    """At any depth. A subfolder of its own may be a link."""
    found = (path for entry in entries_in(folder) for path in (sorted(entry.rglob("*")) if entry.is_dir() else [entry]))
    return [path for path in found if path.is_file() and not any(map(is_litter, path.relative_to(folder).parts))]
