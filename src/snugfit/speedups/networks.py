"""Two ways through a model: the stock one on padded rows, and the padding-free path on packed ones."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import MoEModelOutput

from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.kernels import TWINS, Kernels
from snugfit.models.layers import checkpoint_layers, through_hooks
from snugfit.models.source import Model
from snugfit.runtime import matmul
from snugfit.runtime.device import Device, upload
from snugfit.speedups.dropout import KeyedDropout, Masks
from snugfit.speedups.families import Family, Source
from snugfit.speedups.families.base import Decoder
from snugfit.speedups.families.registered import Registered
from snugfit.speedups.filler import filled
from snugfit.speedups.gradients import OwnProducts
from snugfit.speedups.ops import FusedOps
from snugfit.speedups.packing import Layout, Pack, Queries
from snugfit.speedups.prefixes import Prefixes
from snugfit.speedups.projections import WeightCopies
from snugfit.utils.rng import RngKey


def in_rows(states: Tensor, tokens: Tokens) -> Any:
    """An encoder's packed output, padded as the stock decoder takes it."""
    return MoEModelOutput(last_hidden_state=pad_sequence(list(states.split(tokens.lengths.tolist())), batch_first=True))


def _logits(output: Any) -> Tensor:
    """A model with no head gives its states."""
    if "start_logits" in output:
        return torch.stack([output.start_logits, output.end_logits], -1)
    return output.logits if "logits" in output else output.last_hidden_state


