"""Attention over packed rows, with keyed dropout, a bias and a window. No score is ever written to memory.

As in FlashAttention, a program takes a block of a row's queries and walks over its keys with a running softmax. The
backward pass works the weights out again from each query's log-sum-exp: once for the queries, once for the keys.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.arguments import Attention, Bias
from snugfit.kernels.tiles import kept, mask_arguments, place

_UNSPECIALISED = ["tokens", "length", "distances", "behind", "ahead", "salt"]


@triton.jit
def _cells(
    start: tl.tensor, count: tl.tensor, places: tl.tensor, stride: tl.tensor, head: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where one head's vectors are for these places in a row, and which of them exist."""
    lanes = tl.arange(0, PADDED)
    cells = (start + places).to(tl.int64)[:, None] * stride + head * WIDTH + lanes[None, :]
    return cells, (places < count)[:, None] & (lanes < WIDTH)[None, :]


@triton.jit
def _vectors(
    packed: tl.tensor, start: tl.tensor, count: tl.tensor, places: tl.tensor, stride: tl.tensor, head: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    cells, inside = _cells(start, count, places, stride, head, WIDTH, PADDED)
    return tl.load(packed + cells, mask=inside, other=0.0)


@triton.jit
def _seen(
    i: tl.tensor, j: tl.tensor, q_count: tl.tensor, k_count: tl.tensor, behind: tl.tensor, ahead: tl.tensor
) -> tl.tensor:
    distance = i[:, None] - j[None, :]
    return (i < q_count)[:, None] & (j < k_count)[None, :] & (distance <= behind) & (-distance <= ahead)


@triton.jit
def _scores(
    q: tl.tensor, k: tl.tensor, i: tl.tensor, j: tl.tensor, seen: tl.tensor, head: tl.tensor, first: tl.tensor,
    pairs: tl.tensor, by_query: tl.tensor, by_key: tl.tensor, index: tl.tensor, length: tl.tensor, distances: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Not yet scaled. `first` is the row's first token, counted through all heads."""
    scores, pair = tl.dot(q, tl.trans(k)), i[:, None] * length + j[None, :]
    if pairs is not None:
        scores += tl.load(pairs + head.to(tl.int64) * length * length + pair, mask=seen, other=0.0).to(tl.float32)
    if index is not None:
        entry = tl.load(index + pair, mask=seen, other=0)
        if by_query is not None:
            scores += tl.load(by_query + (first + i)[:, None] * distances + entry, mask=seen, other=0.0).to(tl.float32)
        if by_key is not None:
            scores += tl.load(by_key + (first + j)[None, :] * distances + entry, mask=seen, other=0.0).to(tl.float32)
    return scores


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, sums: tl.tensor,
    pairs: tl.tensor, by_query: tl.tensor, by_key: tl.tensor, index: tl.tensor,
    q_bounds: tl.tensor, k_bounds: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, distances: tl.tensor, behind: tl.tensor, ahead: tl.tensor, scale: tl.tensor,
    keys: tl.tensor, bank: tl.tensor, salt: tl.tensor, gain: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, head, low = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK
    q_start, k_start = tl.load(q_bounds + row), tl.load(k_bounds + row)
    q_count, k_count = tl.load(q_bounds + row + 1) - q_start, tl.load(k_bounds + row + 1) - k_start
    if low >= q_count:
        return
    i, first = low + tl.arange(0, BLOCK), head.to(tl.int64) * tokens + q_start
    q = _vectors(query, q_start, q_count, i, q_stride, head, WIDTH, PADDED)
    most, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, PADDED], tl.float32)
    for at in range(tl.maximum(low - behind, 0), tl.minimum(low + BLOCK + ahead, k_count), BLOCK):
        j = at + tl.arange(0, BLOCK)
        seen = _seen(i, j, q_count, k_count, behind, ahead)
        k = _vectors(key, k_start, k_count, j, k_stride, head // GROUP, WIDTH, PADDED)
        v = _vectors(value, k_start, k_count, j, v_stride, head // GROUP, WIDTH, PADDED)
        scores = _scores(q, k, i, j, seen, head, first, pairs, by_query, by_key, index, length, distances)
        scores = tl.where(seen, scores * scale, -1e30)
        higher = tl.maximum(most, tl.max(scores, 1))
        weights, shrink = tl.where(seen, tl.exp(scores - higher[:, None]), 0.0), tl.exp(most - higher)
        most, total = higher, total * shrink + tl.sum(weights, 1)
        if keys is not None:
            weights *= kept(place(tl.load(keys + row), i, head), j, seen, bank, salt)
        mixed = mixed * shrink[:, None] + tl.dot(weights.to(v.dtype), v)
    total = tl.maximum(total, 1e-30)
    cells, inside = _cells(q_start, q_count, i, HEADS * WIDTH, head, WIDTH, PADDED)
    tl.store(out + cells, mixed * (gain / total)[:, None], mask=inside)
    tl.store(sums + first + i, most + tl.log(total), mask=i < q_count)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _backward_queries(
    d_out: tl.tensor, d_query: tl.tensor, d_pairs: tl.tensor, d_by_query: tl.tensor, d_by_key: tl.tensor,
    means: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, sums: tl.tensor,
    pairs: tl.tensor, by_query: tl.tensor, by_key: tl.tensor, index: tl.tensor,
    q_bounds: tl.tensor, k_bounds: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, distances: tl.tensor, behind: tl.tensor, ahead: tl.tensor, scale: tl.tensor,
    keys: tl.tensor, bank: tl.tensor, salt: tl.tensor, gain: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves in `means` each query's weighted mean of its weights' gradients."""
    row, head, low = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK
    q_start, k_start = tl.load(q_bounds + row), tl.load(k_bounds + row)
    q_count, k_count = tl.load(q_bounds + row + 1) - q_start, tl.load(k_bounds + row + 1) - k_start
    if low >= q_count:
        return
    i, first = low + tl.arange(0, BLOCK), head.to(tl.int64) * tokens + q_start
    q = _vectors(query, q_start, q_count, i, q_stride, head, WIDTH, PADDED)
    cells, inside = _cells(q_start, q_count, i, HEADS * WIDTH, head, WIDTH, PADDED)
    d_mixed = tl.load(d_out + cells, mask=inside, other=0.0)
    mean = tl.sum(d_mixed.to(tl.float32) * tl.load(out + cells, mask=inside, other=0.0).to(tl.float32), 1)
    tl.store(means + first + i, mean, mask=i < q_count)
    log_total, d_q = tl.load(sums + first + i, mask=i < q_count, other=0.0), tl.zeros([BLOCK, PADDED], tl.float32)
    for at in range(tl.maximum(low - behind, 0), tl.minimum(low + BLOCK + ahead, k_count), BLOCK):
        j = at + tl.arange(0, BLOCK)
        seen = _seen(i, j, q_count, k_count, behind, ahead)
        k = _vectors(key, k_start, k_count, j, k_stride, head // GROUP, WIDTH, PADDED)
        v = _vectors(value, k_start, k_count, j, v_stride, head // GROUP, WIDTH, PADDED)
        scores = _scores(q, k, i, j, seen, head, first, pairs, by_query, by_key, index, length, distances)
        weights = tl.exp(tl.where(seen, scores * scale - log_total[:, None], -1e30))
        d_weights = tl.dot(d_mixed, tl.trans(v))
        if keys is not None:
            d_weights *= gain * kept(place(tl.load(keys + row), i, head), j, seen, bank, salt)
        d_scores = weights * (d_weights - mean[:, None]) * scale
        d_q += tl.dot(d_scores.to(k.dtype), k)
        _add_to_bias(d_scores, i, j, seen, head, first, d_pairs, d_by_query, d_by_key, index, length, distances)
    tl.store(d_query + cells, d_q, mask=inside)


@triton.jit
def _add_to_bias(
    d_scores: tl.tensor, i: tl.tensor, j: tl.tensor, seen: tl.tensor, head: tl.tensor, first: tl.tensor,
    pairs: tl.tensor, by_query: tl.tensor, by_key: tl.tensor, index: tl.tensor, length: tl.tensor, distances: tl.tensor,
) -> None:  # fmt: skip
    pair = i[:, None] * length + j[None, :]
    if pairs is not None:
        tl.atomic_add(pairs + head.to(tl.int64) * length * length + pair, d_scores, mask=seen, sem="relaxed")
    if index is not None:
        entry = tl.load(index + pair, mask=seen, other=0)
        if by_query is not None:
            tl.atomic_add(by_query + (first + i)[:, None] * distances + entry, d_scores, mask=seen, sem="relaxed")
        if by_key is not None:
            tl.atomic_add(by_key + (first + j)[None, :] * distances + entry, d_scores, mask=seen, sem="relaxed")


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _backward_keys(
    d_out: tl.tensor, d_key: tl.tensor, d_value: tl.tensor,
    means: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, sums: tl.tensor,
    pairs: tl.tensor, by_query: tl.tensor, by_key: tl.tensor, index: tl.tensor,
    q_bounds: tl.tensor, k_bounds: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, distances: tl.tensor, behind: tl.tensor, ahead: tl.tensor, scale: tl.tensor,
    keys: tl.tensor, bank: tl.tensor, salt: tl.tensor, gain: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, group, low = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK
    q_start, k_start = tl.load(q_bounds + row), tl.load(k_bounds + row)
    q_count, k_count = tl.load(q_bounds + row + 1) - q_start, tl.load(k_bounds + row + 1) - k_start
    if low >= k_count:
        return
    j = low + tl.arange(0, BLOCK)
    k = _vectors(key, k_start, k_count, j, k_stride, group, WIDTH, PADDED)
    v = _vectors(value, k_start, k_count, j, v_stride, group, WIDTH, PADDED)
    d_k, d_v = tl.zeros([BLOCK, PADDED], tl.float32), tl.zeros([BLOCK, PADDED], tl.float32)
    for member in range(GROUP):
        head = group * GROUP + member
        first = head.to(tl.int64) * tokens + q_start
        for at in range(tl.maximum(low - ahead, 0), tl.minimum(low + BLOCK + behind, q_count), BLOCK):
            i = at + tl.arange(0, BLOCK)
            seen = _seen(i, j, q_count, k_count, behind, ahead)
            q = _vectors(query, q_start, q_count, i, q_stride, head, WIDTH, PADDED)
            d_mixed = _vectors(d_out, q_start, q_count, i, HEADS * WIDTH, head, WIDTH, PADDED)
            log_total = tl.load(sums + first + i, mask=i < q_count, other=0.0)
            mean = tl.load(means + first + i, mask=i < q_count, other=0.0)
            scores = _scores(q, k, i, j, seen, head, first, pairs, by_query, by_key, index, length, distances)
            weights = tl.exp(tl.where(seen, scores * scale - log_total[:, None], -1e30))
            dropped = weights
            if keys is not None:
                dropped = weights * gain * kept(place(tl.load(keys + row), i, head), j, seen, bank, salt)
            d_v += tl.dot(tl.trans(dropped.to(v.dtype)), d_mixed)
            d_scores = (dropped * tl.dot(d_mixed, tl.trans(v)) - weights * mean[:, None]) * scale
            d_k += tl.dot(tl.trans(d_scores.to(q.dtype)), q)
    cells, inside = _cells(k_start, k_count, j, HEADS // GROUP * WIDTH, group, WIDTH, PADDED)
    tl.store(d_key + cells, d_k, mask=inside)
    tl.store(d_value + cells, d_v, mask=inside)


def _options(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> dict[str, Any]:
    (tokens, heads, width), bias, (behind, ahead) = query.shape, attention.bias or Bias(), attention.reach
    by_token = bias.by_key if bias.by_query is None else bias.by_query
    return mask_arguments(attention.dropout, attention.keys.length) | {
        "index": None if bias.index is None else bias.index.contiguous(),
        "q_bounds": attention.queries.bounds,
        "k_bounds": attention.keys.bounds,
        "q_stride": query.stride(0),
        "k_stride": key.stride(0),
        "v_stride": value.stride(0),
        "tokens": tokens,
        "length": attention.keys.length,
        "distances": 0 if by_token is None else by_token.shape[2],
        "behind": behind,
        "ahead": ahead,
        "scale": float(attention.scale),
        "HEADS": heads,
        "GROUP": heads // key.shape[1],
        "WIDTH": width,
        "PADDED": max(16, triton.next_power_of_2(width)),
        # Wide heads and looked-up biases take more registers.
        "BLOCK": 32 if width > 64 or by_token is not None else 64,
        "num_warps": 4,
        "num_stages": 2,
    }


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: Attention, query: Tensor, key: Tensor, value: Tensor, *biases: Any) -> Tensor:
        ctx.options = options = _options(query, key, value, attention)
        (tokens, heads, _), queries, keys = query.shape, attention.queries, attention.keys
        ctx.by_queries = len(queries), heads, triton.cdiv(queries.length, options["BLOCK"])
        ctx.by_keys = len(keys), key.shape[1], triton.cdiv(keys.length, options["BLOCK"])
        out, sums = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
        _forward[ctx.by_queries](query, key, value, out, sums, *biases, **options)
        ctx.save_for_backward(query, key, value, out, sums, *biases)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, gradient = ctx.saved_tensors, gradient.contiguous()
        d_query, d_key, d_value, means = (tensor.new_empty(tensor.shape) for tensor in (*saved[:3], saved[4]))
        d_biases = [
            torch.zeros_like(bias, dtype=torch.float32) if is_needed else None
            for bias, is_needed in zip(saved[5:], ctx.needs_input_grad[4:], strict=True)
        ]
        _backward_queries[ctx.by_queries](gradient, d_query, *d_biases, means, *saved, **ctx.options)
        _backward_keys[ctx.by_keys](gradient, d_key, d_value, means, *saved, **ctx.options)
        return None, d_query, d_key, d_value, *d_biases


def attend(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """Each may be a slice of the heads of a larger tensor."""
    bias = attention.bias or Bias()
    vectors = [own if own.stride()[1:] == (own.shape[2], 1) else own.contiguous() for own in (query, key, value)]
    biases = [None if own is None else own.contiguous() for own in (bias.pairs, bias.by_query, bias.by_key)]
    return _Attend.apply(attention, *vectors, *biases)
