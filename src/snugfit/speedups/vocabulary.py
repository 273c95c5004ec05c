"""The loss over the vocabulary: at target positions only, a chunk of them at a time.

Each chunk's gradient is worked out at once, in the memory of its logits, so no logits wait for the backward pass.
"""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.batching import PLAIN, ForwardOptions
from snugfit.data.store.sequences import Sequences
from snugfit.kernels import TWINS, Kernels
from snugfit.kernels.cpu import CpuKernels
from snugfit.models.layers import is_plain, through_hooks
from snugfit.models.source import Model
from snugfit.runtime import matmul
from snugfit.runtime.device import Device, upload
from snugfit.speedups.fused import Fused
from snugfit.speedups.logits import LogitRule, SoftTargets
from snugfit.speedups.networks import Network, Padded
from snugfit.utils.rng import RngKey


@dataclass(frozen=True)
class Vocabulary:
    """If not `chunked`, this is the stock model's own way, and `network` is the padded one.

    The output layer's gradients are added `in_place`, or else by autograd, in whose hooks ZeRO looks for them.
    """

    model: Model
    network: Network
    chunked: bool
    in_place: bool = True
    rule: LogitRule = field(default_factory=LogitRule)
    temperature: float = 1.0

    def losses(
        self, batch: Sequences, smoothing: float = 0.0, rng_key: RngKey | None = None, options: ForwardOptions = PLAIN,
        weights: Tensor | None = None, *, summed: bool = False, soft: SoftTargets | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """For each target: its loss times any weight, and whether it is the model's first choice.

        `summed` promises that the backward pass is of their sum times `options.factor`. That spares it a second
        product with the vocabulary.
        """
        targets = batch.targets.ids[batch.places]
        if not self.chunked:
            assert isinstance(self.network, Padded)
            logits = self.network.logits(batch, rng_key, options.recompute).float() / self.temperature
            wanted = upload(targets, logits.device).long()
            losses = functional.cross_entropy(logits, wanted, reduction="none", label_smoothing=smoothing)
            losses = losses + soft.further_loss(logits, wanted[:, None])[:, 0] if soft else losses
            return losses if weights is None else losses * weights, logits.argmax(1) == wanted
        states = self.network.predictors(batch, rng_key, options.recompute)
        weights = torch.ones(len(states), device=states.device) if weights is None else weights
        factors = options.factor * weights if summed and options.factor and torch.is_grad_enabled() else None
        wanted = upload(targets, states.device).long()
        losses, hits = self.of_states(states, wanted, factors, smoothing, options.chunk, soft)
        return losses * weights, hits

    def of_states(
        self, states: Tensor, targets: Tensor, factors: Tensor | None, smoothing: float, chunk: int,
        soft: SoftTargets | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """`factors` must be the gradient that will reach the losses. Without them, any may."""
        kernels = self.network.kernels if isinstance(self.network, Fused) else TWINS
        output = self.model.get_output_embeddings()
        loss = _Loss(self.model, kernels, self.rule.divided(self.temperature), targets, soft, smoothing, chunk)

        def run(states: Tensor) -> tuple[Tensor, Tensor]:
            weights = (output.weight, output.bias)
            given = [None if one is None or (one.is_leaf and self._adds_to(one)) else one for one in weights]
            return _Chunked.apply(states, *given, factors, loss)

        with Device(str(states.device)).current():
            return through_hooks(output, run, states)

    def _adds_to(self, weight: Tensor) -> bool:
        return self.in_place or not weight.requires_grad

    def logits(self, batch: Sequences) -> Tensor:
        if self.chunked:
            return self.logits_of(self.network.predictors(batch))
        assert isinstance(self.network, Padded)
        return self.network.logits(batch)

    def logits_of(self, states: Tensor) -> Tensor:
        """With no gradient."""
        output, kernels = self.model.get_output_embeddings(), getattr(self.network, "kernels", None)
        if not (isinstance(kernels, CpuKernels) and is_plain(output) and output.bias is None):
            return self.rule.apply(output(states).float())
        out = states.new_empty(len(states), len(output.weight))
        return self.rule.apply(kernels.products.linear_into(out, states, output.weight))


@dataclass(frozen=True)
class _Loss:
    model: Model
    kernels: Kernels
    rule: LogitRule
    targets: Tensor
    soft: SoftTargets | None
    smoothing: float
    chunk: int
    has_gradient: bool = field(default_factory=torch.is_grad_enabled)


class _Chunked(torch.autograd.Function):
    """With `factors` the gradients are worked out in the forward pass. Without, the backward pass runs it again,
    unless the output layer is frozen: each state's gradient is then a multiple of the one for a factor of 1.

    The output layer's `weight` and `bias` are given if their gradients go through autograd, as where LoRA trains a few
    rows, and so makes the weight anew in each pass.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor | None, bias: Tensor | None, factors: Tensor | None, loss: _Loss
    ) -> tuple[Tensor, Tensor]:
        kind, output = states.device.type, loss.model.get_output_embeddings()
        ctx.given = weight, bias = [None if one is None else one.detach().requires_grad_() for one in (weight, bias)]
        if weight is not None or bias is not None:
            weight, bias = output.weight if weight is None else weight, output.bias if bias is None else bias
            output = SimpleNamespace(weight=weight, bias=bias)
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else output.weight.dtype
        ctx.run = partial(_by_chunk, loss, output, dtype)
        is_frozen = not any(one is not None and one.requires_grad for one in (output.weight, output.bias))
        ctx.is_unit = factors is None and is_frozen and loss.has_gradient and dtype != torch.float16
        factors = states.new_ones(len(states)) if ctx.is_unit else factors
        losses, hits, ctx.gradient = ctx.run(states, factors)
        ctx.save_for_backward(states if factors is None else None)
        ctx.mark_non_differentiable(hits)
        return losses, hits

    @staticmethod
    def backward(ctx: Any, incoming: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.run(ctx.saved_tensors[0], incoming.contiguous())[2] if ctx.gradient is None else ctx.gradient
        gradient = gradient * incoming[:, None].to(gradient.dtype) if ctx.is_unit else gradient
        return gradient, *(None if one is None else one.grad for one in ctx.given), None, None


def _by_chunk(
    loss: _Loss, output: Any, dtype: torch.dtype, states: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The losses and the hits. With factors, also the gradient of the states; the output layer's is added to it."""
    kernels = loss.kernels
    kind, products = states.device.type, kernels.products if isinstance(kernels, CpuKernels) else matmul
    weight, cast = output.weight.to(dtype), states.to(dtype)
    biases = [bias for bias in (output.bias, getattr(loss.model, "final_logits_bias", None)) if bias is not None]
    count = max(1, -(-len(states) // loss.chunk))
    room = cast.new_empty(-(-len(states) // count), len(weight))
    losses, hits, gradients = [], [], []
    with torch.autocast(kind, enabled=False):
        by_chunk = [None] * count if factors is None else factors[:, None].tensor_split(count)
        softs = loss.soft.split(count) if loss.soft else [None] * count
        chunks = cast.tensor_split(count), loss.targets[:, None].tensor_split(count), by_chunk, softs
        for part, wanted, factor, soft in zip(*chunks, strict=True):
            logits = products.linear_into(room[: len(part)], part, weight)
            logits = logits if "loss" in kernels.names else logits.to(output.weight.dtype)
            for bias in biases:
                logits += bias
            found, hit = _of_logits(loss, loss.rule.apply(logits), wanted, factor, soft)
            losses.append(found)
            hits.append(hit)
            if factor is not None:
                gradients.append(_back_through(products, output, weight, part, logits))
    return torch.cat(losses)[:, 0], torch.cat(hits)[:, 0], torch.cat(gradients).to(states.dtype) if gradients else None


def _of_logits(
    loss: _Loss, logits: Tensor, targets: Tensor, factors: Tensor | None, soft: SoftTargets | None
) -> tuple[Tensor, Tensor]:
    """As `cross_entropy`. The gradient that it leaves is that of the logits before the rule."""
    slopes = None if factors is None else loss.rule.slopes(logits)
    further = soft.further_loss(logits, targets) if soft else None
    losses, hits = loss.kernels.cross_entropy(logits, targets, loss.smoothing, factors)
    if soft and factors is not None:
        soft.add_gradient(logits, targets, factors)
    if slopes is not None:
        logits.mul_(slopes)
    return losses if further is None else losses + further, hits


def _back_through(products: Any, output: Any, weight: Tensor, states: Tensor, slopes: Tensor) -> Tensor:
    """Add to the output layer's gradients, and return that of `states`."""
    for tensor in (output.weight, output.bias):
        if tensor is not None and tensor.requires_grad and tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
    if output.bias is not None and output.bias.requires_grad:
        output.bias.grad += slopes.sum(0, dtype=output.bias.dtype)
    slopes = slopes.to(weight.dtype)
    if output.weight.requires_grad and weight.dtype == output.weight.dtype:
        products.add_gradient(output.weight.grad, slopes, states)
    elif output.weight.requires_grad:
        output.weight.grad += slopes.T @ states
    return products.back_through(slopes, weight)
