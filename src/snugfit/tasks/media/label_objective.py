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
            self._add_features(np.array([row for row in rows.tolist() if row not in self.features], np.int64))
            found = np.stack([self.features[row] for row in rows.tolist()])
            logits = output_layer(self.module)(upload(found, self.network.device))
        return self._reduce(logits.float(), logits if self.targets is None else torch.from_numpy(self._given(rows)))

    def _add_features(self, rows: Rows) -> None:
        """On a CPU a row runs alone, so that a resumed run gets the same bits."""
        assert self.features is not None
        was_training, layer = self.module.training, output_layer(self.module)
        # The layer then passes on what it reads.
        with torch.no_grad(), layer.register_forward_hook(lambda _, given, found: given[0]):
            self.module.eval()
            inputs = self.rows.take(rows)
            batches = [[one] for one in inputs] if self.network.device.type == "cpu" else [inputs] * bool(inputs)
            found = (one.float().cpu().numpy() for batch in batches for one in self.network(batch))
            self.features.update(zip(rows.tolist(), found, strict=True))
            self.module.train(was_training)
