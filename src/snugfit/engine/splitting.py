"""Whether cutting a step into micro-batches changes its result, found by trying: whole against halves."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from snugfit.batching import Rows
from snugfit.engine.objective import Objective
from snugfit.runtime.device import highest_precision
from snugfit.utils.rng import RngKey

_TOLERANCE = 1e-4


def can_split(objective: Objective, rows: Rows) -> bool:
    """False where a row's loss may depend on its neighbours, as with batch norm or in-batch negatives."""
    if any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in objective.module.modules()):
        return False
    return _halves_agree(objective, rows, training=False)


def is_keyed(objective: Objective, rows: Rows, splittable: bool) -> bool:
    """False where training draws randomness that is not keyed, and so changes with the split."""
    return not splittable or _halves_agree(objective, rows, training=True)


@contextmanager
def untouched(module: nn.Module, training: bool) -> Iterator[None]:
    """Trial passes must not move running means."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    module.train(training)
    try:
        yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)


def _total(objective: Objective, rows: Rows, parts: list[Rows], training: bool) -> float:
    with untouched(objective.module, training), torch.no_grad(), highest_precision():
        losses = [objective.forward(rows[part], RngKey(0, 0, part) if training else None)[0] for part in parts]
    return sum(float(some.cpu().double().sum()) for some in losses)


def _halves_agree(objective: Objective, rows: Rows, training: bool) -> bool:
    slots = np.arange(len(rows))
    halves = [half for half in np.array_split(slots, 2) if len(half)]
    whole = _total(objective, rows, [slots], training)
    return bool(np.isclose(_total(objective, rows, halves, training), whole, rtol=_TOLERANCE, equal_nan=True))
