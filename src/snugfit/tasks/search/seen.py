"""The hashes of the documents that were positives in training. A model keeps them, to score those apart."""

from pathlib import Path

import numpy as np

from snugfit.errors import ModelError
from snugfit.metrics import Array
from snugfit.models import hub
from snugfit.models.source import ModelSource
from snugfit.runs import manifest

NAME = "seen-documents.npy"


def write(folder: Path, keys: Array | None) -> None:
    if keys is not None:
        np.save(folder / NAME, keys)


def read(source: ModelSource) -> Array | None:
    """None for a model with no such file."""
    if source.commit and NAME in manifest.written(source.folder):
        hub.download(source.pinned, [NAME], if_there=True)
    try:
        return np.load(source.folder / NAME) if (source.folder / NAME).is_file() else None
    except (OSError, ValueError, EOFError) as error:
        raise ModelError(f"{source.folder / NAME} is damaged ({error}). Copy it again, or remove it.") from None
