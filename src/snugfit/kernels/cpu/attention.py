"""The autograd function of `attention.cpp`."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.arguments import Attention, Bias
from snugfit.kernels.cpu.library import DropoutArguments, Library, dropout_arguments, integers, structure
from snugfit.kernels.cpu.rowwise import dense

_Heads = structure("Heads", **integers("data token head"))
_Bias = structure("Bias", **integers("pairs by_query by_key"))
_Job = structure(
    "Attention",
    **dict.fromkeys(["query", "key", "value"], _Heads),
    **integers("query_starts query_lengths key_starts key_lengths rows heads key_heads width behind ahead continues"),
    scale=ctypes.c_double,
    dropout=DropoutArguments,
    bias=_Bias,
    **integers("index length tokens distances"),
)


def attend(library: Library, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    bias = attention.bias or Bias()
    heads = (part if part.stride(2) == 1 else part.contiguous() for part in (query, key, value))
    terms = map(dense, (bias.pairs, bias.by_query, bias.by_key, bias.index))
    return _PackedAttention.apply(library, attention.without_bias(), *heads, *terms)


def _heads(tensor: Tensor) -> Any:
    return _Heads(tensor.data_ptr(), *tensor.stride()[:2])


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _job(attention: Attention, query: Tensor, key: Tensor, value: Tensor, *terms: Tensor | None) -> Any:
    queries, keys, (*added, index) = attention.queries, attention.keys, terms
    masks = dropout_arguments(attention.dropout, keys.length)
    job = _Job(
        *map(_heads, (query, key, value)),
        *_addresses(queries.starts, queries.lengths, keys.starts, keys.lengths),
        *(len(queries), query.shape[1], key.shape[1], query.shape[2], *attention.reach),
        *(attention.places is not None, attention.scale),
        masks,
        _Bias(*_addresses(*added)),
        *_addresses(index),
        *(queries.length, len(query), next((term.shape[2] for term in added[1:] if term is not None), 0)),
    )
    job.held = masks
    return job


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, attention: Attention, *tensors: Any) -> Tensor:
        out = tensors[0].new_empty(tensors[0].shape)
        library.call("attend", _job(attention, *tensors), _heads(out))
        ctx.save_for_backward(*tensors)
        ctx.library, ctx.attention = library, attention
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        tensors, d_out = ctx.saved_tensors, d_out.contiguous()
        d_heads = [d_out.new_empty(tensor.shape) for tensor in tensors[:3]]
        needed = zip(tensors[3:6], ctx.needs_input_grad[5:8], strict=True)
        d_terms = [torch.zeros_like(term) if needs else None for term, needs in needed]
        gradients = *map(_heads, (d_out, *d_heads)), _Bias(*_addresses(*d_terms))
        ctx.library.call("attend_backward", _job(ctx.attention, *tensors), *gradients)
        return None, None, *d_heads, *d_terms, None
