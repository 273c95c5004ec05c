"""Writing on a few fixed shapes."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from snugfit.batching import PLAIN, cut
from snugfit.data.store.sequences import Sequences
from snugfit.data.store.tokens import Tokens
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.generation.steps import Steps
from snugfit.metrics import Array
from snugfit.speedups.fixed import Fixed
from snugfit.tasks.language.generator import TextGenerator
from snugfit.tasks.language.seq2seq import Seq2Seq


class FixedShapeGenerator(TextGenerator):
    def _begin(self, prompts: Tokens, measured: Sequences | None, microbatch: MicrobatchConfig) -> tuple[Steps, Array]:
        network, sums = self.vocabulary.network, np.empty((len(prompts.lengths), 3))
        assert isinstance(network, Fixed)
        for part in cut(measured.lengths, network.cost, microbatch.tokens) if measured else ():
            assert measured
            found = self._job(rows := measured.take(part)).sums(rows, None, PLAIN)
            sums[part] = np.stack([*(column.numpy() for column in found), rows.counts], axis=1)
        if isinstance(self.problem, Seq2Seq):
            return _Rereading(network, [np.array([self.problem.first])] * len(sums), prompts), sums
        return _Rereading(network, prompts.rows(), None), sums


class _Rereading:
    """A cache of keys would grow, and so change its shape, with each token. So each row is read again, whole."""

    def __init__(self, network: Fixed, rows: Sequence[Array], source: Tokens | None) -> None:
        self.network = network
        self._read(rows, source)

    def advance(self, parents: Tensor | None, tokens: Tensor, *, same_sources: bool = False) -> None:
        kept = np.arange(len(self.rows)) if parents is None else parents.numpy()
        rows = [
            np.append(self.rows[parent], token) for parent, token in zip(kept.tolist(), tokens.tolist(), strict=True)
        ]
        self._read(rows, self.source and self.source.take(kept))

    def _read(self, rows: Sequence[Array], source: Tokens | None) -> None:
        self.rows, self.source, inputs = rows, source, Tokens.of(rows)
        self.logits = self.network.next_logits(Sequences(inputs, inputs, source))
