"""The global generators, which a script's sampler, transforms and collator draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def states() -> dict[str, Any]:
    """Under the names in the peer's `rng_state.pth`."""
    return {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}


def restore(stored: dict[str, Any] | None) -> None:
    if not stored:
        return
    random.setstate(stored["python"])
    np.random.set_state(stored["numpy"])
    torch.set_rng_state(stored["cpu"])
    if torch.cuda.is_available() and isinstance(stored.get("cuda"), torch.Tensor):
        torch.cuda.set_rng_state(stored["cuda"])


@contextmanager
def kept() -> Iterator[None]:
    before = states()
    try:
        yield
    finally:
        restore(before)
