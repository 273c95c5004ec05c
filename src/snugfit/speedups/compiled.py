"""The padding-free path with the CPU kernels: fused layers, except where the plain ones do less arithmetic."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.data.store.sequences import Sequences
from snugfit.kernels.cpu import CpuKernels
from snugfit.kernels.cpu.products import Products
from snugfit.models.layers import sides
from snugfit.speedups.families import Family, Source
from snugfit.speedups.fused import Fused
from snugfit.speedups.gradients import OwnProducts
from snugfit.speedups.networks import Packed
from snugfit.speedups.ops import FusedOps, LayerPass, Stream
from snugfit.speedups.packing import Queries
from snugfit.speedups.projections import Member, WeightCopies
from snugfit.utils.rng import RngKey


@dataclass(frozen=True, kw_only=True)
class Compiled(Fused):
    kernels: CpuKernels

    def _stack(self, family: Family, read: Queries, recompute: bool, source: Source | None = None) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            if source and family.skips_source_projections(read.layout.length):
                return Packed._stack(self, family, read, recompute, source)
            return self._layers(family, read, recompute, source)

    def _ops(self, queries: Queries, dtype: torch.dtype) -> FusedOps:
        return _Ops(queries, self.kernels, self.copies, dtype)

    def _fused_layer(
        self, family: Family, layer: Any, step: LayerPass, site: int, hidden: Tensor, normed: Tensor
    ) -> Stream:
        queries = step.read.queries
        if not (queries.first_only and family.skips_own_projections):
            return super()._fused_layer(family, layer, step, site, hidden, normed)
        hidden = self._layer(family, layer, queries, site, step.shared, hidden)
        return hidden, hidden

    def _in_place(self) -> AbstractContextManager[Any]:
        return _AllProducts(self.kernels.products)

    def _filled(self, batch: Sequences, rng_key: RngKey | None) -> tuple[Sequences, RngKey | None]:
        return batch, rng_key


class _AllProducts(OwnProducts):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.matmul and not kwargs:
            return self.products.batched(*args)
        return super().__torch_function__(func, types, args, kwargs)


@dataclass(frozen=True)
class _Ops(FusedOps):
    kernels: CpuKernels

    def batched(self, left: Tensor, right: Tensor) -> Tensor:
        return self.kernels.products.batched(left, right)

    def linear(self, inputs: Tensor, *modules: Any) -> Tensor:
        members = [member for module in modules if (member := Member.of(module))]
        weights = [w for m in members for w in (m.base.weight, m.base.bias, m.down, m.up) if w is not None]
        trained = [weight for weight in weights if weight.requires_grad]
        if len(members) == len(modules):
            return _ProjectInPlace.apply(inputs, self.kernels.products, members, *trained)
        with self.queries.dropout(), OwnProducts(self.kernels.products):
            return torch.cat([module(inputs) for module in modules], 1)


def _matrix(member: Member) -> Tensor:
    return member.matrix(WeightCopies(keeps=False), torch.float32)


def _downs(members: Sequence[Member]) -> list[Tensor]:
    """The adapters' A matrices."""
    return [member.down for member in members if member.down is not None]


def _parts(members: Sequence[Member], outputs: Tensor, *lows: Tensor | None) -> Any:
    """Each member with its columns of the outputs, and of each tensor that has a column for each row of the As."""
    ranks = [0 if member.down is None else len(member.down) for member in members]
    by_rank = ([None] * len(members) if low is None else low.split(ranks, 1) for low in lows)
    return zip(members, outputs.split([sides(member.base)[1] for member in members], 1), *by_rank, strict=True)


class _ProjectInPlace(torch.autograd.Function):
    """As `projections._Project`, with every product written where it is needed, and no joined copy of the weights."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, products: Products, members: list[Member], *trained: Tensor) -> Tensor:
        out, downs = inputs.new_empty(len(inputs), sum(sides(member.base)[1] for member in members)), _downs(members)
        low = products.multiply(inputs, torch.cat(downs).T) if downs else None
        for member, columns, own in _parts(members, out, low):
            bias = member.base.bias
            products.multiply(inputs, _matrix(member).T, columns, bias=None if bias is None else bias.float())
            if member.up is not None:
                products.multiply(own, member.up.T, columns, adds=True, scale=member.scale)
        needs_inputs = low is not None or any(member.base.weight.requires_grad for member in members)
        ctx.save_for_backward(inputs if needs_inputs else None, low)
        ctx.products, ctx.members, ctx.trained = products, members, trained
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, low), products, members, d_inputs = ctx.saved_tensors, ctx.products, ctx.members, None
        d_low, fresh = None if low is None else torch.empty_like(low), dict[Tensor, Tensor]()
        for member, columns, own, d_own in _parts(members, gradient, low, d_low):
            base = member.base
            if ctx.needs_input_grad[0]:
                d_inputs = products.multiply(columns, _matrix(member), d_inputs, adds=d_inputs is not None)
            if base.weight.requires_grad:
                operands = (inputs.T, columns) if member.is_transposed else (columns.T, inputs)
                if base.weight.grad is None:
                    fresh[base.weight] = products.multiply(*operands)
                else:
                    products.multiply(*operands, base.weight.grad, adds=True)
            if base.bias is not None and base.bias.requires_grad:
                fresh[base.bias] = columns.sum(0)
            if member.up is not None:
                products.multiply(columns, member.up, d_own, scale=member.scale)
                # Transposed, the long operand is read along its rows.
                fresh[member.up] = products.multiply(own.T, columns, scale=member.scale).T
        if d_low is not None:
            downs = _downs(members)
            fresh.update(zip(downs, products.multiply(d_low.T, inputs).split([*map(len, downs)]), strict=True))
            if d_inputs is not None:
                products.multiply(d_low, torch.cat(downs), d_inputs, adds=True)
        return d_inputs, None, None, *map(fresh.get, ctx.trained)
