"""One pass of a decoder over a KV cache, on the padding-free path. On CUDA, one that reads no prompt is a graph."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from snugfit.batching import Rows
from snugfit.data.store.tokens import Tokens
from snugfit.generation.cache import CachedAttention, KvCache, Prefill
from snugfit.kernels import CachedRows
from snugfit.kernels.cpu import CpuKernels
from snugfit.runtime import graphs
from snugfit.runtime.device import is_out_of_memory, upload
from snugfit.speedups.fused import Fused
from snugfit.speedups.networks import Packed
from snugfit.speedups.packing import Layout, Pack
from snugfit.speedups.vocabulary import Vocabulary

log = logging.getLogger(__name__)
_SHORTEST_GRAPH, _FEWEST_ROWS = 256, 8


@dataclass(frozen=True)
class NewTokens:
    """A row's `ids` that the cache lacks. `slots` has those of all its tokens, of which these are the last."""

    ids: Sequence[int]
    slots: Rows
    seat: int


def _by_token(feeds: Sequence[NewTokens]) -> Rows:
    """Each token's id, position, slot and seat."""
    columns = [
        (token, position, feed.slots[position], feed.seat)
        for feed in feeds
        for position, token in enumerate(feed.ids, len(feed.slots) - len(feed.ids))
    ]
    return np.array(columns, np.int64).T.copy()


class Passes:
    def __init__(self, vocabulary: Vocabulary, cache: KvCache, records: bool) -> None:
        network = vocabulary.network
        assert isinstance(network, Packed)
        self.network = network if isinstance(network, Fused) else Fused(network.family, network.device)
        if isinstance(self.network.kernels, CpuKernels):
            self.network = replace(self.network, kernels=self.network.kernels.for_decoding())
            vocabulary = replace(vocabulary, network=self.network)
        self.vocabulary, self.cache, self.device = vocabulary, cache, network.device
        self.records = records and self.device.type == "cuda"
        self._graphs: dict[tuple[int, int], Callable[[Rows], Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle() if self.records else None
        # Training may have changed the weights since their last copy.
        self.network.copies.refresh(torch.get_autocast_dtype(self.device.type))

    def logits(self, feeds: Sequence[NewTokens]) -> Tensor:
        """For each row's next token. The rows with one new token must come first."""
        by_token, longest = _by_token(feeds), max(len(feed.slots) for feed in feeds)
        prompts = [feed for feed in feeds if len(feed.ids) > 1]
        if self.records and not prompts:
            states = self._replayed(by_token, longest)
        else:
            ends = np.cumsum([len(feed.ids) for feed in feeds]) - 1
            reading, picked = (self._reading(prompts), upload(ends, self.device)) if prompts else (None, None)
            states = self._states(upload(by_token, self.device), len(feeds) - len(prompts), longest, reading, picked)
        return self.vocabulary.logits_of(states)

    def _reading(self, prompts: Sequence[NewTokens]) -> Prefill:
        new, whole = Tokens.of([feed.ids for feed in prompts]), Tokens.of([feed.slots for feed in prompts])
        places = np.flatnonzero(whole.positions >= (whole.lengths - new.lengths).repeat(whole.lengths))
        continues = len(places) < len(whole.ids)
        return Prefill(
            Layout.of(new, self.device),
            Layout.of(whole, self.device),
            upload(places, self.device) if continues else None,
        )

    def _states(
        self,
        by_token: Tensor,
        decoding: int,
        longest: int,
        reading: Prefill | None = None,
        picked: Tensor | None = None,
    ) -> Tensor:
        """Only attention knows the rows, so the layout has little more than ids and positions."""
        (ids, positions, slots, seats), table = by_token, self.cache.table
        table.view(-1).index_copy_(0, torch.add(positions, seats, alpha=table.shape[1]), slots.int())
        rows = CachedRows(table, seats[:decoding], positions[:decoding] + 1, longest)
        layout = Layout((ids, ids, positions, seats, slots), (slots, positions), longest)
        layout.cached = CachedAttention(self.cache, self.network.kernels, slots, rows, reading)
        return self.network.predictors_of(Pack(layout, None, picked), recompute=False)

    def _replayed(self, by_token: Rows, longest: int) -> Tensor:
        """Rows and length are rounded up to powers of 2. Filler rows have one token each, in slot 0."""
        count = by_token.shape[1]
        shape = max(_FEWEST_ROWS, 1 << (count - 1).bit_length()), max(_SHORTEST_GRAPH, 1 << (longest - 1).bit_length())
        filled = np.pad(by_token, ((0, 0), (0, shape[0] - count)))
        return (self._graphs[shape](filled) if shape in self._graphs else self._record(filled, shape))[:count]

    def _record(self, by_token: Rows, shape: tuple[int, int]) -> Tensor:
        """The pass that must come before a recording gives this token's states, and the place for later ones."""
        inputs = graphs.GraphInputs({"tokens": by_token}, self.device)
        with graphs.recording_stream(self.device):
            states = self._states(inputs.tensors["tokens"], *shape)
        try:
            replay = graphs.record(
                lambda: states.copy_(self._states(inputs.tensors["tokens"], *shape)), self.device, self._pool
            )
        except RuntimeError as error:  # As where experts are chosen on the host.
            if is_out_of_memory(error):
                raise
            log.debug("Decoding without CUDA graphs, since recording failed with %r", error)
            self.records = False
            return states

        def replayed(given: Rows) -> Tensor:
            inputs.write({"tokens": given})
            replay()
            return states

        self._graphs[shape] = replayed
        return states
