"""Labels for images or audio, as the engine sees them."""

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.data.store import Array
from snugfit.models.source import output_layer
from snugfit.runtime.device import upload
from snugfit.speedups import media
from snugfit.tasks.labels.objective import LogitsObjective
from snugfit.tasks.labels.problem import LabelProblem
from snugfit.tasks.media.inputs import DecodedRows
from snugfit.utils.rng import RngKey


class MediaLabelObjective(LogitsObjective):
    """With `features`, only the output layer trains, and what it reads of each row is computed once."""

    def __init__(
        self, network: media.MediaNetwork, cost: Cost, problem: LabelProblem, rows: DecodedRows, lengths: Rows,
        targets: Array | None = None, factors: Array | None = None, features: dict[int, Array] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(network.model, cost, problem, lengths, targets, factors)
        self.network, self.rows, self.features = network, rows, features
        self.reads_ahead = features is None

    def read_ahead(self, rows: Rows, rng_key: RngKey) -> None:
        self.rows.read_ahead(rows, rng_key)

    def forward(
        self, rows: Rows, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        if self.features is None:
            logits = torch.stack(self.network(self.rows.take(rows, rng_key), rng_key, options.recompute))
        else:
            logits = output_layer(self.module)(upload(self.features_of(rows), self.network.device))
        return self._reduce(logits.float(), logits if self.targets is None else torch.from_numpy(self._given(rows)))

    def features_of(self, rows: Rows) -> Array:
        """What the output layer reads. On a CPU a row to cache runs alone, so that a resumed run gets the same bits."""
        known = {} if self.features is None else self.features
        if len(new := rows[[row not in known for row in rows.tolist()]]):
            was_training, inputs = self.module.training, self.rows.take(new)
            is_alone = self.features is not None and self.network.device.type == "cpu"
            with torch.no_grad(), output_layer(self.module).register_forward_hook(lambda _, given, found: given[0]):
                self.module.eval()
                found = [self.network([one])[0] for one in inputs] if is_alone else self.network(inputs)
                self.module.train(was_training)
            known.update(zip(new.tolist(), torch.stack(found).float().cpu().numpy(), strict=True))
        return np.stack([known[row] for row in rows.tolist()])
