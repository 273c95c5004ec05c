"""A task on tokenised rows, as the engine sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.data.store import gather
from snugfit.data.store.tokens import Tokens
from snugfit.engine.objective import Objective
from snugfit.metrics import Array
from snugfit.runtime.device import upload
from snugfit.tasks.labels.problem import LabelProblem
from snugfit.utils.deferred import torch
from snugfit.utils.rng import RngKey

if TYPE_CHECKING:
    from torch import Tensor, nn

    from snugfit.runtime.program import Program
    from snugfit.speedups.bucketed import Bucketed
    from snugfit.speedups.fixed import Fixed
    from snugfit.speedups.networks import Network


class LogitsObjective(Objective):
    """Without targets it only predicts, and every loss is zero. `factors` multiply the rows' losses and weights."""

    uses_every_weight = True

    def __init__(
        self, module: nn.Module, cost: Cost, problem: LabelProblem, lengths: Rows, targets: Array | None,
        factors: Array | None,
    ) -> None:  # fmt: skip
        self.module = module
        self.cost = cost
        self.problem = problem
        self.targets = targets
        self.lengths = lengths
        self.weights = np.ones(len(self.lengths)) if targets is None else problem.row_weights(targets)
        self.factors = factors
        if factors is not None:
            self.weights = self.weights * factors

    def _given(self, rows: Rows) -> Array:
        """Their targets. A fixed shape takes one array for the loss, so any factors are its last column."""
        assert self.targets is not None
        targets = gather(self.targets, rows)
        return targets if self.factors is None else np.column_stack([targets, self.factors[rows]]).astype(np.float32)

    def _reduce(self, logits: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        if self.targets is None:
            return logits.new_zeros(len(logits)), logits
        if self.factors is None:
            return self._losses(logits, given), logits
        given = upload(given, logits.device)
        return self._losses(logits, given[:, 0] if self.targets.ndim == 1 else given[:, :-1]) * given[:, -1], logits

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets, own = upload(as_targets(targets), logits.device), self.problem.own_loss
        return self.problem.losses_by(own, logits, targets) if own else self.problem.losses(logits, targets)


class LabelObjective(LogitsObjective):
    shaped: Bucketed | Fixed | None = None

    def __init__(
        self, module: nn.Module, network: Network, cost: Cost, problem: LabelProblem, tokens: Tokens,
        targets: Array | None = None, factors: Array | None = None,
    ) -> None:  # fmt: skip
        super().__init__(module, cost, problem, tokens.lengths[:, None], targets, factors)
        self.network = network
        self.tokens = tokens

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        from snugfit.speedups.fixed import Fixed

        if rng_key and isinstance(self.network, Fixed):
            return self.network.results(self.program(rows, rng_key, options), rng_key)
        if isinstance(self.network, Fixed):
            given = np.zeros(len(rows)) if self.targets is None else self._given(rows)
            return self.network.results(self.network.by_row(self.tokens.take(rows), given, self._reduce, None, options))
        logits = self.network(self.tokens.take(rows), rng_key, options.recompute).float()
        return self._reduce(logits, logits if self.targets is None else torch.from_numpy(self._given(rows)))

    def program(self, rows: Rows, rng_key: RngKey, options: ForwardOptions) -> Program | None:
        assert self.shaped
        return self.shaped.by_row(self.tokens.take(rows), self._given(rows), self._reduce, rng_key, options)

    def use(self, network: Fixed) -> None:
        self.network = self.shaped = network


def as_targets(given: Tensor) -> Tensor:
    """A class for each row, or a row of numbers."""
    return given.to(torch.long if given.dim() == 1 else torch.float)
