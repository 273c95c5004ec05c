"""What tagging and extractive-qa share: both mark parts of a text, which they read in overlapping windows."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.store.literals import MARK, TokenRules, encode, unescaped_offsets
from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens, portions
from snugfit.engine.objective import Objective
from snugfit.errors import ModelError, SettingsError
from snugfit.metrics import Array, Scorer
from snugfit.metrics.assessment import Answers, Assessment, Case, worst_rows
from snugfit.models.source import Model, ModelSource
from snugfit.runtime.device import upload
from snugfit.utils.rng import RngKey

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.runtime.program import Program
    from snugfit.speedups.bucketed import Bucketed
    from snugfit.speedups.fixed import Fixed
    from snugfit.speedups.networks import Network


log = logging.getLogger(__name__)
Prediction = dict[str, Any]


@dataclass(frozen=True)
class Window:
    """`offsets` has the characters of each token that has a target, or -1 where it is no part of the marked text."""

    ids: Array
    types: Array
    targets: Array
    offsets: Array


@dataclass(frozen=True)
class Windows:
    """Each row's windows. `cut` counts the rows that lost tokens."""

    rows: list[list[Window]]
    cut: int = 0

    @property
    def owners(self) -> Rows:
        return np.arange(len(self.rows)).repeat([len(row) for row in self.rows])

    @property
    def sequences(self) -> Sequences:
        windows = [window for row in self.rows for window in row]
        ids, types, targets = (Tokens.of([getattr(w, name) for w in windows]) for name in ("ids", "types", "targets"))
        return Sequences(Tokens(ids.ids, types.ids.astype(np.int8), ids.lengths), targets)


@dataclass(frozen=True)
class Whole:
    """A row's tokens before it is cut. `segments` has 0 or 1 for each, and -1 for a special one."""

    ids: Array
    types: Array
    offsets: Array
    segments: Array


@dataclass(frozen=True)
class Examined:
    """What `judge` made of each row, the mean loss, and the predictions for the rows that may be the worst.

    Where it has the rows' `targets`, it has every prediction too.
    """

    judged: Array
    loss: float
    predictions: dict[int, Prediction]
    targets: list[Any]


