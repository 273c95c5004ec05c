"""The splits of a folder that has its own."""

import logging
from contextlib import suppress

from snugfit.data.formats.folder_contents import TEST, TRAINING, VALIDATION
from snugfit.data.formats.media_folders import has_targets, split_folders
from snugfit.data.formats.retrieval import judgment_files
from snugfit.data.formats.sources import File, Source, file_of

log = logging.getLogger(__name__)


def training_split(source: Source) -> Source | None:
    return _split_of(source, TRAINING)


def validation_split(source: Source) -> Source | None:
    return _split_of(source, VALIDATION)


def split_for_testing(source: Source) -> Source | None:
    return _split_of(source, TEST)


def _split_of(source: Source, names: tuple[str, ...]) -> Source | None:
    """The first of these that it has, unless the source names one itself."""
    if not (file := file_of(source)) or file.part is not None:
        return None
    found = {name: File(file.path, file.name, name) for name in judgment_files(file)}
    with suppress(OSError):  # Reading the folder says what is wrong.
        found = found or {name: File(path, str(path)) for name, path in split_folders(file.path).items()}
    split = next((found[name] for name in names if name in found), None)
    if split and split.part is None and not has_targets(split.path):
        log.warning(f"{split.name} has no class folders and no metadata file, so it is not scored.")
        return None
    return split
