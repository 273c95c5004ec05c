"""Turn speed-ups on, each only after it has matched the stock model on a few rows."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from snugfit.data.tokens import Tokens
from snugfit.models.source import Model
from snugfit.optim.updater import gradient_norm
from snugfit.runtime.device import is_out_of_memory
from snugfit.runtime.shelf import Shelf
from snugfit.speedups.families import family_of
from snugfit.speedups.networks import Network, Packed, Padded
from snugfit.speedups.slicing import SlicedEmbedding, unslice

log = logging.getLogger(__name__)
# Rounding stays under 1e-5 in small models and grows with depth; a wrong mask or position gives over 1e-2.
TOLERANCE = 2e-4
PROBE_LENGTHS = (16, 7)


def probe_rows(tokens: Tokens) -> Tokens:
    """A few short rows of unequal length."""
    longest = np.argsort(-tokens.lengths, kind="stable")[: len(PROBE_LENGTHS)]
    limits = np.minimum(PROBE_LENGTHS, [max(2, tokens.lengths.max() - 2 * place) for place in range(2)])
    return tokens.take(longest, limits[: len(longest)])


def slice_rows(model: Model, tokens: Tokens, shelf: Shelf) -> bool:
    """Slice the embedding of a model on the CPU to the ids of these rows. Return whether it stays sliced."""
    stock, probe = Padded(model.eval(), torch.device("cpu")), probe_rows(tokens)
    with torch.no_grad():
        expected = stock(probe)
        ids = np.append(tokens.ids, model.config.pad_token_id)
        model.set_input_embeddings(SlicedEmbedding(model.get_input_embeddings(), ids, shelf))
        if _matches("Row slicing", lambda: _distance(stock(probe), expected)):
            return True
    unslice(model)
    return False


def choose_network(model: Model, tokens: Tokens, device: torch.device, *, training: bool) -> Network:
    """The tuned path if the model has one and it gives the stock logits, and gradients for training, in fp32."""
    stock, probe = Padded(model.eval(), device), probe_rows(tokens)
    if (family := family_of(model)) is None:
        return stock
    tuned = Packed(family, device)

    def difference() -> float:
        with torch.set_grad_enabled(training):
            expected = stock(probe)
            direction = torch.linspace(-1, 2, expected.numel(), device=device).view_as(expected)
            if not training:
                return _distance(tuned(probe), expected)
            expected.backward(direction)
            size = gradient_norm(model.parameters())
            # Adding the opposite gradient leaves the difference, with no second copy in memory.
            logits = tuned(probe)
            logits.backward(-direction)
            return max(_distance(logits, expected), gradient_norm(model.parameters()) / max(size, 1e-30))

    matches = _matches("The tuned path", difference)
    model.zero_grad()
    return tuned if matches else stock


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).detach().norm() / expected.detach().norm().clamp(min=0.1))


def _matches(speedup: str, difference: Callable[[], float]) -> bool:
    try:
        found = difference()
        problem = None if found <= TOLERANCE else f"differs from the stock model by {found:.1e}"
    except Exception as error:  # A model that this release has not met may fail in any way.
        if is_out_of_memory(error):
            raise
        problem = f"fails on this model ({type(error).__name__}: {error})"
    if problem:
        log.warning(f"{speedup} {problem}, so it is off. The result is the same, only slower.")
    return problem is None
