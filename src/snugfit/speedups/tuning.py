"""Turn speed-ups on, each only after it has matched the stock model on a few rows."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import Effort, Rows
from snugfit.data.sequences import Sequences, probe_of
from snugfit.data.tokens import Tokens
from snugfit.models.source import Head, Model
from snugfit.optim.updater import gradient_norm
from snugfit.runtime.device import highest_precision, is_out_of_memory
from snugfit.runtime.shelf import Shelf
from snugfit.speedups.families import family_of
from snugfit.speedups.networks import Network, Packed, Padded
from snugfit.speedups.slicing import SlicedEmbedding, unslice
from snugfit.speedups.vocabulary import Vocabulary

log = logging.getLogger(__name__)
# Rounding stays under 1e-5 in small models and grows with depth; a wrong mask or position gives over 1e-2.
TOLERANCE = 2e-4
PROBE_LENGTHS = (16, 7)


def probe_places(lengths: Rows) -> tuple[Rows, Rows]:
    """A few long rows, and limits that make them short and unequal."""
    place = max(0, len(lengths) - len(PROBE_LENGTHS))
    long = np.flatnonzero(lengths >= np.partition(lengths, place)[place])[: 2**16]
    longest = long[np.argsort(-lengths[long], kind="stable")[: len(PROBE_LENGTHS)]]
    limits = np.minimum(PROBE_LENGTHS, [max(2, lengths.max() - 2 * place) for place in range(2)])
    return longest, limits[: len(longest)]


def probe_rows(tokens: Tokens) -> Tokens:
    return tokens.take(*probe_places(tokens.lengths))


def slice_rows(model: Model, tokens: Tokens, shelf: Shelf) -> bool:
    """Slice the embedding of a model on the CPU to the ids of these rows. Return whether it stays sliced."""
    stock, probe = Padded(model.eval(), torch.device("cpu")), probe_rows(tokens)
    with torch.no_grad():
        expected = stock(probe)
        ids = np.append(np.flatnonzero(tokens.census()), model.config.pad_token_id)
        model.set_input_embeddings(SlicedEmbedding(model.get_input_embeddings(), ids, shelf))
        if _matches("Row slicing", lambda: _distance(stock(probe), expected)):
            return True
    unslice(model)
    return False


def choose_network(model: Model, tokens: Tokens, device: torch.device, head: Head, *, training: bool) -> Network:
    """The tuned path if the classifier has one and it gives the stock logits, and gradients for training, in fp32."""
    stock, probe = Padded(model.eval(), device), probe_rows(tokens)
    if (family := family_of(model, head)) is None:
        return stock
    tuned = Packed(family, device)

    def run(is_tuned: bool, sign: float) -> Tensor:
        network = tuned if is_tuned else stock
        logits = network(probe) if head is Head.LABELS else network.marks(probe_of(Sequences(probe, probe)))
        if training:
            logits.backward(sign * torch.linspace(-1, 2, logits.numel(), device=device).view_as(logits))
        return logits

    return tuned if _agrees("The tuned path", model, run, training) else stock


def choose_vocabulary(
    model: Model, head: Head, probe: Sequences, device: torch.device, speedups: bool, *, training: bool
) -> Vocabulary:
    """The same for a language model. With no tuned path, the chunked loss may still serve."""
    stock = Vocabulary(model.eval(), Padded(model, device), chunked=False)
    if not speedups:
        return stock
    options = {"The chunked loss": replace(stock, chunked=True)}
    if family := family_of(model, head):
        options = {"The tuned path": Vocabulary(model, Packed(family, device), chunked=True), **options}

    def run(tuned: Vocabulary, is_tuned: bool, sign: float) -> Tensor:
        losses = (tuned if is_tuned else stock).losses(probe, effort=Effort(factor=sign))[0]
        if training:
            (sign * losses.sum()).backward()
        return losses

    return next((way for name, way in options.items() if _agrees(name, model, partial(run, way), training)), stock)


def _agrees(speedup: str, model: Model, run: Callable[[bool, float], Tensor], training: bool) -> bool:
    """`run` takes whether to use the speed-up, and a sign for its backward pass."""

    def difference() -> float:
        with torch.set_grad_enabled(training):
            expected = run(False, 1.0)
            size = gradient_norm(model.parameters())
            # Adding the opposite gradient leaves the difference, with no second copy in memory.
            found = run(True, -1.0)
            return max(_distance(found, expected), gradient_norm(model.parameters()) / max(size, 1e-30))

    matches = _matches(speedup, difference)
    model.zero_grad()
    return matches


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).detach().norm() / expected.detach().norm().clamp(min=0.1))


def _matches(speedup: str, difference: Callable[[], float]) -> bool:
    try:
        with highest_precision():
            found = difference()
        problem = None if found <= TOLERANCE else f"differs from the stock model by {found:.1e}"
    except Exception as error:  # A model that this release has not met may fail in any way.
        if is_out_of_memory(error):
            raise
        problem = f"fails on this model ({type(error).__name__}: {error})"
    if problem:
        log.warning(f"{speedup} {problem}, so it is off. The result is the same, only slower.")
    return problem is None
