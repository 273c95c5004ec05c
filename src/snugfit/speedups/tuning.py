"""Turn speed-ups on, each only after it has matched the stock model on a few rows."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import ForwardOptions, Rows
from snugfit.data.store.sequences import Sequences, probe_of
from snugfit.data.store.tokens import Tokens
from snugfit.kernels import Kernels
from snugfit.kernels.cases import TOLERANCES
from snugfit.kernels.cpu import CpuKernels
from snugfit.models.source import Head, Model
from snugfit.optim.updater import gradient_norm
from snugfit.runtime.device import DTYPES, Device, highest_precision, is_out_of_memory
from snugfit.runtime.offload import OffloadStore
from snugfit.speedups.compiled import Compiled
from snugfit.speedups.families import FAMILIES, Family, family_of
from snugfit.speedups.families.media import MediaFamily
from snugfit.speedups.fused import Fused
from snugfit.speedups.logits import LogitRule
from snugfit.speedups.media import MediaNetwork
from snugfit.speedups.networks import Network, Packed, Padded
from snugfit.speedups.slicing import SlicedEmbedding, unslice
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.utils.rng import RngKey

log = logging.getLogger(__name__)
# Rounding stays under 1e-5 in small models and grows with depth; a wrong mask or position gives over 1e-2.
TOLERANCE = 2e-4
PROBE_LENGTHS = (16, 7)


@dataclass(frozen=True)
class Target:
    """Where and how a model is to run. Without `kernels`, not even their twins, its layers are not fused.

    It `packs` and `shares` prefixes where it can, unless a run that began without those is being resumed.
    """

    device: torch.device
    kernels: Kernels | None = None
    precision: str = "fp32"
    packs: bool = True
    shares: bool = True

    def autocast(self) -> AbstractContextManager[Any]:
        return Device(self.device.type).autocast(self.precision)


def probe_places(lengths: Rows) -> tuple[Rows, Rows]:
    """A few long rows, and limits that make them short and unequal."""
    place = max(0, len(lengths) - len(PROBE_LENGTHS))
    long = np.flatnonzero(lengths >= np.partition(lengths, place)[place])[: 2**16]
    longest = long[np.argsort(-lengths[long], kind="stable")[: len(PROBE_LENGTHS)]]
    limits = np.minimum(PROBE_LENGTHS, [max(2, lengths.max() - 2 * place) for place in range(2)])
    return longest, limits[: len(longest)]


def probe_rows(tokens: Tokens) -> Tokens:
    return tokens.take(*probe_places(tokens.lengths))


def slice_rows(model: Model, tokens: Tokens, census: Rows, offload_store: OffloadStore) -> bool:
    """Slice the embedding of a model on the CPU to the ids that `census` counts. Return whether it stays sliced."""
    stock, probe = Padded(model.eval(), torch.device("cpu")), probe_rows(tokens)
    with torch.no_grad():
        expected = stock(probe)
        ids = np.append(np.flatnonzero(census), model.config.pad_token_id)
        model.set_input_embeddings(SlicedEmbedding(model.get_input_embeddings(), ids, offload_store))
        if _matches("Training only the embedding rows in use", lambda: _distance(stock(probe), expected)):
            return True
    unslice(model)
    return False


def choose_network(model: Model, tokens: Tokens, target: Target, head: Head, *, training: bool) -> Network:
    """The padding-free path if the classifier has one and its fp32 logits (and gradients) match the stock ones."""
    stock, probe = Padded(model.eval(), target.device), probe_rows(tokens)

    def run(network: Network, sign: float, rng_key: RngKey | None) -> Tensor:
        logits = (
            network(probe, rng_key)
            if head is Head.LABELS
            else network.marks(probe_of(Sequences(probe, probe)), rng_key)
        )
        return _with_uneven_gradient(logits, sign)

    return _Comparison(model, run, len(probe.lengths), training).tuned(stock, family_of(model, head), target) or stock


def choose_packed_media(model: Model, family: MediaFamily, target: Target, *, training: bool) -> Packed | None:
    """The same for a model that reads images or audio, on noise. None if it keeps its stock layers."""
    stock, (rows, options) = Padded(model.eval(), target.device), family.probe(np.random.default_rng(0))

    def run(network: Network, sign: float, rng_key: RngKey | None) -> Tensor:
        packed = network if isinstance(network, Packed) else None
        way = MediaNetwork(model, target.device, pads=False, options=options, packed=packed)
        return _with_uneven_gradient(torch.cat(way([{model.main_input_name: row} for row in rows], rng_key)), sign)

    return _Comparison(model, run, len(rows), training).tuned(stock, family, target)


def choose_vocabulary(
    model: Model, head: Head, probe: Sequences, target: Target, speedups: bool, *, training: bool
) -> Vocabulary:
    """The same for a language model. With no padding-free path, the chunked loss may still serve."""
    stock, padded = Padded(model.eval(), target.device), Padded(model, target.device)
    is_unknown = head is Head.CAUSAL and model.config.model_type not in FAMILIES
    rule = LogitRule.of(model, target.device) if speedups and target.packs and is_unknown else LogitRule()

    def run(network: Network, sign: float, rng_key: RngKey | None) -> Tensor:
        way = Vocabulary(model, network, chunked=network is not stock, rule=rule)
        losses = way.losses(probe, rng_key=rng_key, options=ForwardOptions(factor=sign), summed=True)[0]
        return _with_gradient(losses, torch.full_like(losses, sign))

    comparison = _Comparison(model, run, len(probe.lengths), training)
    if speedups and (tuned := comparison.tuned(stock, family_of(model, head), target)):
        return Vocabulary(model, tuned, chunked=True, rule=rule)
    chunked = speedups and _matches("The chunked loss", partial(comparison.difference, stock, padded))
    return Vocabulary(model, padded, chunked, rule=rule)


def _with_uneven_gradient(logits: Tensor, sign: float) -> Tensor:
    slopes = sign * torch.linspace(-1, 2, logits.numel(), device=logits.device).view_as(logits)
    return _with_gradient(logits.float(), slopes)


def _with_gradient(values: Tensor, slopes: Tensor) -> Tensor:
    if values.requires_grad:
        with torch.autocast(values.device.type, enabled=False):
            values.backward(slopes)
    return values.detach()


@dataclass(frozen=True)
class _Comparison:
    """`run` takes a network through the probe, and back with a sign."""

    model: Model
    run: Callable[[Network, float, RngKey | None], Tensor]
    rows: int
    training: bool

    def tuned(self, stock: Padded, family: Family | None, target: Target) -> Packed | None:
        if family is None or not target.packs:
            return None
        if isinstance(kernels := target.kernels, CpuKernels):
            exact = replace(kernels, products=replace(kernels.products, half=False))
            tried = Compiled(family, target.device, kernels=exact, shares=target.shares)
            if _matches("The use of CPU kernels", partial(self.difference, stock, tried)):
                return replace(tried, kernels=kernels)
            target = replace(target, kernels=None)
        plain = (Packed if target.kernels is None else Fused)(family, target.device, shares=target.shares)
        if not _matches("The padding-free forward pass", partial(self.difference, stock, plain)):
            return None
        if not (isinstance(plain, Fused) and target.kernels and target.kernels.names):
            return plain
        fast = replace(plain, kernels=target.kernels)
        limit = max(TOLERANCE, TOLERANCES[DTYPES[target.precision]])
        return fast if _matches("The use of GPU kernels", partial(self._excess, plain, fast, target), limit) else plain

    def _excess(self, plain: Fused, fast: Fused, target: Target) -> float:
        """How much further from fp32 the kernels are than rounding takes their twins, with dropout on."""
        rng_key = RngKey(0, 0, np.arange(self.rows)) if self.training else None
        self.model.train(self.training)
        try:
            rounding, found = (self.difference(plain, network, target, rng_key) for network in (plain, fast))
        finally:
            self.model.eval()
        # Where fp16 overflows for the twins too, this probe says nothing of the kernels.
        return found - 4 * rounding if math.isfinite(rounding) else 0.0

    def difference(
        self, known: Network, tried: Network, target: Target | None = None, rng_key: RngKey | None = None
    ) -> float:
        """`known` runs in fp32, and `tried` in the precision of any target."""
        try:
            with torch.set_grad_enabled(self.training):
                expected = self.run(known, 1.0, rng_key)
                size = gradient_norm(self.model.parameters())
                # Adding the opposite gradient leaves the difference, with no second copy in memory.
                with target.autocast() if target else nullcontext():
                    found = self.run(tried, -1.0, rng_key)
                left = gradient_norm(self.model.parameters()) / max(size, 1e-30)
                return float(np.max([_distance(found, expected), left]))
        finally:
            self.model.zero_grad()


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).detach().norm() / expected.detach().norm().clamp(min=0.1))


def _matches(speedup: str, difference: Callable[[], float], tolerance: float = TOLERANCE) -> bool:
    try:
        with highest_precision():
            found = difference()
        problem = None if found <= tolerance else f"differs from the transformers model's output by {found:.1e}"
    except Exception as error:  # A model that this release has not met may fail in any way.
        if is_out_of_memory(error):
            raise
        problem = f"fails on this model ({type(error).__name__}: {error})"
    if problem:
        log.warning(f"{speedup} {problem}, so it is off. The result is the same, only slower.")
    return problem is None
