"""Next-token logits on a few fixed shapes. They come to the host, where the search runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, StaticLayer
from transformers.modeling_outputs import MoEModelOutput

from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.generation.steps import Cached
from snugfit.metrics import Array
from snugfit.models.source import Model
from snugfit.runtime.device import upload
from snugfit.runtime.devices import device_named
from snugfit.speedups.fixed import AlwaysPadded, Fixed, in_grid

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


class CacheShape(NamedTuple):
    """Prompts are padded to `length` and filled to `rows`. Each has `beams` slots, with room for `most` new tokens."""

    rows: int
    length: int
    most: int
    beams: int


def takes_fixed_cache(model: Model) -> bool:
    """Other models keep a state beside their keys and values, or take a token's position from the cache's size."""
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    is_placed = model.config.is_encoder_decoder or "position_ids" in Cached(model).takes
    return model._can_compile_fullgraph and is_placed and set(kinds) <= _PLAIN_LAYERS


class FixedSteps(Cached):
    """The cache is allocated whole and counts its tokens in a tensor, so every pass after the first is the same graph.

    A finished row keeps its slots, as filler. `first` is the token that starts an encoder-decoder's output.
    """

    def __init__(self, network: Fixed, prompts: Tokens, shape: CacheShape, first: int | None) -> None:
        super().__init__(network.model)
        self.device, self.shape, self.has_source = network.device, shape, first is not None
        count = len(prompts.lengths)
        self.slots: Array = np.arange(count) * shape.beams
        prompts = prompts.take(np.arange(shape.rows) % count)
        self.positions = prompts.lengths.repeat(shape.beams)
        self.inputs = self._read_prompts(prompts) if first is None else self._read_sources(prompts, first)
        self._fetch(np.arange(count))

    def advance(self, parents: Tensor | None, tokens: Tensor, *, same_sources: bool = False) -> None:
        self.slots = self.slots if parents is None else self.slots[parents.numpy()]
        if self.shape.beams > 1:
            self._branch()
        ids, positions = np.zeros((2, len(self.positions), 1), np.int64)
        ids[self.slots, 0], positions[self.slots, 0] = tokens.numpy(), self.positions[self.slots]
        self.positions += 1
        arrays = {"decoder_input_ids": ids} if self.has_source else {"input_ids": ids, "position_ids": positions}
        self._pass(**self._uploaded(arrays), **self.inputs)
        self._fetch(self.slots)

    def _read_prompts(self, prompts: Tokens) -> dict[str, Any]:
        """They are padded on the left, so that all rows write to the same place in the cache."""
        _, length, most, beams = self.shape
        real = np.arange(length + most) >= length - prompts.lengths[:, None]
        ids = np.full((len(real), length), prompts.ids[0])
        ids[real[:, :length]] = prompts.ids
        arrays = {"input_ids": ids, "attention_mask": real, "position_ids": (real.cumsum(1) - 1).clip(0)}
        self.cache = DynamicCache()
        last = {"logits_to_keep": 1} if "logits_to_keep" in self.takes else {}
        self._pass(**self._uploaded({name: array[:, :length] for name, array in arrays.items()}), **last)
        self._allocate(self.cache, length + most)
        return self._uploaded({"attention_mask": real.repeat(beams, 0)})

    def _read_sources(self, prompts: Tokens, first: int) -> dict[str, Any]:
        rows, length, most, beams = self.shape
        real = np.arange(length) < prompts.lengths[:, None]
        ids = in_grid(prompts, length, self.model.config.pad_token_id or 0)
        arrays = {"input_ids": ids, "attention_mask": real, "decoder_input_ids": np.full((rows, 1), first)}
        self.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        states = self._pass(**self._uploaded(arrays)).encoder_last_hidden_state
        self._allocate(self.cache.self_attention_cache, most)
        for layer in self.cache.cross_attention_cache.layers:
            layer.keys, layer.values = self._for_each_beam(layer.keys), self._for_each_beam(layer.values)
        masks = {"attention_mask": real.repeat(beams, 0), "decoder_attention_mask": np.ones((rows * beams, most))}
        source = MoEModelOutput(last_hidden_state=self._for_each_beam(states))
        return self._uploaded(masks) | {"encoder_outputs": source}

    def _allocate(self, cache: Any, length: int) -> None:
        """A layer at a time, so that only one is held twice."""
        for number, layer in enumerate(cache.layers):
            cache.layers[number] = StaticLayer(length)
            cache.layers[number].update(self._for_each_beam(layer.keys), self._for_each_beam(layer.values))
        self.layers = cache.layers

    def _for_each_beam(self, tensor: Tensor) -> Tensor:
        return tensor[:, None].expand(-1, self.shape.beams, *tensor.shape[1:]).flatten(0, 1)

    def _branch(self) -> None:
        """A row's beams stay in its own slots, so what it has of its source never moves."""
        starts = self.slots - self.slots % self.shape.beams
        slots, origins = starts + np.arange(len(starts)) - starts.searchsorted(starts), np.arange(len(self.positions))
        origins[slots], self.slots = self.slots, slots
        index = upload(origins, self.device)
        for layer in self.layers:
            for tensor in (layer.keys, layer.values):
                tensor.copy_(tensor.index_select(0, index))

    def _uploaded(self, arrays: dict[str, Array]) -> dict[str, Any]:
        return {name: upload(np.array(array, np.int64), self.device) for name, array in arrays.items()}

    def _pass(self, **inputs: Any) -> Any:
        with AlwaysPadded([inputs[name].shape for name in inputs if name.endswith("attention_mask")]):
            return self._run(**inputs)

    def _fetch(self, rows: Array) -> None:
        device_named(self.device.type).flush()
        self.logits = self.logits.cpu()[rows]


class Rereading:
    """For a model that takes no fixed cache: each row is read again, whole, for every token."""

    def __init__(self, network: Fixed, prompts: Tokens, first: int | None) -> None:
        self.network = network
        if first is None:
            self._read(prompts.rows(), None)
        else:
            self._read([np.array([first])] * len(prompts.lengths), prompts)

    def advance(self, parents: Tensor | None, tokens: Tensor, *, same_sources: bool = False) -> None:
        kept = np.arange(len(self.rows)) if parents is None else parents.numpy()
        rows = [
            np.append(self.rows[parent], token) for parent, token in zip(kept.tolist(), tokens.tolist(), strict=True)
        ]
        self._read(rows, self.source and self.source.take(kept))

    def _read(self, rows: Sequence[Array], source: Tokens | None) -> None:
        self.rows, self.source, inputs = rows, source, Tokens.of(rows)
        self.logits = self.network.next_logits(Sequences(inputs, inputs, source))
