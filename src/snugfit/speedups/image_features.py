"""What a vision-language model's frozen tower makes of a row's images, kept from one epoch to the next."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from snugfit.models.layers import dropout_rates, language_part
from snugfit.models.source import Model

# The tower's own states, which are many times the size of what the language model reads.
_UNREAD = ("last_hidden_state", "hidden_states", "attentions")


class ImageFeatures:
    """It keeps what fits in `room` bytes, on the host. A row runs alone, so they have the bits of a new pass."""

    def __init__(self, model: Model, room: int) -> None:
        self._base, self._room, self._kept = model.base_model, room, dict[bytes, Any]()

    @staticmethod
    def serves(model: Model) -> bool:
        """Only the language model may train, or have dropout."""
        language = {*language_part(model).modules()}
        trained = [part for part in model.modules() if any(w.requires_grad for w in part.parameters(recurse=False))]
        is_fixed = {*trained, *(part for part, _ in dropout_rates(model))} <= language
        return is_fixed and hasattr(model.base_model, "get_image_features")

    @contextmanager
    def reused(self) -> Iterator[None]:
        vars(self._base)["get_image_features"] = self._features
        try:
            yield
        finally:
            del self._base.get_image_features

    def _features(self, *arguments: Any, **keywords: Any) -> Any:
        given = tree_leaves((arguments, keywords))
        device = next(one.device for one in given if isinstance(one, Tensor))
        digest = hashlib.sha256(bytes([torch.is_autocast_enabled(device.type)]))
        for one in given:
            digest.update(repr(one.shape if isinstance(one, Tensor) else one).encode())
            if isinstance(one, Tensor):
                digest.update(one.cpu().flatten().view(torch.uint8).numpy().data)
        if (key := digest.digest()) in self._kept:
            kind, kept = self._kept[key]
            return kind(**tree_map_only(Tensor, lambda values: values.to(device, copy=True), kept))
        found = type(self._base).get_image_features(self._base, *arguments, **keywords)
        if getattr(found, "pooler_output", None) is not None:
            kept = {name: values for name, values in found.items() if name not in _UNREAD}
            if (size := sum(one.nbytes for one in tree_leaves(kept) if isinstance(one, Tensor))) <= self._room:
                self._room -= size
                self._kept[key] = type(found), tree_map_only(Tensor, lambda values: values.to("cpu", copy=True), kept)
        return found
