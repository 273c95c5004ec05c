"""A language task on encoded rows, as the engine sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.data.store.sequences import Sequences
from snugfit.engine.objective import Objective
from snugfit.runtime.device import upload
from snugfit.tasks.language.problem import LanguageProblem
from snugfit.utils.deferred import torch
from snugfit.utils.rng import RngKey

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.runtime.program import Program
    from snugfit.speedups.bucketed import Bucketed
    from snugfit.speedups.fixed import Fixed
    from snugfit.speedups.logits import SoftTargets
    from snugfit.speedups.networks import Network
    from snugfit.speedups.vocabulary import Vocabulary


class LanguageObjective(Objective):
    """A row weighs as many as it has targets, so a step's loss is the mean over its tokens.

    A row's output is the number of targets that were the model's first choice. Only training smooths labels,
    or learns from a `teacher`.
    """

    uses_every_weight = True
    shaped: Bucketed | Fixed | None = None
    teacher: Callable[[Rows, torch.device], SoftTargets] | None = None

    def __init__(
        self, vocabulary: Vocabulary, cost: Cost, problem: LanguageProblem, sequences: Sequences, smoothing: float = 0.0
    ) -> None:
        self.module = vocabulary.model
        self.vocabulary = vocabulary
        self.cost = cost
        self.problem = problem
        self.sequences = sequences
        self.smoothing = smoothing
        self.lengths = sequences.lengths
        self.weights = problem.counts(sequences)

    @property
    def network(self) -> Network:
        return self.vocabulary.network

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        from snugfit.speedups.fixed import Fixed

        if rng_key and isinstance(self.network, Fixed):
            return self.network.results(self.program(rows, rng_key, options), rng_key)
        soft = self.teacher(rows, self.network.device) if self.teacher and rng_key else None
        return self.sums(self.problem.batch(self.sequences.take(rows), rng_key), rng_key, options, soft)

    def program(self, rows: Rows, rng_key: RngKey, options: ForwardOptions) -> Program | None:
        assert self.shaped
        return self.shaped.by_target(
            self.problem.batch(self.sequences.take(rows), rng_key), self.smoothing, rng_key, options
        )

    def use(self, network: Fixed) -> None:
        from snugfit.speedups.vocabulary import Vocabulary

        self.vocabulary, self.shaped = Vocabulary(self.module, network, chunked=False), network

    def sums(
        self, batch: Sequences, rng_key: RngKey | None, options: ForwardOptions, soft: SoftTargets | None = None
    ) -> tuple[Tensor, Tensor]:
        from snugfit.speedups.fixed import Fixed

        smoothing = self.smoothing if rng_key else 0.0
        if isinstance(self.network, Fixed):
            return self.network.results(self.network.by_target(batch, smoothing, rng_key, options), rng_key)
        losses, hits = self.vocabulary.losses(batch, smoothing, rng_key, options, summed=True, soft=soft)
        counts = batch.counts
        owners = upload(np.arange(len(counts)).repeat(counts), losses.device)
        sums = losses.new_zeros(len(counts), 2).index_add(0, owners, torch.stack([losses, hits.to(losses.dtype)], 1))
        return sums[:, 0], sums[:, 1]