class Network(Protocol):
    """`rng_key` keys the dropout of a model in training mode."""

    @property
    def device(self) -> torch.device: ...

    def __call__(self, tokens: Tokens, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        """A classifier's logits."""

    def marks(self, batch: Sequences, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        """At the tokens that have a target: the logits of a model that marks spans, or a headless model's states."""

    def predictors(self, batch: Sequences, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        """What a language model's output layer takes, at the tokens that have a target."""

    def encode(self, tokens: Tokens) -> Tensor:
        """An encoder's output, packed."""


@dataclass(frozen=True)
class Padded:
    """The model runs inside a new `mode`."""

    model: Model
    device: torch.device
    mode: Callable[[], AbstractContextManager[Any]] = field(default=nullcontext, kw_only=True)

    def __call__(self, tokens: Tokens, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        return self.run(self.inputs(tokens), rng_key, recompute)

    def marks(self, batch: Sequences, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        return self._at_targets(self(batch.inputs, rng_key, recompute), batch)

    def logits(self, batch: Sequences, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        """At the tokens that have a target, out of those of every token."""
        return self._at_targets(self._run_language(batch, rng_key, recompute), batch)

    def predictors(self, batch: Sequences, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        caught = []

        def catch(module: object, inputs: tuple[Tensor, ...]) -> Tensor:
            caught.append(inputs[0])
            return inputs[0][:1, :1].detach()

        with self.model.get_output_embeddings().register_forward_pre_hook(catch):
            self._run_language(batch, rng_key, recompute)
        return self._at_targets(caught[0], batch)

    def encode(self, tokens: Tokens) -> Tensor:
        inputs = self.inputs(tokens)
        return self.model.get_encoder()(**inputs)[0][inputs["attention_mask"].bool()]

    def inputs(self, tokens: Tokens) -> dict[str, Any]:
        ids, real = tokens.padded(self.model.config.pad_token_id or 0)
        types = np.zeros(real.shape, np.int64)
        types[real] = tokens.types
        arrays = {"input_ids": ids, "attention_mask": real} | ({"token_type_ids": types} if types.any() else {})
        return {name: upload(array, self.device).long() for name, array in arrays.items()}

    def _run_language(self, batch: Sequences, rng_key: RngKey | None, recompute: bool) -> Tensor:
        inputs = self.inputs(batch.source or batch.inputs)
        if batch.source:
            inputs |= {f"decoder_{name}": tensor for name, tensor in self.inputs(batch.inputs).items()}
            if batch.read is not None:
                inputs["encoder_outputs"] = in_rows(batch.read, batch.source)
        return self.run(inputs | ({"use_cache": False} if self.model.can_generate() else {}), rng_key, recompute)

    def _at_targets(self, grid: Tensor, batch: Sequences) -> Tensor:
        cells = np.flatnonzero(batch.inputs.padded(0)[1])[batch.places]
        return grid.flatten(0, 1).index_select(0, upload(cells, self.device))

    def run(self, inputs: dict[str, Any], rng_key: RngKey | None, recompute: bool) -> Tensor:
        with self.mode():
            return self._masked(inputs, Masks(rng_key, self.device) if rng_key else None, recompute)

    def _masked(self, inputs: dict[str, Any], masks: Masks | None, recompute: bool) -> Tensor:
        if masks is None:
            return _logits(self.model(**inputs))
        self._checkpoint_layers(masks if recompute else None)
        with KeyedDropout(masks, masks.rows):
            return _logits(self.model(**inputs))

    def _checkpoint_layers(self, masks: Masks | None) -> None:
        @contextmanager
        def again(forked: Masks) -> Iterator[None]:
            with self.mode(), KeyedDropout(forked, forked.rows):
                yield

        def contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
            assert masks
            return nullcontext(), again(masks.fork())

        checkpoint_layers(self.model, {"context_fn": contexts} if masks else None)


def _repeated(picked: Tensor, pack: Pack) -> Tensor:
    return picked if pack.repeats is None else picked.index_select(0, pack.repeats)


def run_layer(layer: Any, run: Callable[..., Any], recompute: bool, *inputs: Tensor) -> Any:
    kept = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False) if recompute else run
    return through_hooks(layer, kept, *inputs)


@dataclass(frozen=True)
class Packed:
    """If it `shares`, a prefix that a decoder's rows have in common is computed once."""

    family: Family
    device: torch.device
    shares: bool = field(default=False, kw_only=True)

    def __call__(self, tokens: Tokens, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        return self.logits_of(self._pack(Sequences(tokens, tokens), rng_key), recompute)[: len(tokens.lengths)]

    def marks(self, batch: Sequences, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        return self.marks_of(self._pack(batch, rng_key, picks=True), recompute)

    def predictors(self, batch: Sequences, rng_key: RngKey | None = None, recompute: bool = False) -> Tensor:
        return self.predictors_of(self._pack(batch, rng_key, picks=True), recompute)

    def encode(self, tokens: Tokens) -> Tensor:
        assert self.family.encoder
        return self._predictors(self.family.encoder, Queries(Layout.of(tokens, self.device), None), recompute=False)

    def logits_of(self, pack: Pack, recompute: bool) -> Tensor:
        family, layout = self.family, pack.layout
        read = Queries(layout, pack.masks, family.reads_first_token, family.pooled_token(layout))
        pooled = family.pool(self._hidden(family, read, recompute), layout)
        with Queries(layout, pack.masks, first_only=True).dropout():
            return family.head(pooled)

    def marks_of(self, pack: Pack, recompute: bool) -> Tensor:
        read = Queries(pack.layout, pack.masks, picked=pack.picked)
        hidden = self._hidden(self.family, read, recompute)
        with read.dropout():
            found = (self.family.states if self.family.base is self.family.model else self.family.marks)(hidden)
        return _repeated(found, pack)

    def predictors_of(self, pack: Pack, recompute: bool) -> Tensor:
        source = None
        if pack.source and self.family.encoder:
            states = pack.read
            if states is None:
                states = self._predictors(self.family.encoder, Queries(pack.source, pack.masks), recompute)
            source = Source(states, pack.source, was_given=pack.read is not None)
        read = Queries(pack.layout, pack.masks, picked=pack.picked)
        return _repeated(self._predictors(self.family, read, recompute, source), pack)

    def _pack(self, batch: Sequences, rng_key: RngKey | None, picks: bool = False) -> Pack:
        may_share = self.family.shares_prefixes if rng_key else isinstance(self.family, Decoder)
        if self.shares and picks and may_share and (prefixes := Prefixes.of(batch.inputs)):
            wanted = np.unique(prefixes.spread[batch.places], return_inverse=True)
            unique, repeats = (upload(array, self.device) for array in wanted)
            return Pack(Layout.sharing(batch.inputs, prefixes, self.device), None, unique, repeats=repeats)
        batch, rng_key = self._filled(batch, rng_key)
        masks, picked = (
            Masks(rng_key, self.device) if rng_key else None,
            self._picked(batch.places, batch.inputs) if picks else None,
        )
        source = Layout.of(batch.source, self.device) if batch.source else None
        return Pack(Layout.of(batch.inputs, self.device), masks, picked, source, batch.read)

    def _filled(self, batch: Sequences, rng_key: RngKey | None) -> tuple[Sequences, RngKey | None]:
        pays = self._is_plain and matmul.prefers_onednn()
        pays = pays and self.family.model.config.get_text_config().hidden_size ** 2 >= matmul.SMALLEST
        return filled(batch, rng_key) if pays else (batch, rng_key)

    @property
    def _is_plain(self) -> bool:
        return self.device.type == "cpu" and not torch.is_autocast_enabled("cpu")

    def _picked(self, places: NDArray[np.int64], tokens: Tokens) -> Tensor | None:
        return upload(places, self.device) if len(places) < len(tokens.ids) else None

    def _predictors(self, family: Family, read: Queries, recompute: bool, source: Source | None = None) -> Tensor:
        hidden = self._hidden(family, read, recompute, source)
        with read.dropout():
            return family.predictors(hidden)

    def _hidden(self, family: Family, read: Queries, recompute: bool, source: Source | None = None) -> Tensor:
        if isinstance(family, Registered):
            return through_hooks(family.model, partial(self._stock_stack, family, read, recompute))
        return through_hooks(family.model, partial(self._stack, family, read, recompute, source))

    def _stock_stack(self, family: Registered, read: Queries, recompute: bool) -> Tensor:
        kind, held = self.device.type, family.model.get_input_embeddings().weight.dtype
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else held
        ops = FusedOps(Queries(read.layout, read.masks), self._kernels, WeightCopies(keeps=False), dtype)
        with Device(str(self.device)).current():
            return read.pick(family.run(ops, self._in_place, recompute))

    @property
    def _kernels(self) -> Kernels:
        return TWINS

    def _stack(self, family: Family, read: Queries, recompute: bool, source: Source | None = None) -> Tensor:
        """The last layer computes only the tokens in `read`."""
        layout, masks = read.layout, read.masks
        every = Queries(layout, masks)
        with every.dropout(), self._in_place():
            hidden = family.embed(layout)[:, 0]
        shared = family.shared(hidden, layout, source)
        for layer in family.layers:
            queries = read if layer is family.layers[-1] else every
            run = partial(self._layer, family, layer, queries, masks.site if masks else 0, shared)
            hidden = run_layer(layer, run, recompute, hidden)
        return hidden

    def _layer(self, family: Family, layer: Any, queries: Queries, site: int, shared: Any, hidden: Tensor) -> Tensor:
        if queries.masks:
            # A layer that runs again in the backward pass must count its dropout from the same site.
            queries.masks.site = site
        with self._in_place():
            return family.layer(layer, hidden, queries, shared)

    def _in_place(self) -> AbstractContextManager[Any]:
        pays = self._is_plain and (torch.is_grad_enabled() or matmul.prefers_onednn())
        return OwnProducts() if pays else nullcontext()
