"""What `predict`, `evaluate`, the server and the export need of a saved model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from snugfit.config import Execution, Generation
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns
from snugfit.data.store.literals import TokenRules
from snugfit.data.table import Table
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError
from snugfit.inference.loading import InferenceBudget, refuse_writing
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.source import ModelSource


class Predictor(ABC):
    source: ModelSource
    schema: Schema
    room: InferenceBudget

    @classmethod
    @abstractmethod
    def load(
        cls, source: ModelSource, stored: dict[str, Any], rules: TokenRules, execution: Execution,
        base: int | None, process_group: ProcessGroup,
    ) -> "Predictor":  # fmt: skip
        """`stored` is the manifest, which is empty for a model that snugfit did not train."""

    @property
    def language(self) -> str | None:
        """The one that a speech model was trained on."""
        return None

    def with_prompt(self, prompt: str | None) -> "Predictor":
        refuse_writing(self.schema.task, prompt)
        return self

    def abstaining(self, min_precision: float) -> "Predictor":
        """One that gives no label where it is too unsure."""
        raise SettingsError(f"--min-precision is for classification, not {self.schema.task}. Leave it out.")

    def with_threshold(self, min_score: float) -> "Predictor":
        """One that gives no label under this score."""
        raise SettingsError(f"--min-score is for classification, not {self.schema.task}. Leave it out.")

    def embedding(self, as_query: bool = False, dimensions: int | None = None) -> "Predictor":
        """One that gives each text's `embedding`, cut to so many dimensions."""
        raise SettingsError(f"This is a {self.schema.task} model, which gives no embeddings. Use an embedding model.")

    def ranking(self) -> "Predictor":
        """One that gives a `score` for each pair of a query and a document."""
        raise SettingsError(
            f"This is a {self.schema.task} model, which does not rank documents. Use a reranker or an embedding model."
        )

    def with_rewards(self, given: Sequence[object]) -> "Predictor":
        """One that scores its answers with these."""
        raise SettingsError(f"--reward is for a grpo run, not {self.schema.task}. Leave it out.")

    def suited_to(self, table: Table) -> "Predictor":
        """The one to score this table with, where a model that snugfit did not train may be for several tasks."""
        return self

    def for_own_rows(self, table: Table) -> "tuple[Predictor, Table, tuple[str, ...] | None]":
        """The predictor, the table and the text columns that give predictions for rows like its training data's."""
        return self, table, None

    def files_beside(self) -> Callable[[Path], None]:
        """What writes the further files that an export needs. It does not keep the model in memory."""
        return lambda folder: None

    def serving(self, top_k: int | None = None) -> "Predictor":
        """One for the server, which cuts no prompt short, and gives so many candidates where the task ranks them."""
        return self

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        """How many of these inputs `predict_texts` reads only in part."""
        return 0

    def match(self, table: Table, text: Columns, label: Columns) -> Schema:
        return self.schema.spec.match(table, self.schema, text, label, self.source.outline)

    @abstractmethod
    def predict_texts(
        self, inputs: Sequence[Any], how: Generation | None, watch: Any = None
    ) -> Iterator[dict[str, Any]]:
        """For inputs given in code. A generative model tells `watch` of each row's text as it grows."""

    @abstractmethod
    def requests(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        """A table's rows, for `predict_examples`."""

    @abstractmethod
    def predict_examples(
        self, schema: Schema, parts: Iterable[Examples], how: Generation | None = None
    ) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        """`what` names the rows. With `keeps`, the answers come too."""
