"""The losses of embedding models and rerankers. Each takes an output for every member of each row's group."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugfit.batching import Rows
from snugfit.metrics import Array
from snugfit.runtime.device import upload
from snugfit.tasks.search.groups import ABSENT
from snugfit.tasks.search.judgments import Judgments
from snugfit.tasks.search.models import SCALE


class GroupLoss(ABC):
    couples_rows = False

    @abstractmethod
    def losses(self, rows: Rows, members: Rows, outputs: Tensor) -> Tensor:
        """One for each row."""

    def weights(self, members: Rows) -> Array:
        return np.ones(len(members))


@dataclass(frozen=True)
class InBatchNegatives(GroupLoss):
    """InfoNCE, or sentence-transformers' MultipleNegativesRankingLoss: a query picks its positive among all the step's
    documents. The sequences are the queries and then the corpus. With several `sizes`, it is the sum for each."""

    judgments: Judgments
    sizes: tuple[int, ...]
    couples_rows = True

    def losses(self, rows: Rows, members: Rows, outputs: Tensor) -> Tensor:
        barred, own = upload(self._barred(members), outputs.device), torch.arange(len(rows), device=outputs.device)
        total = outputs.new_zeros(len(rows))
        for size in self.sizes:
            vectors = functional.normalize(outputs[..., :size], dim=-1)
            logits = SCALE * vectors[:, 0] @ vectors[:, 1:].transpose(0, 1).flatten(0, 1).T
            total = total + functional.cross_entropy(logits.masked_fill(barred, -torch.inf), own, reduction="none")
        return total

    def _barred(self, members: Rows) -> Array:
        """A query's other positives are no negatives, nor is its own text. A document that repeats counts once."""
        queries, sequences = members[:, :1], members[:, 1:].T.ravel()
        documents = np.where(sequences == ABSENT, ABSENT, sequences - len(self.judgments.queries))
        is_spare = np.ones(len(documents), bool)
        is_spare[np.unique(documents, return_index=True)[1]] = False
        barred = (self.judgments.grades_of(queries, documents) > 0) | (self.judgments.selves[queries] == documents)
        barred |= is_spare | (documents == ABSENT)
        np.fill_diagonal(barred, False)
        return barred


@dataclass(frozen=True)
class CoSent(GroupLoss):
    """A pair that is scored higher than another must have the higher cosine (Su, 2022).

    The loss is one number for the step. A row gets the part of it that comes from the comparisons that it is in.
    """

    scores: Array
    sizes: tuple[int, ...]
    couples_rows = True

    def losses(self, rows: Rows, members: Rows, outputs: Tensor) -> Tensor:
        is_lower = upload(self.scores[rows, None] < self.scores[rows], outputs.device)
        total = outputs.new_zeros(len(rows))
        for size in self.sizes:
            logits = SCALE * functional.normalize(outputs[..., :size], dim=-1).prod(1).sum(1)
            gaps = (logits[:, None] - logits).masked_fill(~is_lower, -torch.inf)
            loss = functional.pad(gaps.flatten(), (1, 0)).logsumexp(0)
            parts = (gaps - loss).detach().exp()
            shares = parts.sum(0) + parts.sum(1) + 1e-20
            total = total + loss * (len(rows) * shares / shares.sum())
        return total


class Listwise(GroupLoss):
    """Cross-entropy over a query's pairs, of which the first has its positive."""

    def losses(self, rows: Rows, members: Rows, outputs: Tensor) -> Tensor:
        return -outputs[..., 0].masked_fill(upload(members == ABSENT, outputs.device), -torch.inf).log_softmax(1)[:, 0]


@dataclass(frozen=True)
class Pointwise(GroupLoss):
    """Binary cross-entropy for each pair. The first of a row has the row's target, from 0 to 1, and the others 0."""

    targets: Array

    def losses(self, rows: Rows, members: Rows, outputs: Tensor) -> Tensor:
        targets = np.zeros(members.shape, np.float32)
        targets[:, 0] = self.targets[rows]
        wanted, is_present = (upload(array, outputs.device) for array in (targets, members != ABSENT))
        return (
            functional.binary_cross_entropy_with_logits(outputs[..., 0], wanted, reduction="none") * is_present
        ).sum(1)

    def weights(self, members: Rows) -> Array:
        return (members != ABSENT).sum(1)
