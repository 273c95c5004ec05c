"""All that differs between a run that learns labels and one that learns language."""

from abc import ABC, abstractmethod
from typing import Any

from snugfit.api.corpus import Corpus
from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.tokens import Tokens
from snugfit.engine.job import Job
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.passes import Passes
from snugfit.models.source import Head, Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import Fit

Scores = dict[str, float]


class Course(ABC):
    """A corpus in one model's tokens. `recipe` has its lengths settled. Rows are those of its jobs."""

    head: Head
    metric_names: tuple[str, ...]
    recipe: Recipe
    tokens: Tokens
    lengths: Rows
    train_rows: Rows
    eval_rows: Rows

    def __init__(self, corpus: Corpus, source: ModelSource) -> None:
        self.corpus = corpus
        self.source = source

    @abstractmethod
    def read_model(self) -> tuple[Model, set[str]]:
        """The model, and the names of the weights that its checkpoint lacks."""

    def take_over(self, model: Model, trained: bool) -> None:  # noqa: B027
        """Ready the model for training. `trained` says that it has an adapter for this very task."""

    @abstractmethod
    def job(self, model: Model, memory: ModelMemory) -> tuple[Job, list[str]]:
        """The job, and the speed-ups in it, each checked against the stock model."""

    @abstractmethod
    def trial(self, job: Any, rows: Rows, limits: Rows) -> Job:
        """The same job on the first tokens of a few rows."""

    def writing_cost(self, memory: ModelMemory) -> float:
        """Of the largest row, if scoring makes the model write."""
        return 0

    def read_tokens(self, evaluations: int) -> float:
        """The work of all the run's scoring, in tokens of a forward pass."""
        lengths = self.lengths.sum(1)
        return evaluations * lengths[self.eval_rows].sum() + self.corpus.test_size * lengths.mean()

    @abstractmethod
    def evaluation(self, memory: ModelMemory, fit: Fit) -> Evaluation: ...

    def scores_before(self, passes: Passes, memory: ModelMemory, fit: Fit) -> dict[str, Scores]:
        """Those of the untrained model, by `Corpus.scored`'s keys. A new head has none worth showing."""
        return {}

    @abstractmethod
    def scores(self, result: Result) -> Scores: ...

    @property
    def writes(self) -> bool:
        return False

    def hand_back(self, model: Model) -> None:  # noqa: B027
        """Ready the model for use without snugfit, before any adapter is saved or merged."""

    @abstractmethod
    def finish(self, model: Model) -> dict[str, Any]:
        """Ready the merged model and its tokenizer for saving, and return what its manifest needs."""
