"""Two ways from tokens to logits: the stock model on padded rows, and the tuned path on packed ones."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from snugfit.data.tokens import Tokens
from snugfit.keys import Draw
from snugfit.models.source import Model
from snugfit.speedups.dropout import KeyedDropout, Masks
from snugfit.speedups.families import Family
from snugfit.speedups.gradients import InPlaceGradients
from snugfit.speedups.packing import Layout, Queries


class Network(Protocol):
    def __call__(self, tokens: Tokens, draw: Draw | None = None, recompute: bool = False) -> Tensor:
        """`draw` keys the dropout of a model in training mode."""


@dataclass(frozen=True)
class Padded:
    model: Model
    device: torch.device

    def __call__(self, tokens: Tokens, draw: Draw | None = None, recompute: bool = False) -> Tensor:
        real = np.arange(tokens.lengths.max()) < tokens.lengths[:, None]
        ids, types = np.full(real.shape, self.model.config.pad_token_id), np.zeros(real.shape, np.int64)
        ids[real], types[real] = tokens.ids, tokens.types
        arrays = {"input_ids": ids, "attention_mask": real} | ({"token_type_ids": types} if types.any() else {})
        inputs = {name: torch.from_numpy(array).to(self.device, torch.long) for name, array in arrays.items()}
        if draw is None:
            return self.model(**inputs).logits
        masks = Masks(draw, self.device)
        self._checkpoint_layers(masks if recompute else None)
        with KeyedDropout(masks, masks.rows):
            return self.model(**inputs).logits

    def _checkpoint_layers(self, masks: Masks | None) -> None:
        # transformers renamed these methods during 5.x.
        name = (
            "activation_checkpointing"
            if hasattr(self.model, "is_activation_checkpointing")
            else "gradient_checkpointing"
        )
        if masks and self.model.supports_gradient_checkpointing:

            def contexts() -> tuple[AbstractContextManager[Any], KeyedDropout]:
                return nullcontext(), KeyedDropout(masks.fork(), masks.rows)

            getattr(self.model, f"{name}_enable")({"use_reentrant": False, "context_fn": contexts})
            self.model.disable_input_require_grads()
        elif getattr(self.model, f"is_{name}"):
            getattr(self.model, f"{name}_disable")()


@dataclass(frozen=True)
class Packed:
    family: Family
    device: torch.device

    def __call__(self, tokens: Tokens, draw: Draw | None = None, recompute: bool = False) -> Tensor:
        layout = Layout(tokens, self.device)
        masks = Masks(draw, self.device) if draw else None
        with Queries(layout, masks, first_only=False).dropout(), self._in_place():
            hidden = self.family.embed(layout)[:, 0]
        shared = self.family.shared(hidden, layout)
        for layer in self.family.layers:
            first_only = layer is self.family.layers[-1] and self.family.reads_first_token
            run = partial(self._layer, layer, Queries(layout, masks, first_only), masks.site if masks else 0, shared)
            hidden = (
                checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False) if recompute else run(hidden)
            )
        pooled = self.family.pool(hidden, layout)
        with Queries(layout, masks, first_only=True).dropout():
            return self.family.head(pooled)

    def _layer(self, layer: Any, queries: Queries, site: int, shared: Any, hidden: Tensor) -> Tensor:
        if queries.masks:
            # A layer that runs again in the backward pass must count its dropout from the same site.
            queries.masks.site = site
        with self._in_place():
            return self.family.layer(layer, hidden, queries, shared)

    def _in_place(self) -> AbstractContextManager[Any]:
        pays = self.device.type == "cpu" and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        return InPlaceGradients() if pays else nullcontext()
