"""The padding-free path in a few fixed sizes. Only the last few tokens of a micro-batch are filler."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import ForwardOptions
from snugfit.batching.token_buckets import Buckets, Size
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.metrics import Array
from snugfit.runtime.program import Program
from snugfit.speedups.dropout import Masks, keys_of
from snugfit.speedups.fixed import Reduce, in_grid
from snugfit.speedups.fused import Fused
from snugfit.speedups.packing import Layout, Pack
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.utils.rng import RngKey

# Where more of the tokens than this have a target, picking them out saves less than it costs.
_WORTH_PICKING = 0.9


@dataclass(frozen=True)
class Bucketed:
    """Each method gives a training micro-batch's program, or None if it has no bucket."""

    network: Fused
    buckets: Buckets

    def by_row(
        self, tokens: Tokens, targets: Array, reduce: Reduce, rng_key: RngKey, options: ForwardOptions
    ) -> Program | None:
        """For a model that gives each row logits."""

        def losses(pack: Pack, tensors: dict[str, Tensor]) -> Tensor:
            return reduce(self.network.logits_of(pack, options.recompute).float(), tensors["targets"])[0]

        def arrays(bucket: Size) -> dict[str, Array]:
            return {"targets": np.resize(targets, (bucket.rows, *targets.shape[1:]))}

        return self._program(Sequences(tokens, tokens), 0, rng_key, options, arrays, losses)

    def by_token(self, batch: Sequences, reduce: Reduce, rng_key: RngKey, options: ForwardOptions) -> Program | None:
        """For a model that gives each token a few logits. `reduce` gets them in padded rows."""

        def losses(pack: Pack, tensors: dict[str, Tensor]) -> Tensor:
            logits = self.network.marks_of(pack, options.recompute).float()
            return reduce(pack.layout.to_grid(logits, 1)[0], tensors["targets"])[0]

        def arrays(bucket: Size) -> dict[str, Array]:
            grid = in_grid(batch.targets, bucket.lengths[0], NO_TARGET)
            return {"targets": np.pad(grid, ((0, bucket.rows - len(grid)), (0, 0)))}

        return self._program(batch, 0, rng_key, options, arrays, losses)

    def by_target(self, batch: Sequences, smoothing: float, rng_key: RngKey, options: ForwardOptions) -> Program | None:
        """For a language model."""
        vocabulary, places = Vocabulary(self.network.family.model, self.network, chunked=True), batch.places

        def losses(pack: Pack, tensors: dict[str, Tensor]) -> Tensor:
            states, targets = self.network.predictors_of(pack, options.recompute), tensors["targets"]
            found = vocabulary.of_states(states, targets.clamp(min=0), tensors["factors"], smoothing, options.chunk)[0]
            owners = pack.layout.row if pack.picked is None else pack.layout.row[pack.picked]
            return found.new_zeros(pack.layout.rows).index_add(0, owners, found * (targets != NO_TARGET))

        def arrays(bucket: Size) -> dict[str, Array]:
            targets, picked = np.full(bucket.tokens[-1], NO_TARGET), {}
            targets[places] = batch.targets.ids[places]
            if bucket.targets < _WORTH_PICKING * len(targets):
                others = np.flatnonzero(targets == NO_TARGET)[: bucket.targets - len(places)]
                picked = {"picked": np.sort(np.concatenate([places, others]))}
                targets = targets[picked["picked"]]
            return {"targets": targets, "factors": float(options.factor) * (targets != NO_TARGET), **picked}

        return self._program(batch, max(1, len(places)), rng_key, options, arrays, losses)

    def _program(
        self, batch: Sequences, targets: int, rng_key: RngKey, options: ForwardOptions,
        own_arrays: Callable[[Size], dict[str, Array]], losses: Callable[[Pack, dict[str, Tensor]], Tensor],
    ) -> Program | None:  # fmt: skip
        size = Size.of(batch.lengths, targets)
        if not (bucket := self.buckets.choose(size, options.tokens)):
            return None
        keys = keys_of(replace(rng_key, slots=np.pad(rng_key.slots, (0, bucket.rows - size.rows))))
        arrays = own_arrays(bucket) | {"keys": keys, "real": np.arange(bucket.rows) < size.rows}
        for place, tokens in enumerate([batch.source, batch.inputs] if batch.source else [batch.inputs]):
            filled = _filled(tokens, bucket.rows, bucket.tokens[place])
            arrays[f"tokens{place}"], arrays[f"rows{place}"] = Layout.arrays(filled, bucket.lengths[place])

        def compute(tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            *source, layout = (
                Layout(tensors[f"tokens{place}"], tensors[f"rows{place}"], length)
                for place, length in enumerate(bucket.lengths)
            )
            masks = Masks(tensors["keys"], self.network.device)
            pack = Pack(layout, masks, tensors.get("picked"), source[0] if source else None)
            found = torch.where(tensors["real"] > 0, losses(pack, tensors), 0.0)
            return found, found.detach()

        return Program(bucket, bucket.cost(self.buckets.cost), arrays, compute)


def _filled(tokens: Tokens, rows: int, total: int) -> Tokens:
    """Filler repeats an id that the model is known to have."""
    count, spare = rows - len(tokens.lengths), total - len(tokens.ids)
    lengths = (spare + np.arange(count)) // max(1, count)
    ids, types = np.full(spare, tokens.ids[0]), np.zeros(spare, tokens.types.dtype)
    return Tokens.joined([tokens, Tokens(ids, types, lengths)])
