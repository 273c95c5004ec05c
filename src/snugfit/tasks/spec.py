"""What snugfit knows of a task without torch. `Task` is the part that needs a model."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from snugfit.config import Recipe
from snugfit.data.checks.findings import Finding, Notes
from snugfit.data.examples import Examples, Texts
from snugfit.data.hashes import normalised
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Row, Table, as_text
from snugfit.errors import SettingsError
from snugfit.metrics import Array

if TYPE_CHECKING:
    from snugfit.inference.predictor import Predictor
    from snugfit.models.source import ModelSource
    from snugfit.tasks.task import Task

QUESTION_KINDS = ("unanswerable", "answerable")
MANY_LABELS = 10
EPOCHS = {"fast": 1, "balanced": 3, "best": 5}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
Reader = Callable[[Row], tuple[tuple[str, ...], Any]]
"""From a row to its texts and its target. It raises `DataError` for a bad one."""


class TaskSpec(ABC):
    """One instance stands for a task. The defaults suit an encoder with a new head, which reads texts from columns."""

    name: ClassVar[str]
    auto_class: ClassVar[str]
    """The transformers class that loads its model."""
    pipeline: ClassVar[str]
    """Its pipeline on the Hub."""
    library: ClassVar[str] = "transformers"
    """The one that the Hub offers to load it with."""
    baseline: ClassVar[str | None] = None
    """What its scores are held against, if that is not a constant answer."""
    parameters: ClassVar[frozenset[str]] = frozenset(["top_k"])
    """Those that the server takes for it, beside the ones for generation."""
    view: ClassVar[str] = "snugfit.serving:static/view.js"
    """The script that shows its answers on the served page, as PACKAGE:FILE. `serving/static/page.js` says how."""
    metrics: ClassVar[Mapping[str, int]]
    """Each with MAXIMISE or MINIMISE. The first is the default, and every task also has `loss`."""
    extra_metrics: ClassVar[tuple[str, ...]] = ()
    """Those of `metrics.extra` that --metric may name."""
    settings: ClassVar[frozenset[str]] = frozenset()
    """Which it takes of the settings that only some tasks do: see `training.validation`."""

    models: ClassVar[tuple[str, str]] = ("distilbert/distilbert-base-uncased", "FacebookAI/roberta-base")
    """The defaults for a CPU, and for an accelerator."""
    multilingual_models: ClassVar[tuple[str, ...]] = (MULTILINGUAL_MINILM, "FacebookAI/xlm-roberta-base")
    """The same for text that is not English. Without them, the language is not looked at."""
    earlier_models: ClassVar[tuple[str, str] | None] = None
    """Where `models` were others before format 8, for a stored sweep that goes on."""
    fast_model: ClassVar[str | None] = MINILM
    batch_size: ClassVar[int] = 32
    has_new_head: ClassVar[bool] = True
    highest_lr: ClassVar[float] = math.inf
    """That its default may be, without LoRA."""
    highest_lora_lr: ClassVar[float] = math.inf
    epochs: ClassVar[Mapping[str, int]] = EPOCHS
    """The default, by preset."""
    held_out: ClassVar[float | None] = None
    """The default share of validation rows, if it does not depend on their number."""

    label_form: ClassVar[Literal["class", "classes", "numbers"] | None] = None
    """What a row's target is, if all are arrays of one shape: a class's number, a boolean for each, or numbers."""
    needs_targets: ClassVar[bool] = False
    """Whether scoring needs a column of them even for a model that snugfit did not train."""
    reads_plain_text: ClassVar[bool] = False
    reads_words: ClassVar[bool] = False
    """Whether a row is one text, or a list of its words; a file may then have a word a line."""
    reads_pairs: ClassVar[bool] = False
    """Whether it knows what to do with a table of chosen and rejected answers, in which prompts rightly repeat."""
    target_noun: ClassVar[str] = "targets"
    extra_columns: ClassVar[tuple[str, ...]] = ()
    """Those that it reads whenever they are there."""

    generates: ClassVar[bool] = False
    takes_conversations: ClassVar[bool] = False
    needs_lora: ClassVar[bool] = False
    medium: ClassVar[Literal["images", "audio"] | None] = None
    """What its model reads in place of text. A row's texts are then a `MediaRow`."""
    size_units: ClassVar[tuple[str, str]] = ("characters", "words")

    @property
    def has_array_targets(self) -> bool:
        return self.label_form is not None

    @property
    def takes_generation_options(self) -> bool:
        return "prompt" in self.settings

    @abstractmethod
    def task_class(self) -> "type[Task]":
        """This may import torch."""

    @abstractmethod
    def predictor_class(self) -> "type[Predictor]":
        """What loads a saved model of this task. Its module must not import torch, which an export does without."""

    def overfits_early(self, schema: Schema) -> bool:
        """If so, a small model's layers learn at a lower rate, and its output layer at a higher one."""
        return False

    def is_few_shot(self, scan: Scan, recipe: Recipe) -> bool | None:
        """The default for --few-shot, where nothing rules it out. None leaves it to the rule for texts."""
        return None

    def check_recipe(self, recipe: Recipe) -> None:  # noqa: B027
        """Raise `SettingsError` for what else the task cannot take."""

    # Reading a table.

    @abstractmethod
    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        """The ways to read the table for this task, or for another that shares this method.

        If the recipe names the task, there must be one, or a `DataError`.
        """

    @abstractmethod
    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader: ...

    @abstractmethod
    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        """A trained model's schema, with another table's names for the columns."""

    def keeping_labels(self, schema: Schema, known: Sequence[str]) -> Schema:
        """For a task that takes --keep-labels: with the `known` labels of the model that the run starts from."""
        return schema

    def with_unknown_labels(self, table: Table, schema: Schema) -> Schema:
        """With the table's labels that the model lacks, after its own."""
        raise SettingsError(f"--unknown-labels is for classification and multi-label, not {self.name}. Leave it out.")

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:  # noqa: B027
        """Raise what the predictor would, for a table that lacks the columns to predict from."""

    def needs_every_text(self, schema: Schema) -> bool:
        """Whether one text cannot stand for all the text columns."""
        return True

    def contents(self, rows: Texts) -> Texts:
        """What tells rows apart, in a fingerprint and among duplicates."""
        return rows

    def sizes(self, rows: Texts, plain: Sequence[str]) -> Array:
        """Each row's, in `size_units`. `plain` has its contents, joined and normalised."""
        words = [text.count(" ") + len(row) if text else 0 for row, text in zip(rows, plain, strict=True)]
        return np.stack([[*map(len, map("".join, rows))], words], axis=1).astype(np.int32)

    def group_column(self, schema: Schema, sample: Sample) -> str | None:
        """The default for --split-by."""
        return None

    def class_names(self, schema: Schema) -> Sequence[str]:
        """What `classes` counts."""
        return schema.labels

    def classes(self, schema: Schema, examples: Examples, counts: Counter[str]) -> Array:
        """What the split keeps even: a number or a row of them for each row. It also adds them to the counts."""
        targets, names = examples.targets, self.class_names(schema)
        classes = targets if self.has_array_targets else np.array([bool(target) for target in targets], np.int8)
        if names:
            found = classes.sum(0) if classes.ndim > 1 else np.bincount(classes)
            counts.update({names[place]: int(found[place]) for place in np.flatnonzero(found).tolist()})
        return classes

    def groups(self, schema: Schema, rows: Sequence[Row], examples: Examples) -> Sequence[str] | None:
        """For each row, a text that it shares with the rows that the split must keep it with. None for its own."""
        passage = next((name for name in schema.text_columns if name.lower() in ("context", "passage")), "")
        if len(schema.text_columns) < 2 or passage not in rows[0][1]:
            return None
        given = zip(rows, examples.texts, strict=True)
        return [normalised(as_text(cells[passage])) or "".join(texts) for (_, cells), texts in given]

    def has_corpus(self, schema: Schema) -> bool:
        """Whether rows are queries, which are scored by a search among all the table's documents."""
        return False

    def documents(self, schema: Schema, examples: Examples) -> Iterator[str]:
        """Those that these rows add to the corpus."""
        yield from ()

    def assumptions(self, scan: Scan, recipe: Recipe) -> Iterator[Finding]:
        """Where another reading of the training data is likely too."""
        yield from ()

    def faults(self, scan: Scan) -> Iterator[Finding]:
        """What else is wrong across the rows of any file."""
        yield from ()

    def faults_between(self, first: Scan, second: Scan, use: str) -> Iterator[Finding]:
        """What else two files share. `use` is what the first is for."""
        yield from ()

    # Showing and using.

    def describe_targets(self, scan: Scan) -> str | None:
        """In place of the counts of classes."""
        return None

    @abstractmethod
    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        """A row for the report: its `texts`, its target as `expected`, and any `spans` in its last text."""

    def shown_media(self, texts: Sequence[str]) -> list[str]:
        """Small copies of a row's images or audio for the report, as data URIs."""
        return []

    def served_input(self, given: Any) -> str:
        """For a task with a `medium`: what the predictor gets for an input in a request. It is never a path."""
        raise NotImplementedError

    def opens(self, source: "ModelSource") -> bool:
        """Whether a model that snugfit did not train is clearly for this task, or for one that shares its predictor."""
        return False

    def hub_task(self, schema: Schema) -> str:
        """For the model card."""
        return self.pipeline

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        """A prediction as the server gives it."""
        return prediction

    def chat_input(self, schema: Schema, messages: list[dict[str, Any]]) -> Any:
        """What the model is given for a request to the server's chat route."""
        raise SettingsError(f"This is a {self.name} model, which does not generate text. Use POST /predict.")

    def stand_ins(self, schema: Schema, lines: Sequence[str]) -> Examples:
        """Rows with no targets, to try an export on where there is no data."""
        return Examples.of([((line,) * max(1, len(schema.text_columns)), ()) for line in lines])

    def portable(self, examples: Examples) -> Examples:
        """Those of these rows that a run folder keeps for checking an export. They name no other file."""
        return examples

    def export_sample(self, examples: Examples, tokenizer: Any) -> tuple[Examples, Examples]:
        """The rows on which an export is scored, and those on which its predictions are compared."""
        return examples, examples

    def agreement(self, own: list[dict[str, Any]], others: list[dict[str, Any]]) -> float:
        """The share of predictions with the same answer, however sure of it each is."""
        return float(np.mean([self.answer(one) == self.answer(other) for one, other in zip(own, others, strict=True)]))

    def answer(self, prediction: dict[str, Any]) -> Any:
        return [prediction[key] for key in ("label", "labels", "text") if key in prediction]
