"""Preference tuning as the engine sees it. A row's answers are in one micro-batch, where they share their prompt."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.metrics import Array
from snugfit.runtime.device import upload
from snugfit.speedups.networks import Network
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.tasks.alignment.comparisons import Comparisons
from snugfit.tasks.alignment.methods import Method
from snugfit.utils.rng import RngKey


def sums_by_row(values: Tensor, batch: Sequences) -> Tensor:
    """Of a value for each target."""
    owners = upload(np.arange(len(batch.counts)).repeat(batch.counts), values.device)
    return values.new_zeros(len(batch.counts)).index_add(0, owners, values)


def read_logps(step_runner: StepRunner, vocabulary: Vocabulary, comparisons: Comparisons, rows: Rows) -> Array:
    """The log probability of each of these rows' answers, in every process."""

    def work(places: Rows, microbatch: MicrobatchConfig) -> Array:
        batch = comparisons.take(rows[places]).sequences
        losses = vocabulary.losses(batch, options=ForwardOptions(chunk=microbatch.chunk))[0]
        return -sums_by_row(losses.float(), batch).cpu().numpy().reshape(len(places), -1)

    found = step_runner.each(comparisons.lengths[rows], step_runner.objective.cost, work) if len(rows) else []
    return np.array(found, np.float32).reshape(len(rows), comparisons.is_good.shape[1])


class PreferenceObjective(Objective):
    """`reference` has the starting model's log probabilities. A row's output is its answers' present ones.

    For KTO, `mismatched` gives rows' prompts with other rows' answers, and the reference's log probabilities of those.
    """

    uses_every_weight = True
    mismatched: Callable[[Rows], tuple[Comparisons, Array]] | None = None

    def __init__(self, vocabulary: Vocabulary, cost: Cost, comparisons: Comparisons, method: Method) -> None:
        self.module, self.vocabulary, self.cost = vocabulary.model, vocabulary, cost
        self.comparisons, self.method, self.lengths = comparisons, method, comparisons.lengths
        self.weights = np.full(len(self.lengths), self.lengths.shape[1] if method.name == "kto" else 1)
        self.reference: Array = np.zeros(self.lengths.shape, np.float32)
        # Both are of the whole step: KTO's estimate of the KL divergence, and the mean length of its chosen sequences.
        self._kl, self._mean_length = 0.0, 1.0

    @property
    def network(self) -> Network:
        return self.vocabulary.network

    def prepare(self, rows: Rows, rng_key: RngKey) -> None:
        self._mean_length = float(self.lengths[rows, 0].mean())

    def roll_out(self, step_runner: StepRunner, rows: Rows, rng_key: RngKey) -> None:
        if self.mismatched:
            comparisons, reference = self.mismatched(rows)
            logps = read_logps(step_runner, self.vocabulary, comparisons, np.arange(len(rows)))
            self._kl = max(0.0, float((logps - reference).mean()))

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        own, is_orpo = self.comparisons.take(rows), self.method.name == "orpo"
        batch = own.with_prompt_targets() if is_orpo else own.sequences
        losses = self.vocabulary.losses(batch, 0.0, rng_key, options)[0].float()
        is_answer = upload(own.sequences.targets.ids[batch.places] != NO_TARGET, losses.device)
        logps = -sums_by_row(losses * is_answer, batch).view(own.is_good.shape)
        given = upload(np.stack([self.reference[rows], own.counts, own.is_good]).astype(np.float32), losses.device)
        found = self.method.losses(logps, given[0], given[1], given[2], self._kl)
        if is_orpo:
            found = found + sums_by_row(losses, batch)[::2] / self._mean_length
        return found, logps.detach()
