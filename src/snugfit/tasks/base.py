"""What every task provides. Training, evaluation and prediction all go through it, so they cannot disagree."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from snugfit import metrics
from snugfit.config import Recipe
from snugfit.errors import SettingsError, did_you_mean, listing
from snugfit.metrics import Array, Scorer

log = logging.getLogger(__name__)


class Task(ABC):
    """`fitted` is what the task learnt besides the weights. It is saved with the model."""

    problem_type: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]]

    def __init__(self, labels: Sequence[str], fitted: dict[str, Any] | None = None) -> None:
        self.labels = labels
        self.fitted = fitted or {}

    @abstractmethod
    def prepare(self, parts: Iterable[Array], recipe: Recipe) -> None:
        """Set up the loss from the targets of the training rows."""

    def row_weights(self, targets: Array) -> Array:
        return np.broadcast_to(1.0, len(targets))

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One for each row."""

    def tune(self, logits: Array, targets: Array) -> None:  # noqa: B027
        """Learn from the evaluation rows how to turn logits into answers."""

    def take_over(self, output: nn.Linear, trained: bool) -> None:  # noqa: B027
        """Ready the output layer for training. `trained` says that it already predicts these labels."""

    def hand_back(self, output: nn.Linear) -> None:  # noqa: B027
        """Ready the output layer for use without snugfit."""

    @abstractmethod
    def answers(self, logits: Array) -> Array:
        """In the form of the targets."""

    @abstractmethod
    def trivial_answer(self, targets: Array) -> Array:
        """The one answer for all rows that scores are compared with."""

    @abstractmethod
    def scorer(self, targets: Array, answers: Array) -> Scorer: ...

    @abstractmethod
    def decode(self, logits: Array) -> list[dict[str, Any]]: ...

    def quick_scores(self, logits: Array, targets: Array) -> dict[str, float]:
        scores = self.scorer(targets, self.answers(logits))(np.ones(len(targets)))
        return {name: scores[name] for name in self.metric_names}

    def scores(self, logits: Array, targets: Array, what: str) -> dict[str, float]:
        answers = self.answers(logits)
        if len(np.unique(answers, axis=0)) == 1 < len(np.unique(targets, axis=0)):
            log.warning(
                f"The model predicts one class or value for all {len(answers):,} rows of {what}, so it is of no use "
                "as it is. Try more --epochs or another --lr and, if labels are uneven, --class-weights balanced."
            )
        trivial = np.broadcast_to(self.trivial_answer(targets), targets.shape)
        return metrics.summary(self.scorer(targets, answers), self.scorer(targets, trivial), len(targets))

    def given_weights(self, weights: dict[str, float]) -> Array:
        for label in weights.keys() - set(self.labels):
            raise SettingsError(
                f"--class-weights names {label!r}, which is no label.{did_you_mean(label, self.labels)} "
                f"The labels are {listing(self.labels)}."
            )
        return np.array([weights.get(label, 1.0) for label in self.labels])
