"""Linear modules that share an input, with their LoRA adapters, as one autograd function.

The modules keep their weights. peft still owns the adapters and their files; only its `forward` is passed by.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from snugfit.models.layers import sides
from snugfit.models.quantized import QuantizedLinear


@dataclass
class WeightCopies:
    """Weights cast to the type of a pass, with a group's side by side. One launch brings them all up to date.

    Unless it `keeps` them, each is made when it is asked for, which suits a compiler.
    """

    keeps: bool = True
    _copies: dict[tuple[object, ...], Tensor] = field(default_factory=dict)
    _pairs: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = field(default_factory=dict)

    def of(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if len(weights) == 1 and weights[0].dtype == dtype:
            return weights[0]
        key = (dtype, *map(id, weights))
        if (copy := self._copies.get(key)) is None:
            copy = torch.cat([weight.detach().to(dtype) for weight in weights])
            if self.keeps:
                parts, sources = self._pairs.setdefault(dtype, ([], []))
                self._copies[key] = copy
                parts += copy.split([len(weight) for weight in weights])
                sources += weights
        return copy

    def forget(self) -> None:
        """And keep no more."""
        self.keeps, self._copies, self._pairs = False, {}, {}

    def refresh(self, dtype: torch.dtype) -> None:
        if dtype in self._pairs:
            with torch.no_grad():
                torch._foreach_copy_(*self._pairs[dtype])


@dataclass(frozen=True)
class Member:
    """A linear module, and the matrices of its adapter: `down` is LoRA's A, and `up` its B."""

    base: Any
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 0.0

    @classmethod
    def of(cls, module: Any) -> "Member | None":
        """None for a module that does more than this file knows of."""
        if module._forward_hooks or module._forward_pre_hooks:
            return None
        if type(module) in (nn.Linear, Conv1D):
            return cls(module) if isinstance(vars(module).get("forward"), QuantizedLinear | None) else None
        if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
            return None
        names, plain = module.active_adapters, cls.of(module.base_layer)
        if not plain or len(names) != 1 or module.disable_adapters or module.merged or names[0] not in module.lora_A:
            return None
        down, up, dropout = (part[names[0]] for part in (module.lora_A, module.lora_B, module.lora_dropout))
        is_usual = not (module.lora_variant or up.bias is not None or (dropout.training and getattr(dropout, "p", 0)))
        return cls(plain.base, down.weight, up.weight, module.scaling[names[0]]) if is_usual else None

    @property
    def is_transposed(self) -> bool:
        """GPT-2's weights are [inputs, outputs]."""
        return isinstance(self.base, Conv1D)

    def matrix(self, copies: WeightCopies, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]"""
        if quantized_forward := vars(self.base).get("forward"):
            return quantized_forward.matrix(dtype)
        weight = copies.of([self.base.weight], dtype)
        return weight.T if self.is_transposed else weight


class _Group:
    def __init__(self, members: list[Member], copies: WeightCopies, dtype: torch.dtype) -> None:
        self.members, self.copies, self.dtype = members, copies, dtype
        self.sizes = [sides(member.base)[1] for member in members]
        self.weights = [member.base.weight for member in members]
        self.biases = [member.base.bias for member in members if member.base.bias is not None]
        self.downs = [member.down for member in members if member.down is not None]
        self.ups = [member.up for member in members if member.up is not None]
        self.ranks = [len(down) for down in self.downs]

    def blocks(self, outputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each matrix with its columns of `outputs`. Weights that need a copy in any case are joined in one."""
        bases = [member.base for member in self.members]
        if all(type(base) is nn.Linear and "forward" not in vars(base) for base in bases) and all(
            weight.dtype != self.dtype for weight in self.weights
        ):
            yield self.copies.of(self.weights, self.dtype), outputs
        else:
            for member, columns in zip(self.members, outputs.split(self.sizes, 1), strict=True):
                yield member.matrix(self.copies, self.dtype), columns

    def adapters(self, outputs: Tensor, low: Tensor) -> Iterator[tuple[Tensor, float, Tensor, Tensor]]:
        """Each B and its scale, with its columns of `outputs` and of the product with all the As."""
        parts = zip(self.members, outputs.split(self.sizes, 1), strict=True)
        adapted = [(member.scale, columns) for member, columns in parts if member.up is not None]
        for up, (scale, columns), own in zip(self.ups, adapted, low.split(self.ranks, 1), strict=True):
            yield up, scale, columns, own