class SpanProblem(ABC):
    """`fitted` is what the task learnt besides the weights. It is saved with the model."""

    usual_length: ClassVar[int] = 512
    metric_names: ClassVar[tuple[str, ...]]
    first_fitted: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, tokenizer: Any, labels: Sequence[str], max_length: int, stride: int | None, fitted: dict[str, Any],
        rules: TokenRules | None = None,
    ) -> None:  # fmt: skip
        if not tokenizer.is_fast:
            raise ModelError(
                "This model's tokenizer gives no character offsets, which this task needs. Choose a --model with a "
                "fast tokenizer."
            )
        self.tokenizer = tokenizer
        self.literals = (rules or TokenRules()).literals(tokenizer)
        self.labels = labels
        self.candidates = 1
        self.max_length = max_length
        self.stride = max_length // 3 if stride is None else stride
        self.fitted = fitted
        if self.stride >= max_length:
            raise SettingsError(
                f"--stride is the overlap between windows, so it must be under --max-length, {max_length}."
            )

    @classmethod
    def for_training(cls, source: ModelSource, labels: Sequence[str], recipe: Recipe) -> SpanProblem:
        max_length = source.max_length(recipe.max_length, cls.usual_length)
        return cls(source.tokenizer, labels, max_length, recipe.stride, dict(cls.first_fitted), TokenRules.of(recipe))

    @abstractmethod
    def encode(self, examples: Examples) -> Windows: ...

    @abstractmethod
    def weights(self, sequences: Sequences) -> Array:
        """Each window's part of its step's denominator."""

    @abstractmethod
    def losses(self, logits: Tensor, batch: Sequences, smoothing: float) -> Tensor:
        """One for each window, from the logits of the tokens that have a target."""

    @abstractmethod
    def grid_losses(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        """The same from padded rows, whose padding has no target."""

    @abstractmethod
    def read(self, texts: Sequence[str], target: Any, windows: list[Window], logits: list[Array]) -> Prediction:
        """A row's prediction, before any threshold."""

    def decide(self, prediction: Prediction) -> Prediction:
        return prediction

    @abstractmethod
    def judge(self, predictions: Sequence[Prediction], examples: Examples) -> Array:
        """A few numbers for each row, which are all that scoring needs."""

    def prepare(self, parts: Iterator[Examples]) -> None:  # noqa: B027
        """Learn from the training rows what a prediction may be."""

    def tune(self, judged: Array) -> None:  # noqa: B027
        """Learn a threshold from the validation rows."""

    @abstractmethod
    def scorer(self, judged: Array, *, trivial: bool = False) -> Scorer:
        """With `trivial`, for a model that marks nothing."""

    @abstractmethod
    def faults(self, judged: Array) -> Array:
        """How badly wrong each row is; 0 if it is right."""

    @abstractmethod
    def case(self, prediction: Prediction) -> Case:
        """A prediction, for the report."""

    @abstractmethod
    def pair(self, target: Any, prediction: Prediction) -> tuple[Any, Any]:
        """A row's right answer and the model's, in the user's terms."""

    def spelt(self, examined: Examined) -> Answers:
        pairs = [self.pair(target, self.decide(examined.predictions[n])) for n, target in enumerate(examined.targets)]
        return Answers([expected for expected, _ in pairs], [predicted for _, predicted in pairs])

    def assess(self, examined: Examined, what: str) -> Assessment:
        judged = examined.judged
        found = Assessment.of(self.scorer(judged), self.scorer(judged, trivial=True), len(judged))
        if found.scores[name := self.metric_names[0]] <= found.scores[f"{name}_baseline"] < 1:
            log.warning(
                f"On {what}, the model does no better than one that predicts no spans. Try more --epochs or rows."
            )
        faults = self.faults(judged)
        rows = worst_rows(faults * np.isin(np.arange(len(faults)), list(examined.predictions)))
        cases = [{"row": row, **self.case(self.decide(examined.predictions[row]))} for row in rows]
        return replace(found, wrong=int((faults > 0).sum()), cases=cases)

    def wholes(self, texts: Sequence[tuple[str, ...]]) -> Iterator[Whole]:
        for start, end in portions(texts):
            escaped = self.literals.escape_rows(texts[start:end])
            encoded = encode(self.tokenizer, *zip(*escaped, strict=True), return_attention_mask=False, verbose=False)
            for row, parts in zip(encoded.encodings, escaped, strict=True):
                ids, offsets = np.array(row.ids or [self.tokenizer.pad_token_id]), np.array(row.offsets or [(0, 0)])
                segments = np.array([-1 if segment is None else segment for segment in row.sequence_ids] or [-1])
                for segment, text in enumerate(parts):
                    if MARK in text:
                        offsets[segments == segment] = unescaped_offsets(offsets[segments == segment], text)
                types = np.array(row.type_ids) if row.ids and "token_type_ids" in encoded else np.zeros_like(ids)
                yield Whole(ids, types, offsets, segments)

    def slide(self, count: int, room: int) -> list[tuple[int, int]]:
        """Where each window starts and ends among so many tokens."""
        if room < 1:
            raise SettingsError(f"--max-length {self.max_length} leaves no room for the text. Raise it.")
        shared = min(self.stride, room * 3 // 4)
        return [(at, min(at + room, count)) for at in range(0, max(1, count - shared), room - shared)]


class SpanObjective(Objective):
    """Windows, as the engine sees them. The output is the logits of all the tokens that have a target."""

    uses_every_weight = True
    shaped: Bucketed | Fixed | None = None

    def __init__(
        self,
        module: Model,
        network: Network,
        cost: Cost,
        problem: SpanProblem,
        sequences: Sequences,
        smoothing: float = 0.0,
    ) -> None:
        self.module = module
        self.network = network
        self.cost = cost
        self.problem = problem
        self.sequences = sequences
        self.smoothing = smoothing
        self.lengths = sequences.lengths
        self.weights = problem.weights(sequences)

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        from snugfit.speedups.fixed import Fixed

        if rng_key and isinstance(self.network, Fixed):
            return self.network.results(self.program(rows, rng_key, options), rng_key)
        batch = self.sequences.take(rows)
        logits = self.network.marks(batch, rng_key, options.recompute).float()
        return self.problem.losses(logits, batch, self.smoothing if rng_key else 0.0), logits

    def program(self, rows: Rows, rng_key: RngKey, options: ForwardOptions) -> Program | None:
        assert self.shaped
        return self.shaped.by_token(self.sequences.take(rows), self._reduce, rng_key, options)

    def use(self, network: Fixed) -> None:
        self.network = self.shaped = network

    def _reduce(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        losses = self.problem.grid_losses(logits, targets, self.smoothing)
        return losses, losses.detach()


def on_device(array: Array, like: Tensor) -> Tensor:
    return upload(array, like.device).long()


def tokens_in(offsets: Array, start: int, end: int) -> tuple[int, int]:
    """Where the tokens that touch these characters start and end."""
    return int(offsets[:, 1].searchsorted(start, "right")), int(offsets[:, 0].searchsorted(end))
