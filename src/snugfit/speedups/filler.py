"""One more row, which nothing reads, brings a micro-batch's tokens to a count that oneDNN takes with no copy."""

from dataclasses import replace

import numpy as np

from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.runtime import matmul
from snugfit.utils.rng import RngKey


def _with_row(tokens: Tokens, length: int, value: int | None = None) -> Tokens:
    """It repeats an id that the model is known to have."""
    return Tokens.joined([tokens, Tokens.of([np.full(length, tokens.ids[0] if value is None else value)])])


def filled(batch: Sequences, rng_key: RngKey | None) -> tuple[Sequences, RngKey | None]:
    """It is left out where it would be the longest row."""
    main = batch.source or batch.inputs
    length = matmul.missing(len(main.ids))
    if not 0 < length <= main.lengths.max() or batch.read is not None:
        return batch, rng_key
    own = 1 if batch.source else length
    source = _with_row(batch.source, length) if batch.source else None
    longer = Sequences(_with_row(batch.inputs, own), _with_row(batch.targets, own, NO_TARGET), source)
    return longer, replace(rng_key, slots=np.append(rng_key.slots, 0)) if rng_key else None
