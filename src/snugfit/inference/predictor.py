"""Open a saved model as the kind that it is."""

from pathlib import Path

from snugfit.config import Execution
from snugfit.config.settings import LANGUAGE_TASKS
from snugfit.inference.label_predictor import LabelPredictor
from snugfit.inference.language_predictor import LanguagePredictor
from snugfit.models.source import ModelSource
from snugfit.runs import manifest

Predictor = LabelPredictor | LanguagePredictor


def open_predictor(name: str, execution: Execution, base: int | None = None) -> Predictor:
    """`base` is the memory that the process held before any model, if that was measured earlier."""
    source = ModelSource.open(name)
    stored = manifest.read(Path(source.name)) or {}
    if "schema" in stored:
        writes = stored["schema"]["task"] in LANGUAGE_TASKS
    else:
        writes = source.outline.writes and not any(
            "Classification" in kind for kind in source.config.architectures or ()
        )
    return (LanguagePredictor if writes else LabelPredictor).load(source, stored, execution, base)
