"""What every task provides. Training, evaluation and prediction all go through it, so they cannot disagree."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.config import Recipe
from snugfit.errors import SettingsError, did_you_mean, listing
from snugfit.metrics import Array, Scorer
from snugfit.metrics.assessment import Answers, Assessment, Case, worst_rows
from snugfit.utils.deferred import torch

if TYPE_CHECKING:
    from torch import Tensor, nn


log = logging.getLogger(__name__)
FOCAL = "focal"
"""Cross-entropy times the squared probability of being wrong (Lin et al., 2017)."""


class LabelProblem(ABC):
    """`fitted` is what the task learnt besides the weights. It is saved with the model."""

    problem_type: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]]
    named_losses: ClassVar[tuple[str, ...]] = ()
    """Those that --loss may name."""
    own_loss: Callable[[Tensor, Tensor], Tensor] | None = None

    def __init__(self, labels: Sequence[str], fitted: dict[str, Any] | None = None) -> None:
        self.labels = labels
        self.fitted = fitted or {}

    @abstractmethod
    def prepare(self, parts: Iterable[Array], recipe: Recipe) -> None:
        """Set up the loss from the targets of the training rows."""

    @property
    def bytes_a_row(self) -> float:
        """That a reduced row takes, through the bootstrap and the charts."""
        return 100

    def row_weights(self, targets: Array) -> Array:
        return np.broadcast_to(1.0, len(targets))

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One for each row."""

    def losses_by(self, function: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor) -> Tensor:
        """By the user's function."""
        return function(logits, targets)

    def imitation(self, logits: Tensor, taught: Tensor) -> Tensor:
        """Each row's loss against the outputs of a teacher."""
        return self.losses(logits, taught)

    def with_labels(self, labels: Sequence[str]) -> LabelProblem:
        """For scoring, with further labels after its own."""
        return type(self)(labels, self.fitted)

    def tuning_stride(self, rows: int, recipe: Recipe) -> int:
        """`tune` gets one in so many validation rows, since it needs all their logits at once."""
        return 1

    def tune(self, logits: Array, targets: Array, *, calibrates: bool = True) -> None:  # noqa: B027
        """Learn from validation rows how to turn logits into answers."""

    def calibrated(self, logits: Array) -> Array:
        """Those that the model will give after `hand_back`, if it changes how sure they are."""
        return logits

    def reduce(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        """The `outputs` and `targets` that scoring keeps of each row. With many labels, they must be far smaller."""
        return logits, targets

    def settle(self, outputs: Array, targets: Array) -> None:  # noqa: B027
        """Learn from the final evaluation of all the validation rows."""

    def predictions(self, outputs: Array) -> list[dict[str, Any]]:
        """As much of what `decode` gives as `case` needs."""
        return self.decode(outputs)

    def take_over(self, output: nn.Linear, trained: bool) -> None:  # noqa: B027
        """Ready the output layer for training. `trained` says that it already predicts these labels."""

    def hand_back(self, output: nn.Linear) -> None:  # noqa: B027
        """Ready the output layer for use without snugfit."""

    @abstractmethod
    def answers(self, outputs: Array) -> Array:
        """In the form of the reduced targets."""

    @abstractmethod
    def spelt(self, logits: Array, targets: Array) -> Answers:
        """The answers in the user's terms."""

    @abstractmethod
    def trivial_answer(self, targets: Array) -> Array:
        """The one answer for all rows that scores are compared with."""

    @abstractmethod
    def scorer(self, targets: Array, answers: Array) -> Scorer: ...

    @abstractmethod
    def decode(self, logits: Array) -> list[dict[str, Any]]: ...

    @abstractmethod
    def faults(self, outputs: Array, targets: Array) -> Array:
        """How badly wrong each row is; 0 if it is right."""

    def kept_rows(self, faults: Array, outputs: Array, targets: Array) -> list[int]:
        """The wrong rows that the report shows, worst first."""
        return worst_rows(faults)

    def mistaken(self, outputs: Array, targets: Array) -> Case:
        """For one wrong row, what the report needs to find it by label, if its texts do not say."""
        return {}

    @abstractmethod
    def case(self, prediction: dict[str, Any]) -> Case:
        """A wrong prediction, for the report."""

    @abstractmethod
    def charts(self, outputs: Array, targets: Array) -> dict[str, Any]: ...

    def quick_scores(self, outputs: Array, targets: Array) -> dict[str, float]:
        scores = self.scorer(targets, self.answers(outputs))(np.ones(len(targets)))
        return {name: scores[name] for name in self.metric_names}

    def assess(self, outputs: Array, targets: Array, what: str) -> Assessment:
        answers = self.answers(outputs)
        if (answers == answers[:1]).all() and (targets != targets[:1]).any():
            log.warning(
                f"The model predicts the same class or value for all {len(answers):,} rows of {what}, so it is not "
                "useful yet. Try more --epochs or another --lr and, if the classes are imbalanced, --class-weights "
                "balanced."
            )
        trivial = np.broadcast_to(self.trivial_answer(targets), targets.shape)
        found = Assessment.of(self.scorer(targets, answers), self.scorer(targets, trivial), len(targets))
        faults = self.faults(outputs, targets)
        cases = []
        for row in self.kept_rows(faults, outputs, targets):
            own, wanted = outputs[row : row + 1], targets[row : row + 1]
            cases.append({"row": row, **self.case(self.predictions(own)[0]), **self.mistaken(own, wanted)})
        return replace(found, wrong=int((faults > 0).sum()), cases=cases, charts=self.charts(outputs, targets))

    def given_weights(self, weights: dict[str, float]) -> Array:
        for label in weights.keys() - set(self.labels):
            raise SettingsError(
                f"--class-weights names {label!r}, which is not a label.{did_you_mean(label, self.labels)} The labels "
                f"are {listing(self.labels)}."
            )
        return np.array([weights.get(label, 1.0) for label in self.labels])


def constant(array: Array, like: Tensor) -> Tensor:
    """Copied to the device only once, since a CUDA graph cannot record a copy."""
    return _constant(tuple(array.tolist()), like.device)


@cache
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """It is kept for good, since a CUDA graph may read it."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def by_label(labels: Sequence[str], hits: Array, true: Array, found: Array) -> dict[str, dict[str, float]]:
    """Each array has a count for each label."""
    return {
        label: {"precision": hit / max(1, given), "recall": hit / max(1, rows), "rows": rows}
        for label, hit, rows, given in zip(labels, hits.tolist(), true.tolist(), found.tolist(), strict=True)
    }


def rescale(output: nn.Linear, factor: Array, shift: Array) -> None:
    output.weight.data.mul_(output.weight.new_tensor(factor)[:, None])
    if output.bias is not None:
        output.bias.data.mul_(output.bias.new_tensor(factor)).add_(output.bias.new_tensor(shift))
