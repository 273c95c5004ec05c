"""Classification, multi-label classification and regression."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.config import Recipe
from snugfit.data.checks.faults import finding_at
from snugfit.data.checks.findings import Finding, Notes
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema, label_cells
from snugfit.data.schema.matching import Columns, match_texts
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.store import blocks
from snugfit.data.table import Table
from snugfit.tasks.labels.reader import LabelReader
from snugfit.tasks.labels.schema import label_readings, match_schema, with_known_labels, with_unknown_labels
from snugfit.tasks.registry import MAXIMISE, MINIMISE
from snugfit.tasks.spec import MANY_LABELS, MINILM, Reader, TaskSpec

if TYPE_CHECKING:
    from snugfit.inference.predictor import Predictor
    from snugfit.tasks.labels.problem import LabelProblem
    from snugfit.tasks.task import Task

# Two values agree within this share of the values' spread.
_NEAR = 0.05
_VIEW = "snugfit.tasks.labels:view.js"


class LabelSpec(TaskSpec):
    """A model gives each row a few logits. A task of this kind needs only its own `LabelProblem`."""

    auto_class = "AutoModelForSequenceClassification"
    pipeline = "text-classification"
    settings = frozenset(["class_weights", "label_names", "head_factor", "keep", "weight", "loss", "teacher"])
    models = (MINILM, TaskSpec.models[1])
    earlier_models: ClassVar[tuple[str, str] | None] = TaskSpec.models
    problem: ClassVar[str]
    """Where its `LabelProblem` is, as MODULE:CLASS."""

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.labels.task:LabelTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.labels.predictor:LabelPredictor")

    def problem_class(self) -> "type[LabelProblem]":
        return resolve_name(self.problem)

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        return label_readings(table, sample, recipe)

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        return LabelReader(table, schema, notes).read

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:
        match_texts(table, schema, text)

    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        return match_schema(table, schema, text, label)

    def keeping_labels(self, schema: Schema, known: Sequence[str]) -> Schema:
        return with_known_labels(schema, known) if "keep_labels" in self.settings else schema

    def with_unknown_labels(self, table: Table, schema: Schema) -> Schema:
        if self.label_form == "numbers":
            return super().with_unknown_labels(table, schema)
        return with_unknown_labels(table, schema)

    def class_names(self, schema: Schema) -> Sequence[str]:
        return () if self.label_form == "numbers" else schema.labels

    def assumptions(self, scan: Scan, recipe: Recipe) -> Iterator[Finding]:
        if not scan.size:
            return
        name, notes = scan.origin.name, self._other_readings(scan, recipe, scan.schema.label_columns[0])
        yield from (Finding("assumption", "note", f"{name}: {note}.", name) for note in notes)

    def _other_readings(self, scan: Scan, recipe: Recipe, column: str) -> Iterator[str]:
        yield from ()

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        return {"texts": texts, "expected": ", ".join(self.target_names(schema, target))}

    def target_names(self, schema: Schema, target: Any) -> list[str]:
        return [f"{value:g}" for value in target]


class ClassificationSpec(LabelSpec):
    name = "classification"
    view = _VIEW
    label_form = "class"
    settings = LabelSpec.settings | {"keep_labels", "out_of_scope", "few_shot", "fit_head"}
    problem = "snugfit.tasks.labels.classification:Classification"
    metrics = dict.fromkeys(["macro_f1", "accuracy", "mcc"], MAXIMISE)
    extra_metrics = ("auc", "kappa")

    def overfits_early(self, schema: Schema) -> bool:
        return len(schema.labels) < MANY_LABELS

    def _other_readings(self, scan: Scan, recipe: Recipe, column: str) -> Iterator[str]:
        labels = scan.schema.labels
        if not recipe.task and _are_numbers(labels) and len(labels) > 2:
            yield f"the whole numbers in {column!r} are taken as classes. If they are scores, give --task regression"
        if _are_numbers(labels) and labels[0] == "-1" and labels[-1] != "1" and len(labels) > 2:
            yield f"-1 in {column!r} is taken as a class. If it marks unlabelled rows, remove those rows"
        if not recipe.task and label_cells.are_joined_by_spaces(labels):
            yield (
                f"each cell of {column!r} is taken as one label. If a cell holds several labels separated by spaces, "
                "give --task multi-label"
            )

    def target_names(self, schema: Schema, target: Any) -> list[str]:
        return [schema.labels[target]]

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        further = {name: value for name, value in prediction.items() if name == "out_of_scope"}
        return [one | further for one in _ranked(prediction, top_k)]


class MultiLabelSpec(LabelSpec):
    name = "multi-label"
    view = _VIEW
    label_form = "classes"
    settings = LabelSpec.settings | {"keep_labels"}
    problem = "snugfit.tasks.labels.multi_label:MultiLabel"
    metrics = dict.fromkeys(["micro_f1", "macro_f1"], MAXIMISE)
    extra_metrics = ("auc",)

    def _other_readings(self, scan: Scan, recipe: Recipe, column: str) -> Iterator[str]:
        if _are_numbers(scan.schema.labels) and len(scan.schema.label_columns) == 1:
            yield f"the numbers in {column!r} are taken as lists of labels. To name the labels, give --label-names FILE"

    def target_names(self, schema: Schema, target: Any) -> list[str]:
        return list(compress(schema.labels, target))

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        return [one | {"chosen": one["label"] in prediction["labels"]} for one in _ranked(prediction, top_k)]


class RegressionSpec(LabelSpec):
    name = "regression"
    view = _VIEW
    label_form = "numbers"
    problem = "snugfit.tasks.labels.regression:Regression"
    metrics: ClassVar = {"rmse": MINIMISE, "pearson": MAXIMISE, "spearman": MAXIMISE}
    extra_metrics = ("kappa",)

    def _other_readings(self, scan: Scan, recipe: Recipe, column: str) -> Iterator[str]:
        if not recipe.task and not any((block % 1).any() for block in blocks(scan.arrays["classes"])):
            advice = "If they are classes, give --task classification"
            yield f"the whole numbers in {column!r} are taken as scores. {advice}"

    def faults(self, scan: Scan) -> Iterator[Finding]:
        if scan.size <= 10:
            return
        for label, column in zip(scan.schema.labels, scan.arrays["classes"].T, strict=True):
            second, first = np.partition(column, -2)[-2:]
            if first - second > 3 * (second - column.min()):
                text = f"one value of {label!r}, {first:g}, is far above all others. If it is a total, remove that row"
                yield finding_at(scan, "outlier", "warning", text, column.argmax(keepdims=True))

    def describe_targets(self, scan: Scan) -> str | None:
        values = scan.arrays["classes"]
        return f"from {values.min():g} to {values.max():g}, mean {values.mean():.4g}"

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        values = prediction.get("values") or {schema.labels[0]: prediction["value"]}
        return [{"label": label, "score": value} for label, value in values.items()]

    def agreement(self, own: list[dict[str, Any]], others: list[dict[str, Any]]) -> float:
        first, second = ([*map(self.answer, predictions)] for predictions in (own, others))
        return float(np.isclose(second, first, 1e-4, _NEAR * np.std(first, axis=0)).all(1).mean())

    def answer(self, prediction: dict[str, Any]) -> Any:
        return list(prediction["values"].values()) if "values" in prediction else [prediction["value"]]


def problem_of(schema: Schema, fitted: dict[str, Any] | None = None) -> "LabelProblem":
    spec = schema.spec
    assert isinstance(spec, LabelSpec)
    return spec.problem_class()(schema.labels, fitted)


def _are_numbers(labels: Sequence[str]) -> bool:
    return all(label.lstrip("-").isdecimal() for label in labels)


def _ranked(prediction: dict[str, Any], top_k: int | None) -> list[dict[str, Any]]:
    ranked = sorted(prediction["probabilities"].items(), key=lambda item: -item[1])[:top_k]
    return [{"label": label, "score": score} for label, score in ranked]
