"""Keyed dropout: a mask is a function of seed, step, row, site and position, so no split of the step changes it.

A site is one call of dropout, numbered in the order in which the stock model makes them. `kernels.masks` turns a key
and a site's salt into a mask.
"""

import copy
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from snugfit.kernels.masks import Dropout, offsets, place
from snugfit.runtime.device import upload
from snugfit.utils import rng as keys

_SHARED_SLOT = 2**32


def keys_of(rng_key: keys.RngKey) -> NDArray[np.int64]:
    """One for each row, and a last one for what all rows share."""
    hashed = keys.mix(rng_key.seed, keys.DROPOUT, rng_key.step, np.append(rng_key.slots, _SHARED_SLOT)) >> np.uint64(33)
    return hashed.astype(np.int64)


class Masks:
    """The dropout of one forward pass. `site` counts the calls so far."""

    def __init__(self, rng_key: keys.RngKey | Tensor, device: torch.device) -> None:
        """A tensor holds an RngKey's keys."""
        known = rng_key if isinstance(rng_key, Tensor) else upload(keys_of(rng_key), device)
        self.rows, self.shared = known[:-1], known[-1:]
        self.site = 0

    def fork(self) -> "Masks":
        """A counter that starts from here, for a layer that runs again in the backward pass."""
        return copy.copy(self)

    def apply(self, values: Tensor, rate: float, key: Tensor) -> Tensor:
        """`key` has an entry for each vector along the last dimension of `values`."""
        return self.next_site(rate, key)(values) if rate else values

    def next_site(self, rate: float, key: Tensor) -> Dropout:
        self.site += 1
        return Dropout(rate, _salt(self.site - 1), key)

    def next_offsets(self, key: Tensor) -> Tensor:
        """Where the next site's windows start."""
        self.site += 1
        return offsets(key, _salt(self.site - 1))

    def apply_to_rows(self, values: Tensor, rate: float, row_keys: Tensor) -> Tensor:
        """For [rows, ..., positions, width]. A tensor with another first dimension is shared by all rows."""
        if values.dim() < 2:
            return self.apply_to_rows(values.reshape(-1, 1), rate, row_keys).view(values.shape)
        by_row = len(values) == len(row_keys)
        key = row_keys if by_row else self.shared
        inner = values.shape[by_row:-1]
        if inner:
            lanes = torch.arange(math.prod(inner[:-1]), device=key.device)[:, None]
            key = place(key[:, None, None], torch.arange(inner[-1], device=key.device), lanes)
        return self.apply(values, rate, key.view(values.shape[:-1]))


class KeyedDropout(TorchFunctionMode):
    """While this is entered, stock modules draw their masks from `masks`, with a key for each of their rows."""

    def __init__(self, masks: Masks, row_keys: Tensor) -> None:
        super().__init__()
        self.masks = masks
        self.row_keys = row_keys

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.dropout:
            return self._dropout(*args, **kwargs or {})
        if func is functional.scaled_dot_product_attention and (kwargs or {}).get("dropout_p"):
            return self._attention(*args, **kwargs)
        return func(*args, **kwargs or {})

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and 0 < p < 1):
            return functional.dropout(input, p, training, inplace)
        dropped = self.masks.apply_to_rows(input, p, self.row_keys)
        return input.copy_(dropped) if inplace else dropped

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *,
        dropout_p: float,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Fused attention draws its own masks, so this spells it out."""
        if enable_gqa:
            key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
        elif attn_mask is not None:
            scores = scores + attn_mask
        return self._dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value


@lru_cache(maxsize=4096)
def _salt(site: int) -> int:
    return int(keys.mix(keys.SITE, site)[0]) >> 33 | 1
