"""The padding-free path for accelerators, where a launch costs more than the arithmetic that it starts."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels import TWINS, Kernels
from snugfit.runtime.device import Device
from snugfit.speedups.families import Family, Source
from snugfit.speedups.gradients import OwnEmbeddings
from snugfit.speedups.networks import Packed, run_layer
from snugfit.speedups.ops import FusedOps, LayerPass, Stream
from snugfit.speedups.packing import Queries
from snugfit.speedups.projections import WeightCopies


@dataclass(frozen=True)
class Fused(Packed):
    """Its layers are each family's `fused_layer`. Embeddings and heads stay stock modules."""

    kernels: Kernels = TWINS
    copies: WeightCopies = field(default_factory=WeightCopies)

    @property
    def _is_plain(self) -> bool:
        return False

    @property
    def _kernels(self) -> Kernels:
        return self.kernels

    def _stack(self, family: Family, read: Queries, recompute: bool, source: Source | None = None) -> Tensor:
        with Device(str(self.device)).current():
            return self._layers(family, read, recompute, source)

    def _layers(self, family: Family, read: Queries, recompute: bool, source: Source | None) -> Tensor:
        layout, masks, kind = read.layout, read.masks, self.device.type
        queries = read if read.picked is None else Queries(layout, masks)
        with queries.dropout(), OwnEmbeddings():
            hidden = family.embed(layout)[:, 0]
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        if (source is None or source.was_given) and not layout.cached:
            self.copies.refresh(dtype)
        every, last = (self._ops(own, dtype) for own in (queries, read))
        layers, shared = list(family.layers), family.fused_shared(hidden, every, source)
        norms = [*map(family.first_norm, layers), None]
        stream = every.add_norm(hidden, None, 0, norms[0])
        for layer, next_norm in zip(layers, norms[1:], strict=True):
            step = LayerPass(every, last if layer is layers[-1] else every, shared, next_norm)
            run = partial(self._fused_layer, family, layer, step, masks.site if masks else 0)
            stream = run_layer(layer, run, recompute, *stream)
        return stream[0]

    def _ops(self, queries: Queries, dtype: torch.dtype) -> FusedOps:
        return FusedOps(queries, self.kernels, self.copies, dtype)

    def _fused_layer(
        self, family: Family, layer: Any, step: LayerPass, site: int, hidden: Tensor, normed: Tensor
    ) -> Stream:
        if masks := step.every.queries.masks:
            masks.site = site  # A layer that runs again in the backward pass must count from the same site.
        return family.fused_layer(layer, hidden, normed, step)
