"""Groups of sequences, as the engine sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.data.store.tokens import Tokens
from snugfit.engine.objective import Objective
from snugfit.models.source import Model
from snugfit.runtime.device import upload
from snugfit.tasks.search.encoders import SequenceEncoder
from snugfit.tasks.search.groups import ABSENT, Pool, draw, lengths_of
from snugfit.utils.deferred import torch
from snugfit.utils.rng import RngKey

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.speedups.networks import Network
    from snugfit.tasks.search.losses import GroupLoss


class GroupObjective(Objective):
    """A row's output has a vector for each member of its group, and zeros for one that is absent.

    Without pools, each sequence is a row. Without a `group_loss`, or where that couples rows, `forward` gives a number
    that serves only to time and compare passes.
    """

    uses_every_weight = True

    def __init__(
        self, module: Model, network: Network, cost: Cost, encoder: SequenceEncoder, tokens: Tokens,
        pools: Sequence[Pool] = (), group_loss: GroupLoss | None = None,
    ) -> None:  # fmt: skip
        self.module = module
        self.network = network
        self.cost = cost
        self.encoder = encoder
        self.tokens = tokens
        self.group_loss = group_loss
        self.couples_rows = bool(group_loss and group_loss.couples_rows)
        self.use_pools(pools or [Pool.of(np.arange(len(tokens.lengths)))])

    def use_pools(self, pools: Sequence[Pool]) -> None:
        self.pools, self.members = pools, draw(pools, np.arange(len(pools[0].counts)))
        self.lengths = lengths_of(self.members, self.tokens.lengths)
        self.weights = self.group_loss.weights(self.members) if self.group_loss else np.ones(len(self.members))

    def prepare(self, rows: Rows, rng_key: RngKey) -> None:
        self.members[rows] = draw(self.pools, rows, rng_key)
        self.lengths[rows] = lengths_of(self.members[rows], self.tokens.lengths)

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        members = self.members[rows]
        width, cells = members.shape[1], np.flatnonzero(members != ABSENT)
        # Where padding costs anything, a query is not run beside the documents, which are far longer.
        is_first = cells % width == 0
        parts = [cells[is_first], cells[~is_first]] if self.couples_rows and self.cost.padded else [cells]
        found = []
        for part in parts:
            own = rng_key and replace(rng_key, slots=rng_key.slots[part // width] * width + part % width)
            tokens = self.tokens.take(members.ravel()[part])
            found.append(self.encoder.outputs(self.network, tokens, own, options.recompute))
        joined = torch.cat(found)
        places = upload(np.concatenate(parts), joined.device)
        outputs = (
            joined.new_zeros(members.size, joined.shape[1]).index_copy(0, places, joined).view(len(rows), width, -1)
        )
        if self.group_loss and not self.couples_rows:
            return self.loss(rows, outputs), outputs
        return outputs.square().mean((1, 2)), outputs

    def loss(self, rows: Rows, outputs: Tensor) -> Tensor:
        assert self.group_loss
        with torch.autocast(outputs.device.type, enabled=False):
            return self.group_loss.losses(rows, self.members[rows], outputs)
