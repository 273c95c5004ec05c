"""Embedding and reranking."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.config import Recipe
from snugfit.data.checks.faults import finding_at
from snugfit.data.checks.findings import Finding, Notes
from snugfit.data.corpus import document_keys
from snugfit.data.examples import Examples
from snugfit.data.formats.retrieval import GRADES
from snugfit.data.hashes import normalised
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Row, Table
from snugfit.errors import SettingsError, plural
from snugfit.metrics import Array, ranking
from snugfit.tasks.registry import MAXIMISE
from snugfit.tasks.search import schema as forms
from snugfit.tasks.search.reader import SearchReader
from snugfit.tasks.search.schema import CLASSES, RETRIEVAL, SCORES
from snugfit.tasks.spec import MINILM, MULTILINGUAL_MINILM, Reader, TaskSpec

if TYPE_CHECKING:
    from snugfit.inference.predictor import Predictor
    from snugfit.models.source import ModelSource
    from snugfit.tasks.task import Task

CORRELATIONS = ("spearman", "pearson")
LOSSES = ("listwise", "pointwise")
# An export's embedding agrees with the original's from this cosine, and its score within this share of the spread.
_SAME_DIRECTION, _NEAR = 0.99, 0.1
_RERANKED_ROWS = 50


class SearchSpec(TaskSpec):
    view = "snugfit.tasks.search:view.js"
    library = "sentence-transformers"
    baseline = "BM25 keyword search"
    parameters = frozenset[str]()
    metrics = dict.fromkeys([*ranking.NAMES, *CORRELATIONS], MAXIMISE)
    fast_model = None
    has_new_head = False
    # A pretrained search model forgets at the rates that suit a new classifier.
    highest_lr = 5e-5
    held_out = 0.1
    needs_targets = True
    extra_columns = (GRADES,)

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.label_smoothing:
            raise SettingsError(f"--label-smoothing does not apply to {self.name}. Leave it out.")

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        return forms.search_readings(table, sample.cells, recipe, outline)

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        return SearchReader(table, schema, notes).read

    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        return forms.match_schema(table, schema, text, label)

    def class_names(self, schema: Schema) -> Sequence[str]:
        return ("positives", "negatives") if schema.kind == RETRIEVAL else ()

    def classes(self, schema: Schema, examples: Examples, counts: Counter[str]) -> Array:
        for positives, negatives, _ in examples.targets if schema.kind == RETRIEVAL else ():
            counts.update(positives=len(positives), negatives=len(negatives))
        return document_keys(examples.targets) if schema.kind == CLASSES else np.zeros(len(examples.texts), np.int8)

    def groups(self, schema: Schema, rows: Sequence[Row], examples: Examples) -> Sequence[str] | None:
        return [normalised(texts[0]) for texts in examples.texts]

    def has_corpus(self, schema: Schema) -> bool:
        return schema.kind != SCORES

    def documents(self, schema: Schema, examples: Examples) -> Iterator[str]:
        if schema.kind == CLASSES:
            return (text for (text,) in examples.texts)
        return (text for positives, negatives, _ in examples.targets for text in (*positives, *negatives))

    def faults_between(self, first: Scan, second: Scan, use: str) -> Iterator[Finding]:
        if use != "training" or not first.schema.kind == second.schema.kind == RETRIEVAL:
            return
        known = {key for keys in _positives(first) for key in keys}
        if len(rows := np.flatnonzero([not known.isdisjoint(keys) for keys in _positives(second)])):
            text = (
                f"{len(rows):,} of {plural(second.size, 'row')} have a positive that also answers a training query. "
                "They are scored apart too"
            )
            yield finding_at(second, "seen-documents", "note", text, rows)

    def describe_targets(self, scan: Scan) -> str | None:
        if scan.schema.kind == SCORES:
            scores = np.concatenate([part.targets.astype(float) for part in scan.examples()])
            return f"scores from {scores.min():g} to {scores.max():g}"
        if scan.schema.kind == CLASSES:
            return f"{len(np.unique(scan.arrays['classes'])):,} classes, whose texts are each other's positives"
        judged = f"{plural(scan.counts['positives'], 'positive')} and {plural(scan.counts['negatives'], 'negative')}"
        return f"{judged}, in a corpus of {plural(len(scan.corpus), 'document')}"

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        shown = (
            " | ".join(target[0]) if schema.kind == RETRIEVAL else f"{target:g}" if schema.kind == SCORES else target
        )
        return {"texts": texts, "expected": shown}


class EmbeddingSpec(SearchSpec):
    name = forms.EMBEDDING
    auto_class = "AutoModel"
    pipeline = "sentence-similarity"
    settings = frozenset(["hard_negatives", "matryoshka", "query_prompt", "document_prompt"])
    models = (MINILM, "sentence-transformers/all-mpnet-base-v2")
    multilingual_models = (MULTILINGUAL_MINILM, MULTILINGUAL_MINILM)

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.search.embedding:EmbeddingTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.search.predictor:EmbeddingPredictor")

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:
        forms.columns_to_embed(table, text)

    def needs_every_text(self, schema: Schema) -> bool:
        return False

    def opens(self, source: "ModelSource") -> bool:
        is_classifier = source.was_saved_as("ForSequenceClassification")
        return not is_classifier and resolve_name("snugfit.models.sentence_model:has_modules")(source)

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        return prediction["embedding"]

    def stand_ins(self, schema: Schema, lines: Sequence[str]) -> Examples:
        return Examples.of([((line,), ()) for line in lines])

    def agreement(self, own: list[dict[str, Any]], others: list[dict[str, Any]]) -> float:
        first, second = (ranking.unit(np.array([one["embedding"] for one in found])) for found in (own, others))
        return float(((first * second).sum(1) >= _SAME_DIRECTION).mean())


class RerankingSpec(SearchSpec):
    name = forms.RERANKING
    auto_class = "AutoModelForSequenceClassification"
    pipeline = "text-ranking"
    settings = frozenset(["hard_negatives", "loss"])
    models = ("cross-encoder/ms-marco-MiniLM-L6-v2",) * 2
    batch_size = 16

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.search.reranking:RerankingTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.search.predictor:RerankingPredictor")

    def check_recipe(self, recipe: Recipe) -> None:
        super().check_recipe(recipe)
        if recipe.loss not in (None, *LOSSES):
            raise SettingsError(f"reranking has no loss {recipe.loss!r}. Give --loss {' or '.join(LOSSES)}.")

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:
        forms.columns_to_rank(table, text)

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        return {"score": prediction["score"]}

    def stand_ins(self, schema: Schema, lines: Sequence[str]) -> Examples:
        return Examples.of([(pair, ()) for pair in zip(lines, reversed(lines), strict=True)])

    def export_sample(self, examples: Examples, tokenizer: Any) -> tuple[Examples, Examples]:
        """Each query is scored with many documents."""
        if len(examples.texts[0]) == 2:
            return examples, examples
        pairs = [((query, judged[0][0]), ()) for (query,), judged in zip(examples.texts, examples.targets, strict=True)]
        return examples.first(_RERANKED_ROWS), Examples.of(pairs)

    def agreement(self, own: list[dict[str, Any]], others: list[dict[str, Any]]) -> float:
        first, second = ([one["score"] for one in found] for found in (own, others))
        return float(np.isclose(second, first, 1e-4, _NEAR * np.std(first)).mean())


def _positives(scan: Scan) -> Iterator[list[int]]:
    return (document_keys(judged[0]).tolist() for part in scan.examples() for judged in part.targets)
