"""Open a saved model as the kind that it is, and score it."""

from snugfit.assessment import Assessment
from snugfit.config import Execution, Generation
from snugfit.config.settings import LANGUAGE_TASKS, SPAN_TASKS
from snugfit.data.examples import stream_examples
from snugfit.data.schema import Schema
from snugfit.data.table import Table
from snugfit.extra_metrics import ExtraMetric
from snugfit.inference.label_predictor import LabelPredictor
from snugfit.inference.language_predictor import LanguagePredictor
from snugfit.inference.span_predictor import SpanPredictor
from snugfit.models.source import ModelSource
from snugfit.runs import manifest

Predictor = LabelPredictor | SpanPredictor | LanguagePredictor


def open_predictor(name: str, execution: Execution, base: int | None = None) -> Predictor:
    """`base` is the memory that the process held before any model, if that was measured earlier."""
    source = ModelSource.open(name)
    stored = manifest.read(source.folder) or {}
    if "schema" in stored:
        marks, writes = (stored["schema"]["task"] in tasks for tasks in (SPAN_TASKS, LANGUAGE_TASKS))
    else:
        marks = source.was_saved_as("TokenClassification") or source.was_saved_as("QuestionAnswering")
        writes = source.outline.writes and not source.was_saved_as("Classification")
    kind: type[Predictor] = SpanPredictor if marks else LanguagePredictor if writes else LabelPredictor
    return kind.load(source, stored, execution, base)


def assess(
    predictor: Predictor, table: Table, schema: Schema, how: Generation | None, extra: ExtraMetric | None = None
) -> Assessment:
    """`schema` is the table's, from the predictor's `match`."""
    found, answers = predictor.assess(schema, stream_examples(table, schema), table.name, how, keeps=bool(extra))
    if extra and answers:
        extra.add_to(found, answers)
    return found
