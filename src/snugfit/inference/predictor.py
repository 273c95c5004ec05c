"""Open a saved model as the kind that it is."""

from pathlib import Path

from snugfit.config import Execution
from snugfit.config.settings import LANGUAGE_TASKS, SPAN_TASKS
from snugfit.inference.label_predictor import LabelPredictor
from snugfit.inference.language_predictor import LanguagePredictor
from snugfit.inference.span_predictor import SpanPredictor
from snugfit.models.source import ModelSource
from snugfit.runs import manifest

Predictor = LabelPredictor | SpanPredictor | LanguagePredictor


def open_predictor(name: str, execution: Execution, base: int | None = None) -> Predictor:
    """`base` is the memory that the process held before any model, if that was measured earlier."""
    source = ModelSource.open(name)
    stored = manifest.read(Path(source.name)) or {}
    if "schema" in stored:
        marks, writes = (stored["schema"]["task"] in tasks for tasks in (SPAN_TASKS, LANGUAGE_TASKS))
    else:
        marks = source.was_saved_as("TokenClassification") or source.was_saved_as("QuestionAnswering")
        writes = source.outline.writes and not source.was_saved_as("Classification")
    kind: type[Predictor] = SpanPredictor if marks else LanguagePredictor if writes else LabelPredictor
    return kind.load(source, stored, execution, base)
