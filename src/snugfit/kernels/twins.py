"""Each kernel in plain torch. These define what the kernels compute, and run wherever a kernel cannot."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit.kernels.arguments import Attention, Bias, CachedRows, Norm
from snugfit.kernels.masks import Dropout, place

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
# cuDNN's attention builds a kernel for every new shape, and every micro-batch has one.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# A chance this far under the best one is nothing in fp32, and smaller ones are denormal, which some CPUs crawl through.
_LOWEST = -50.0
# The most tokens of a layer's cache that are copied at once.
_GATHERED = 2**15


def add_norm(
    residual: Tensor, branch: Tensor | None, dropout: Dropout | None, norm: Norm, dtype: torch.dtype, post: bool
) -> tuple[Tensor, Tensor]:
    """Add the branch, after dropout, to the residual stream, and normalise the sum.

    Return the stream, which is the normalised sum in a `post`-norm model; and the normalised sum as `dtype`.
    """
    total = residual if branch is None else activate(branch, "none", False, dropout, residual)
    wide = total.to(norm.weight.dtype)
    if norm.centred:
        normed = functional.layer_norm(wide, wide.shape[-1:], norm.weight, norm.bias, norm.eps)
    else:
        normed = functional.rms_norm(wide, wide.shape[-1:], norm.weight, norm.eps)
    return normed.to(residual.dtype) if post else total, normed.to(dtype)


def activate(values: Tensor, kind: str, gated: bool, dropout: Dropout | None, residual: Tensor | None) -> Tensor:
    """The activation, then dropout, then the sum with `residual`. If `gated`, the first half gates the second."""
    if gated:
        gate, values = values.chunk(2, -1)
        values = ACTIVATIONS[kind](gate) * values
    else:
        values = ACTIVATIONS[kind](values)
    values = dropout(values) if dropout else values
    return values if residual is None else residual + values


def rotate(values: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Rotary positions for the first `heads` of [tokens, heads, width]. `cos` and `sin` are [tokens, width]."""
    turned, rest = values.split([heads, values.shape[1] - heads], 1)
    low, high = turned.chunk(2, -1)
    turned = torch.addcmul(turned * cos[:, None], torch.cat([-high, low], -1), sin[:, None])
    return torch.cat([turned.to(values.dtype), rest], 1)


def _weights(scores: Tensor, allowed: Tensor, attention: Attention) -> Tensor:
    """The heads come first in `scores`."""
    capped = scores if attention.cap is None else (scores / attention.cap).tanh() * attention.cap
    masked = torch.where(allowed, capped, -torch.inf)
    if attention.sinks is None:
        return masked.softmax(-1).to(scores.dtype)
    sinks = attention.sinks.view(-1, 1, 1, 1).expand(*masked.shape[:3], 1)
    return torch.cat([masked, sinks], -1).softmax(-1)[..., :-1].to(scores.dtype)


def softmax(scores: Tensor, attention: Attention) -> Tensor:
    """From scaled scores of [heads, rows, queries, keys] to weights, with dropout."""
    weights = _weights(scores, attention.allowed(), attention)
    if not attention.dropout:
        return weights
    heads = torch.arange(len(scores), device=scores.device)[:, None, None]
    keys = place(attention.dropout.keys[:, None], attention.queries.columns, heads)
    return replace(attention.dropout, keys=keys)(weights)


def attend(
    query: Tensor, key: Tensor, value: Tensor, attention: Attention,
    weigh: Callable[[Tensor, Attention], Tensor] = softmax,
) -> Tensor:  # fmt: skip
    """Attention over packed [tokens, heads, width], worked out on a padded grid. Keys may have fewer heads."""
    queries, scale = attention.queries, attention.scale
    key, value = (attention.keys.to_grid(with_heads(packed, query.shape[1])) for packed in (key, value))
    query = queries.to_grid(query)
    if attention.has_kernel and not (attention.dropout or attention.bias):
        is_causal = attention.causal and attention.window is None
        mask = None if is_causal else attention.allowed()[None]
        with sdpa_kernel(SDPA_BACKENDS):
            grid = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
        return queries.from_grid(grid)
    # Scaled first, a product stays within the range of fp16.
    scores = (query if scale == 1 else query * scale) @ key.mT
    for term in _terms(attention.bias, attention) if attention.bias else ():
        scores = torch.add(scores, term.to(scores.dtype), alpha=scale)
    return queries.from_grid(weigh(scores, attention) @ value)


def attend_cached(query: Tensor, keys: Tensor, values: Tensor, rows: CachedRows, attention: Attention) -> Tensor:
    """Each row's last token, [rows, heads, width], attends to the row's tokens in the cache."""
    if len(query) > (most := max(1, _GATHERED // rows.length)):
        parts = zip(*(tensor.split(most) for tensor in (query, rows.seats, rows.lengths)), strict=True)
        some = ((own, replace(rows, seats=seats, lengths=lengths)) for own, seats, lengths in parts)
        return torch.cat([attend_cached(own, keys, values, part, attention) for own, part in some])
    columns, ends = torch.arange(rows.length, device=query.device), rows.lengths[:, None]
    allowed = (columns < ends) & (columns >= ends - 1 - (rows.length if attention.window is None else attention.window))
    # Past its end a row reads its last token again, since other slots may hold anything.
    slots = rows.table[rows.seats[:, None], torch.minimum(columns, ends - 1)].long()
    scores = (query * attention.scale).unflatten(1, (keys.shape[1], -1)) @ keys[slots].permute(0, 2, 3, 1)
    weights = _weights(scores.flatten(1, 2).transpose(0, 1)[:, :, None], allowed[:, None], attention)
    return (weights[:, :, 0].transpose(0, 1).view(scores.shape) @ values[slots].transpose(1, 2)).flatten(1, 2)


def with_heads(packed: Tensor, heads: int) -> Tensor:
    """Repeat the heads of grouped keys or values."""
    return packed if packed.shape[1] == heads else packed.repeat_interleave(heads // packed.shape[1], 1)


def _terms(bias: Bias, attention: Attention) -> list[Tensor]:
    def looked_up(by_token: Tensor, index: Tensor) -> Tensor:
        grid = attention.queries.to_grid(by_token.transpose(0, 1))
        return grid.gather(3, index.expand(*grid.shape[:2], -1, -1))

    terms = [] if bias.pairs is None else [bias.pairs[:, None]]
    if bias.index is not None and bias.by_query is not None:
        terms.append(looked_up(bias.by_query, bias.index))
    if bias.index is not None and bias.by_key is not None:
        terms.append(looked_up(bias.by_key, bias.index.T).mT)
    return terms


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's loss, and whether its target has the highest logit. All but `logits` are columns.

    `logits` is overwritten; given `factors`, with the gradient of the losses times those.
    """
    right = logits.sub_(logits.amax(1, keepdim=True)).gather(1, targets)
    aimed = torch.lerp(right, logits.mean(1, keepdim=True), smoothing) if smoothing else right
    total = logits.clamp_(min=_LOWEST).exp_().sum(1, keepdim=True)
    if factors is not None:
        factors = factors.to(total.dtype)
        logits.mul_(factors / total).scatter_add_(1, targets, factors * (smoothing - 1))
        if smoothing:
            logits -= factors * smoothing / logits.shape[1]
    return total.log() - aimed, right == 0