class _Gradients(dict[Tensor, Tensor]):
    """Holds those of weights that have none yet. Any other is added in place, with no copy in its own type between."""

    def add(self, weight: Tensor, found: Tensor, scale: float = 1.0) -> None:
        if weight.requires_grad and weight.grad is not None:
            weight.grad.add_(found, alpha=scale)
        elif weight.requires_grad:
            self[weight] = found.to(weight.dtype) * scale


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, group: _Group, *trained: Tensor) -> Tensor:
        copies, dtype, low, at = group.copies, group.dtype, None, 0
        out = inputs.new_empty(len(inputs), sum(group.sizes))
        bias = copies.of(group.biases, dtype) if group.biases else None
        for matrix, columns in group.blocks(out):
            if bias is None:
                torch.mm(inputs, matrix.T, out=columns)
            else:
                torch.addmm(bias[at : (at := at + len(matrix))], inputs, matrix.T, out=columns)
        if group.downs:
            low = inputs @ copies.of(group.downs, dtype).T
            for up, scale, columns, own in group.adapters(out, low):
                columns.addmm_(own, copies.of([up], dtype).T, alpha=scale)
        needs_inputs = any(weight.requires_grad for weight in group.weights + group.downs)
        ctx.save_for_backward(inputs if needs_inputs else None, low)
        ctx.group, ctx.trained = group, trained
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, low), group, d_inputs = ctx.saved_tensors, ctx.group, None
        copies, dtype, first = group.copies, group.dtype, _Gradients()
        for matrix, columns in group.blocks(gradient) if ctx.needs_input_grad[0] else ():
            d_inputs = columns @ matrix if d_inputs is None else d_inputs.addmm_(columns, matrix)
        if any(weight.requires_grad for weight in group.weights):
            for member, found in zip(group.members, (gradient.T @ inputs).split(group.sizes), strict=True):
                first.add(member.base.weight, found.T if member.is_transposed else found)
        if any(bias.requires_grad for bias in group.biases):
            for bias, found in zip(group.biases, gradient.sum(0).split(group.sizes), strict=True):
                first.add(bias, found)
        if group.downs:
            d_low = _back_through_adapters(group, gradient, inputs, low, first)
            if d_inputs is not None:
                d_inputs.addmm_(d_low, copies.of(group.downs, dtype))
        return d_inputs, None, *map(first.get, ctx.trained)


def _back_through_adapters(
    group: _Group, gradient: Tensor, inputs: Tensor | None, low: Tensor, first: _Gradients
) -> Tensor:
    """Add the gradients of the As and Bs, and return that of `low`."""
    d_low = torch.empty_like(low)
    for (up, scale, columns, own), d_own in zip(
        group.adapters(gradient, low), d_low.split(group.ranks, 1), strict=True
    ):
        first.add(up, columns.T @ own, scale)
        d_own.addmm_(columns, group.copies.of([up], group.dtype), beta=0, alpha=scale)
    if inputs is not None:
        for down, found in zip(group.downs, (d_low.T @ inputs).split(group.ranks), strict=True):
            first.add(down, found)
    return d_low


def project(inputs: Tensor, modules: Sequence[Any], copies: WeightCopies, dtype: torch.dtype) -> Tensor | None:
    """The modules' outputs side by side, or None if they must be called one by one."""
    members = [member for module in modules if (member := Member.of(module))]
    if len(members) < len(modules) or len({member.base.bias is None for member in members}) > 1:
        return None
    group = _Group(members, copies, dtype)
    trained = [weight for weight in group.weights + group.biases + group.downs + group.ups if weight.requires_grad]
    return _Project.apply(inputs.to(dtype), group, *trained)
