"""torch's own FlashAttention over packed rows. It has no keyed dropout and no bias, and needs Ampere."""

from typing import Any

from torch import Tensor
from torch.nn.attention import varlen

from snugfit.kernels.arguments import Attention
from snugfit.kernels.twins import with_heads


def attend(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    queries, keys, behind = attention.queries, attention.keys, -1 if attention.window is None else attention.window
    found: Any = varlen.varlen_attn(
        query, with_heads(key, query.shape[1]), with_heads(value, query.shape[1]),
        queries.bounds, keys.bounds, queries.length, keys.length,
        scale=attention.scale, window_size=(behind, 0 if attention.causal else behind),
    )  # fmt: skip
    return found
