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


class LabelObjective(Objective):
    """Without targets it only predicts, and every loss is zero."""

    uses_every_weight = True
    shaped: Bucketed | Fixed | None = None

    def __init__(
        self,
        module: nn.Module,
        network: Network,
        cost: Cost,
        problem: LabelProblem,
        tokens: Tokens,
        targets: Array | None = None,
    ) -> None:
        self.module = module
        self.network = network
        self.cost = cost
        self.problem = problem
        self.tokens = tokens
        self.targets = targets
        self.lengths = tokens.lengths[:, None]
        self.weights = np.ones(len(self.lengths)) if targets is None else problem.row_weights(targets)

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        from snugfit.speedups.fixed import Fixed

        if rng_key and isinstance(self.network, Fixed):
            return self.network.results(self.program(rows, rng_key, options), rng_key)
        if isinstance(self.network, Fixed):
            given = np.zeros(len(rows)) if self.targets is None else gather(self.targets, rows)
            return self.network.results(self.network.by_row(self.tokens.take(rows), given, self._reduce, None, options))
        logits = self.network(self.tokens.take(rows), rng_key, options.recompute).float()
        return self._reduce(logits, logits if self.targets is None else torch.from_numpy(gather(self.targets, rows)))

    def program(self, rows: Rows, rng_key: RngKey, options: ForwardOptions) -> Program | None:
        assert self.shaped
        assert self.targets is not None
        return self.shaped.by_row(self.tokens.take(rows), gather(self.targets, rows), self._reduce, rng_key, options)

    def use(self, network: Fixed) -> None:
        self.network = self.shaped = network

    def _reduce(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.targets is None:
            return logits.new_zeros(len(logits)), logits
        targets = upload(targets.to(torch.long if targets.dim() == 1 else torch.float), logits.device)
        return self.problem.losses(logits, targets), logits
