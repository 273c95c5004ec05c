"""DeBERTa-v2 and v3: BERT's layer, with attention that also scores relative positions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.masks import place
from snugfit.runtime.device import upload
from snugfit.speedups.families.base import Source
from snugfit.speedups.families.bert import Bert
from snugfit.speedups.packing import Layout, Queries


@dataclass(frozen=True)
class _Distances:
    """The rows of the relative-position table that this micro-batch can reach, from row `first` on.

    `index[i, j]` is the one for query i and key j. The stock model projects the whole table, for every row.
    """

    table: Tensor
    first: int
    index: Tensor


class Deberta(Bert):
    pair_copies = 6

    @staticmethod
    def covers(config: Any) -> bool:
        # A convolution would mix neighbouring rows once they are packed.
        return bool(config.relative_attention and config.pos_att_type and not getattr(config, "conv_kernel_size", 0))

    def shared(self, hidden: Tensor, layout: Layout, source: Source | None) -> _Distances:
        table = self.base.encoder.get_rel_embedding()
        relative = self.base.encoder.get_rel_pos(torch.empty(layout.length, 0))[0]
        index = (relative + len(table) // 2).clamp(0, len(table) - 1)
        first, last = int(index[0, -1]), int(index[-1, 0])
        return _Distances(table[first : last + 1], first, upload(index - first, hidden.device))

    def projections(self, attention: Any) -> tuple[Any, Any, Any]:
        return attention.query_proj, attention.key_proj, attention.value_proj

    def attend(self, attention: Any, picked: Tensor, hidden: Tensor, queries: Queries, shared: _Distances) -> Tensor:
        query, key, value = self.project(attention, picked, hidden, queries)
        table, index = shared.table, shared.index[: len(queries.columns)]
        if queries.masks:
            rows = torch.arange(shared.first, shared.first + len(table), device=table.device)
            table = queries.masks.apply(table, attention.pos_dropout.p, place(queries.masks.shared, rows))
        terms = []
        if "c2p" in attention.pos_att_type:
            linear = attention.key_proj if attention.share_att_key else attention.pos_key_proj
            terms.append(self._score(query, linear(table), index))
        if "p2c" in attention.pos_att_type:
            linear = attention.query_proj if attention.share_att_key else attention.pos_query_proj
            terms.append(self._score(key, linear(table), index.T).mT)
        scale = (query.shape[-1] * (1 + len(terms))) ** -0.5
        return queries.attend(query, key, value, attention.dropout.p, scale, bias=sum(terms[1:], terms[0]))

    def _score(self, grid: Tensor, positions: Tensor, index: Tensor) -> Tensor:
        by_head = positions.view(len(positions), self.heads, -1).permute(1, 2, 0)
        scores = (grid.flatten(1, 2) @ by_head).unflatten(1, grid.shape[1:3])
        return scores.gather(3, index.expand(*grid.shape[:2], -1, -1))

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.dropout(self.model.pooler(pooled[:, None])))
