"""Tagging and extractive question answering."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.config import Recipe
from snugfit.data import tags
from snugfit.data.checks.findings import Notes
from snugfit.data.examples import Examples
from snugfit.data.hashes import normalised
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns
from snugfit.data.schema.names import ANSWER_START_NAMES
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Row, Table
from snugfit.metrics import Array
from snugfit.tasks.registry import MAXIMISE
from snugfit.tasks.spans.answer_reader import AnswerReader
from snugfit.tasks.spans.entity_reader import EntityReader
from snugfit.tasks.spans.schema import match_span_texts, match_spans, question_readings, tagging_readings
from snugfit.tasks.spec import QUESTION_KINDS, Reader, TaskSpec

if TYPE_CHECKING:
    from snugfit.inference.predictor import Predictor
    from snugfit.models.source import ModelSource
    from snugfit.tasks.spans.problem import SpanProblem
    from snugfit.tasks.task import Task


class SpanSpec(TaskSpec):
    """A model gives each token a few logits, and reads a long text in windows."""

    settings = frozenset(["head_factor", "stride"])
    batch_size = 16
    problem: ClassVar[str]
    """Where its `SpanProblem` is, as MODULE:CLASS."""

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.spans.task:SpanTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.spans.predictor:SpanPredictor")

    def problem_class(self) -> "type[SpanProblem]":
        return resolve_name(self.problem)

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:
        match_span_texts(table, schema, text)

    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        return match_spans(table, schema, text, label)

    def opens(self, source: "ModelSource") -> bool:
        return source.was_saved_as(self.auto_class.removeprefix("AutoModelFor"))


class TaggingSpec(SpanSpec):
    name = "tagging"
    view = "snugfit.tasks.spans:view.js"
    problem = "snugfit.tasks.spans.tagging:Tagging"
    auto_class = "AutoModelForTokenClassification"
    pipeline = "token-classification"
    parameters = frozenset(["aggregation_strategy"])
    metrics = dict.fromkeys(["entity_f1", "entity_precision", "entity_recall"], MAXIMISE)
    settings = SpanSpec.settings | {"label_names"}
    reads_words = True

    def overfits_early(self, schema: Schema) -> bool:
        return True

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        return tagging_readings(table, sample.cells, recipe, outline)

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        return EntityReader(table, schema, notes).read

    def class_names(self, schema: Schema) -> Sequence[str]:
        return tags.types_of(schema.labels)

    def classes(self, schema: Schema, examples: Examples, counts: Counter[str]) -> Array:
        """Which types occur in each row."""
        kinds, names = [[kind for _, _, kind in entities] for entities, _ in examples.targets], self.class_names(schema)
        counts.update(kind for row in kinds for kind in row)
        return np.array([[name in present for name in names] for present in map(set, kinds)])

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        named = ", ".join(f"{texts[0][start:end]} ({kind})" for start, end, kind in target[0])
        return {"texts": texts, "expected": named, "spans": target[0]}

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        names = {"label": "entity_group", "text": "word"}
        return [{names.get(name, name): value for name, value in entity.items()} for entity in prediction["entities"]]

    def stand_ins(self, schema: Schema, lines: Sequence[str]) -> Examples:
        return Examples.of([((line,), ((), None)) for line in lines])

    def answer(self, prediction: dict[str, Any]) -> Any:
        return [(entity["start"], entity["end"], entity["label"]) for entity in prediction["entities"]]


class ExtractiveQaSpec(SpanSpec):
    name = "extractive-qa"
    view = "snugfit.tasks.spans:view.js"
    problem = "snugfit.tasks.spans.extractive_qa:ExtractiveQa"
    auto_class = "AutoModelForQuestionAnswering"
    pipeline = "question-answering"
    metrics = dict.fromkeys(["f1", "exact_match"], MAXIMISE)
    needs_targets = True
    target_noun = "answers"
    extra_columns = (*ANSWER_START_NAMES, "is_impossible")

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        return question_readings(table, sample.cells, recipe, outline)

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        return AnswerReader(table, schema, notes).read

    def class_names(self, schema: Schema) -> Sequence[str]:
        return QUESTION_KINDS

    def groups(self, schema: Schema, rows: Sequence[Row], examples: Examples) -> Sequence[str] | None:
        return [normalised(passage) for _, passage in examples.texts]

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        spans = [[start, start + len(text), ""] for start, text in target[:1]]
        return {"texts": texts, "expected": " | ".join(dict.fromkeys(text for _, text in target)), "spans": spans}

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        answers = [
            {"answer": one["answer"], "score": one["score"], "start": one["start"] or 0, "end": one["end"] or 0}
            for one in [prediction, *prediction.get("others", ())][:top_k]
        ]
        return answers if top_k and top_k > 1 else answers[0]

    def answer(self, prediction: dict[str, Any]) -> Any:
        return prediction["answer"]


def problem_class(schema: Schema) -> "type[SpanProblem]":
    spec = schema.spec
    assert isinstance(spec, SpanSpec)
    return spec.problem_class()
