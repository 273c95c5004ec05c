"""DeBERTa-v2 and v3: BERT's layer, with attention that also scores relative positions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels import Bias
from snugfit.kernels.masks import place
from snugfit.models.source import Model
from snugfit.runtime.device import upload
from snugfit.speedups.dropout import Masks
from snugfit.speedups.families.base import Source
from snugfit.speedups.families.bert import Bert
from snugfit.speedups.ops import FusedOps, LayerPass
from snugfit.speedups.packing import Layout, Queries


@dataclass(frozen=True)
class _Distances:
    """The rows of the relative-position table that this micro-batch can reach, from row `first` on.

    `index[i, j]` is the one for query i and key j. The stock model projects the whole table, for every row.
    """

    table: Tensor
    first: int
    index: Tensor

    @cached_property
    def _rows(self) -> Tensor:
        return torch.arange(self.first, self.first + len(self.table), device=self.table.device)

    def dropped(self, masks: Masks | None, rate: float) -> Tensor:
        return masks.apply(self.table, rate, place(masks.shared, self._rows)) if masks else self.table


class Deberta(Bert):
    pair_copies = 6
    fused_pair_copies = 3

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._indices: dict[tuple[int, torch.device], tuple[list[int], list[int], Tensor]] = {}

    @staticmethod
    def covers(config: Any) -> bool:
        # A convolution would mix neighbouring rows once they are packed.
        return bool(config.relative_attention and config.pos_att_type and not getattr(config, "conv_kernel_size", 0))

    def shared(self, hidden: Tensor, layout: Layout, source: Source | None) -> _Distances:
        table, length = self.base.encoder.get_rel_embedding(), layout.length
        # A CUDA graph cannot record an upload, and goes on reading what it was recorded with.
        if (key := (1 << (length - 1).bit_length(), hidden.device)) not in self._indices:
            relative = self.base.encoder.get_rel_pos(torch.empty(key[0], 0))[0]
            index = (relative + len(table) // 2).clamp(0, len(table) - 1)
            self._indices[key] = index[0].tolist(), index[:, 0].tolist(), upload(index.int(), hidden.device)
        firsts, lasts, index = self._indices[key]
        first, last = firsts[length - 1], lasts[length - 1]
        return _Distances(table[first : last + 1], first, index[:length, :length].long() - first)

    def fused_shared(self, hidden: Tensor, ops: FusedOps, source: Source | None) -> _Distances:
        return self.shared(hidden, ops.queries.layout, source)

    def projections(self, attention: Any) -> tuple[Any, Any, Any]:
        return attention.query_proj, attention.key_proj, attention.value_proj

    def attend(self, attention: Any, picked: Tensor, hidden: Tensor, queries: Queries, shared: _Distances) -> Tensor:
        query, key, value = self.project(attention, picked, hidden, queries)
        table, index = shared.dropped(queries.masks, attention.pos_dropout.p), shared.index[: len(queries.columns)]
        terms = []
        if "c2p" in attention.pos_att_type:
            linear = attention.key_proj if attention.share_att_key else attention.pos_key_proj
            terms.append(self._score(query, linear(table), index))
        if "p2c" in attention.pos_att_type:
            linear = attention.query_proj if attention.share_att_key else attention.pos_query_proj
            terms.append(self._score(key, linear(table), index.T).mT)
        scale = (query.shape[-1] * (1 + len(terms))) ** -0.5
        return queries.attend(query, key, value, attention.dropout.p, scale, bias=sum(terms[1:], terms[0]))

    def fused_attend(self, attention: Any, normed: Tensor, step: LayerPass) -> Tensor:
        ops, kinds = step.every, attention.pos_att_type
        query, key, value = self.fused_project(attention, normed, ops)
        table = step.shared.dropped(ops.queries.masks, attention.pos_dropout.p)
        shared = self.fused_project(attention, table, ops) if attention.share_att_key else None

        def scores(packed: Tensor, part: int, name: str) -> Tensor:
            positions = shared[part] if shared else ops.linear(table, getattr(attention, name))
            return ops.batched(packed.transpose(0, 1), positions.view(len(table), self.heads, -1).permute(1, 2, 0))

        by_query = scores(query, 1, "pos_key_proj") if "c2p" in kinds else None
        by_key = scores(key, 0, "pos_query_proj") if "p2c" in kinds else None
        scale = (query.shape[-1] * (1 + ("c2p" in kinds) + ("p2c" in kinds))) ** -0.5
        bias = Bias(None, by_query, by_key, step.shared.index)
        return ops.attend(query, key, value, attention.dropout.p, scale, bias=bias)

    def _score(self, grid: Tensor, positions: Tensor, index: Tensor) -> Tensor:
        by_head = positions.view(len(positions), self.heads, -1).permute(1, 2, 0)
        scores = (grid.flatten(1, 2) @ by_head).unflatten(1, grid.shape[1:3])
        return scores.gather(3, index.expand(*grid.shape[:2], -1, -1))

    def head(self, pooled: Tensor) -> Tensor:
        return self.model.classifier(self.model.dropout(self.model.pooler(pooled[:, None])))
