"""TRL's losses and its token accuracy, from whole logits or on the padding-free path."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.batching import PLAIN, ForwardOptions
from snugfit.compat.choosing import Chooser
from snugfit.compat.paths import Path
from snugfit.compat.unpadding import IGNORED
from snugfit.data.store.sequences import Sequences
from snugfit.speedups.logits import SoftTargets
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.utils.rng import RngKey


@dataclass
class TokenLoss:
    """Under dynamic fine-tuning a target's loss is weighted by its probability.

    `counts` has the hits and the targets so far: of training under True, and of evaluation under False.
    """

    is_dynamic: bool = False
    counts: dict[bool, tuple[Any, Any]] = field(default_factory=dict)

    def weighted(self, losses: Tensor) -> Tensor:
        return losses * (-losses.detach()).exp() if self.is_dynamic else losses

    def count(self, hits: Tensor, count: Any, training: bool) -> None:
        right, targets = self.counts.get(training, (0, 0))
        self.counts[training] = right + hits.sum(), targets + count

    def of_logits(self, logits: Tensor, labels: Tensor, items: Any, training: bool) -> Tensor:
        """A prompt that peft learns has logits, but no labels."""
        targets = functional.pad(labels, (logits.shape[1] - labels.shape[1], 1), value=IGNORED)[:, 1:]
        logits, targets, count = logits.flatten(0, 1).float(), targets.flatten(), targets.ne(IGNORED).sum()
        self.count(logits.argmax(1) == targets, count, training)
        losses = self.weighted(functional.cross_entropy(logits, targets, reduction="none"))
        return losses.sum() / (count if items is None else torch.as_tensor(items)).clamp(min=1)


@dataclass(frozen=True)
class _SftVocabulary(Vocabulary):
    loss: TokenLoss = field(default_factory=TokenLoss)

    def losses(
        self, batch: Sequences, smoothing: float = 0.0, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN,
        weights: Tensor | None = None, *, summed: bool = False, soft: SoftTargets | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        if self.loss.is_dynamic:
            losses, hits = super().losses(batch, smoothing, rng_key, options, soft=soft)
            losses = self.loss.weighted(losses) * (1 if weights is None else weights)
        else:
            losses, hits = super().losses(batch, smoothing, rng_key, options, weights, summed=summed, soft=soft)
        self.loss.count(hits, len(hits), rng_key is not None)
        return losses, hits


@dataclass
class SftChooser(Chooser):
    """A router's balancing loss is over a whole batch, so with one `needs_whole_batches`."""

    loss: TokenLoss = field(default_factory=TokenLoss)
    needs_whole_batches: bool = False

    def offered(self, *arguments: Any, **keywords: Any) -> Path | None:
        path = None if self.needs_whole_batches else super().offered(*arguments, **keywords)
        if not (path and path.vocabulary):
            return None if self.loss.is_dynamic else path
        return replace(path, vocabulary=_SftVocabulary(**vars(path.vocabulary), loss=self.loss))
