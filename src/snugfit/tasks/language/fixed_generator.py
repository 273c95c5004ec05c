"""Writing on a few fixed shapes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from snugfit.batching import PLAIN, Cost, Rows, Shapes, cut
from snugfit.config import Generation
from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.generation.fixed_steps import CacheShape, FixedSteps, Rereading, takes_fixed_cache
from snugfit.generation.search import Request
from snugfit.generation.steps import Steps
from snugfit.metrics import Array
from snugfit.runtime.device import is_out_of_memory
from snugfit.speedups.fixed import Fixed
from snugfit.tasks.language.generator import TextGenerator
from snugfit.tasks.language.seq2seq import Seq2Seq

log = logging.getLogger(__name__)
_MOST_ROWS = 64
# Requests for nearly the same number of new tokens share a shape.
_TOKEN_MULTIPLE = 16


@dataclass(frozen=True)
class FixedShapeGenerator(TextGenerator):
    caches: bool = True

    def _costs(self, prompts: Tokens, how: Generation) -> tuple[Rows, Cost]:
        """Those of the padded rows. An encoder reads the whole batch at once."""
        memory, lengths = self.memory, self._padded(prompts)
        encoding = memory.shape.has_source * np.ceil(lengths * (1 + memory.cost.pair * lengths)).astype(np.int64)
        costs = memory.writing(lengths, self._room(how), how.beams) + encoding
        shapes = Shapes((tuple(np.unique(costs).tolist()),), int(costs.max()), 2**31, _MOST_ROWS)
        return costs[:, None], Cost(padded=1, shapes=shapes)

    def _padded(self, prompts: Tokens) -> Rows:
        assert self.memory.shapes
        return np.array([self.memory.shapes.length_for(0, length) for length in prompts.lengths.tolist()])

    def _room(self, how: Generation) -> int:
        most = min(how.max_new_tokens or self.most, self.problem.source.positions or 2**31)
        return -(-most // _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE

    def _continue(
        self, prompts: Tokens, asked: Sequence[Request], how: Generation, measured: Sequences | None,
        microbatch: MicrobatchConfig,
    ) -> tuple[list[list[int]], Array]:  # fmt: skip
        if not self.caches:
            return super()._continue(prompts, asked, how, measured, microbatch)
        if takes_fixed_cache(self.vocabulary.model):
            try:
                return super()._continue(prompts, asked, how, measured, microbatch)
            except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                log.debug("The fixed KV cache failed with %r", error)
        log.warning(
            "This model takes no KV cache of a fixed shape, so each row is read again for every token. For long "
            "answers, generate on a device that needs no fixed shapes."
        )
        return replace(self, caches=False)._continue(prompts, asked, how, measured, microbatch)

    def _begin(
        self, prompts: Tokens, how: Generation, measured: Sequences | None, microbatch: MicrobatchConfig
    ) -> tuple[Steps, Array]:
        network, sums = self.vocabulary.network, np.empty((len(prompts.lengths), 3))
        assert isinstance(network, Fixed)
        for part in cut(measured.lengths, network.cost, microbatch.tokens) if measured else ():
            assert measured
            found = self._job(rows := measured.take(part)).sums(rows, None, PLAIN)
            sums[part] = np.stack([*(column.numpy() for column in found), rows.counts], axis=1)
        first = self.problem.first if isinstance(self.problem, Seq2Seq) else None
        if not self.caches:
            return Rereading(network, prompts, first), sums
        return FixedSteps(network, prompts, self._shape(prompts, how, microbatch), first), sums

    def _shape(self, prompts: Tokens, how: Generation, microbatch: MicrobatchConfig) -> CacheShape:
        """A last, short batch is filled only to a power of 2."""
        costs, cost = self._costs(prompts, how)
        rows = min(cost.shape_for(costs, microbatch.forward_tokens)[0], 1 << (len(costs) - 1).bit_length())
        return CacheShape(max(rows, len(costs)), int(self._padded(prompts).max()), self._room(how), how.beams)
