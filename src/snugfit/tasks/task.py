"""The part of a task that needs a model: encoding, training, scoring and saving. `TaskSpec` is the rest."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Execution, Recipe
from snugfit.data.checks.findings import Finding
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Array, Arrays, Stored, StoreWriter, release
from snugfit.data.store.cache import cached, tokenizer_key
from snugfit.data.store.lexicon import Lexicon
from snugfit.data.store.literals import Literals, TokenRules
from snugfit.data.store.tokens import Tokens
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.inference.predictor import Predictor
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models import quantized
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.speedups.networks import Network, Padded
from snugfit.speedups.tuning import choose_network
from snugfit.tasks.preview import Preview
from snugfit.tasks.round_trip import RoundTrip
from snugfit.utils.messages import Counting

log = logging.getLogger(__name__)
Scores = dict[str, float]
MOST_HEAD_ROWS = 4000
"""That an output layer is fitted on, where fine-tuning follows in any case."""
_BYTES_A_SCORED_ROW = 160
# In fewer rows, too few words repeat.
_ROWS_FOR_A_LEXICON = 10_000


def log_before(split: str, scores: Scores) -> None:
    shown = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
    log.info(f"{'Validation' if split == 'eval' else 'Test'} before training: {shown}")


class Task(ABC):
    """The data in one model's tokens. `recipe` has its lengths settled.

    `lengths` and `train_rows` are of its jobs' rows, of which a long text makes several. `owners` then has the
    data's row for each. `literals` are the special tokens that stay text.
    """

    metric_names: tuple[str, ...]
    literals: Literals
    tokens: Tokens
    lengths: Rows
    train_rows: Rows
    owners: Rows | None = None
    couples_rows = False
    """As its objective does."""
    has_programs = True
    """Whether its objective can run in fixed shapes, for CUDA graphs and XLA."""
    work_factor = 1.0
    """A step's work, as a multiple of one training pass over its rows' `lengths`."""

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        self.splits = splits
        self.source = source
        self.recipe = recipe
        self.rules = TokenRules.of(recipe)
        self.head = source.head_for(splits.schema.spec)
        self.metric_names = (*splits.schema.spec.metrics, "loss")
        self.eval_rows = splits.eval_rows

    @classmethod
    def configure(cls, source: ModelSource, splits: DatasetSplits, recipe: Recipe) -> tuple[ModelSource, Recipe]:
        """The model as this data needs it, and the recipe with the task's own defaults."""
        return source, recipe

    @abstractmethod
    def preview(self) -> Preview:
        """For `snugfit check`."""

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        """Each row's text that the model reads, and any that it generates, as the tokenizer gets them."""
        return [" ".join(row) for row in self.literals.escape_rows(examples.texts)], ()

    def findings(self) -> Iterator[Finding]:
        """Where the tokens are not what the user wrote."""
        round_trip = RoundTrip(self.source, self.literals, self.sides, self.recipe.special_tokens is False)
        for scan in filter(None, (self.splits.data.training, self.splits.data.evaluation)):
            yield from round_trip.findings(scan) if scan.size else ()

    def census(self) -> Array:
        """How often each id occurs."""
        return self.tokens.census()

    @property
    def storage(self) -> str:
        return self.recipe.base_precision or "fp32"

    def _cast_for_saving(self, model: Model) -> str:
        """A generative model is saved in the precision of its base, and a 4-bit one in bf16. Return which."""
        storage = {"4bit": "bf16"}.get(self.storage, self.storage)
        model.to(quantized.DTYPES[storage])
        return storage

    def row_ids(self, rows: Rows) -> Rows:
        """An objective's rows as the training data numbers them."""
        return self.splits.in_file(rows if self.owners is None else self.owners[rows])

    def _stored(self, settings: object, encode: Callable[[Examples], tuple[Arrays, dict[str, int]]]) -> Stored:
        """The data as `encode` turns it into arrays, with the sums of its counts. `settings` are all that it uses."""

        def make(writer: StoreWriter) -> dict[str, Any]:
            counting, totals = Counting("Tokenized", self.splits.size), Counter[str]()
            for examples in chain(self.splits.examples(), self._further_examples()):
                arrays, counts = encode(examples)
                writer.append(arrays | ({"owners": arrays["owners"] + counting.rows} if "owners" in arrays else {}))
                totals.update({name: int(count) for name, count in counts.items()})
                counting.add(len(examples.texts))
            return dict(totals)

        return self._cached(settings, make)

    def _cached(self, settings: object, make: Callable[[StoreWriter], dict[str, Any]]) -> Stored:
        known = tokenizer_key(self.source.tokenizer)
        key = [known, sorted(self.literals.tokens), self.splits.fingerprints, self.splits.schema.task, settings]
        stored, found = cached(known and key, make)
        if found:
            log.info("Tokens:  loaded from the cache")
        return stored

    def common_prefix(self) -> int:
        """The tokens that all training rows have in common at their start, if those are computed only once."""
        return 0

    def _further_examples(self) -> Iterator[Examples]:
        """Rows to tokenize after the labelled ones."""
        yield from ()

    def _lexicon(self) -> Lexicon | None:
        return Lexicon.of(self.source.tokenizer) if self.splits.size >= _ROWS_FOR_A_LEXICON else None

    def _network(self, model: Model, memory: ModelMemory) -> Network:
        """For a model that is not generative."""
        if memory.family:
            return choose_network(model, self.tokens, memory.target, self.head, training=True)
        return Padded(model, memory.device.torch)

    def _owned_by(self, rows: Rows) -> Array:
        """Which of an objective's rows come from these rows of the data."""
        assert self.owners is not None
        wanted = np.zeros(self.splits.size, bool)
        wanted[rows] = True
        owned = wanted[self.owners]
        release(self.owners)
        return owned

    @abstractmethod
    def read_model(self) -> tuple[Model, set[str]]:
        """The model, and the names of the weights that its checkpoint lacks."""

    def use_loss(self, own: object) -> None:  # noqa: B027
        """For a task that takes --loss. `own` is any function of the user's, or says where it is."""

    def use_rewards(self, given: Sequence[object], execution: Execution) -> None:  # noqa: B027
        """In the leader, for a task that takes --reward. `given` is empty if a resumed run does not repeat them."""

    def for_test(self, predictor: Predictor) -> Predictor:
        """The saved model, with whatever else scoring it needs that its files do not hold."""
        return predictor

    def check_teacher(self) -> None:  # noqa: B027
        """For a task that takes --teacher: refuse one that does not suit the data."""

    def take_over(self, model: Model, trained: bool) -> None:  # noqa: B027
        """Ready the model for training. `trained` says that it has an adapter for this very task."""

    @abstractmethod
    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        """The objective, and the speed-ups in it, each checked against the stock model."""

    @abstractmethod
    def trial(self, objective: Any, rows: Rows, limits: Rows) -> Objective:
        """The same objective on the first tokens of a few rows."""

    def writing_cost(self, memory: ModelMemory) -> float:
        """Of the largest row, if scoring makes the model generate."""
        return 0

    def scoring_bytes(self) -> int:
        """What scoring all the validation or test rows holds on the host, beside the model."""
        return _BYTES_A_SCORED_ROW * max(len(self.eval_rows), self.splits.test_size)

    def input_bytes(self, memory: ModelMemory) -> int:
        """What reading images or audio takes of the budget, beside the layers' activations."""
        return 0

    def scored_rows(self, evaluations: int) -> int:
        """In all the run's scoring after its first step."""
        whole, watched = len(self.eval_rows), len(self.splits.watched_rows(self.recipe))
        return evaluations * watched + whole * (watched < whole) + self.splits.test_size

    def read_tokens(self, evaluations: int) -> float:
        """The work of all the run's scoring, in tokens of a forward pass."""
        rows = self.splits.size + len(self.splits.unlabelled_rows)
        return float(self.scored_rows(evaluations) * self.lengths.sum() / rows)

    @abstractmethod
    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        """On these rows of the data."""

    def quick_evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation | None:
        """A cheaper one to use during training, if there is any."""
        return None

    def precompute(self, step_runner: StepRunner) -> Arrays:
        """In every process, with the weights that the run starts from: what training or the report needs of them."""
        return {}

    def use_precomputed(self, arrays: Arrays, objective: Objective) -> None:  # noqa: B027
        """What `precompute` gave, now or before a resume."""

    def compare_with_start(self, assessment: Assessment, split: str, precomputed: Arrays) -> None:  # noqa: B027
        """Add what the report shows of the change since training began."""

    def scores_before(self, step_runner: StepRunner, memory: ModelMemory, memory_plan: MemoryPlan) -> dict[str, Scores]:
        """Those of the untrained model, by `DatasetSplits.scored`'s keys. A new head has none worth showing."""
        return {}

    @abstractmethod
    def assess(self, result: Result) -> Assessment:
        """From the evaluation of all the validation rows."""

    @abstractmethod
    def answers(self, result: Result, rows: Rows) -> Answers:
        """From the evaluation of these rows."""

    @property
    def writes(self) -> bool:
        return False

    def examine(self, step_runner: StepRunner) -> None:  # noqa: B027
        """In every process, with the weights that are kept: measure what `save_beside` needs."""

    def save_beside(self, folder: Path) -> None:  # noqa: B027
        """Write any further files of the model."""

    def hand_back(self, model: Model) -> None:  # noqa: B027
        """Ready the model for use without snugfit, before any adapter is saved or merged."""

    @abstractmethod
    def finish(self, model: Model) -> dict[str, Any]:
        """Ready the merged model and its tokenizer for saving, and return what its manifest needs."""
