"""Any decoder whose attention goes through transformers' registry, with no code for its own layers.

The stock model runs with each token as a row of its own, [tokens, 1], so tokens meet only in the registered attention
function, which knows the real rows. A model that mixes tokens in any other way fails the start-up comparison.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.models.auto import modeling_auto

from snugfit.models.layers import checkpoint_layers
from snugfit.models.source import Head, Model
from snugfit.speedups.families.base import Decoder
from snugfit.speedups.ops import FusedOps
from snugfit.speedups.packing import Queries

NAME = "snugfit"
PLAIN_LAYERS = {"full_attention", "sliding_attention"}
Products = Callable[[], AbstractContextManager[Any]]
_OPS: ContextVar[FusedOps] = ContextVar("ops")


def _mask(*_: Any, local_size: int | None = None, **__: Any) -> Tensor | None:
    """An empty tensor whose last size is the window. Some models say only in the mask that a layer has one."""
    return None if local_size is None else torch.empty(0, 0, 0, local_size)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float = 0.0,
    scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Takes [tokens, heads, 1, width]. Sparse attention is refused here, since short rows would not show it."""
    tensors = {name for name, given in others.items() if isinstance(given, Tensor)} - {"position_ids", "cache_position"}
    if tensors or (attention_mask is not None and attention_mask.numel()):
        raise NotImplementedError(f"its attention takes {', '.join(sorted(tensors)) or 'a mask of its own'}")
    ops, width, wanted = _OPS.get(), query.shape[3], value.shape[3]
    value = value if wanted == width else functional.pad(value, (0, width - wanted))
    window = None if attention_mask is None else attention_mask.shape[3] - 1
    query, key, value = (part[:, :, 0].to(ops.dtype).contiguous() for part in (query, key, value))
    scale = width**-0.5 if scaling is None else scaling
    attended = ops.attend(query, key, value, dropout, scale, causal=True, window=window, cap=softcap, sinks=s_aux)
    return attended.view(len(query), 1, -1, width)[..., :wanted].contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)


class Registered(Decoder):
    width_copies = 10
    inner_copies = 4
    has_own_layers = False

    def __init__(self, model: Model, head: Head) -> None:
        super().__init__(model)
        self.writes = head is Head.CAUSAL
        has_cap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
        has_sinks = any("sink" in name for name, _ in model.named_parameters())
        # No kernel has these, so the scores are kept.
        self.pair_copies = self.fused_pair_copies = 4 if has_cap or has_sinks else 0

    @staticmethod
    def takes(model: Model, head: Head) -> bool:
        """Recurrent and convolution layers would need row bounds, and other kinds of attention layer another mask."""
        config = model.config.get_text_config()
        if model.config.is_encoder_decoder or head not in Decoder.serves:
            return False
        has_head = head is not Head.LABELS or hasattr(model, "score")
        is_listed = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or head is Head.CAUSAL
        parts = [part for part in model.modules() if getattr(part, "config", None) is config]
        is_causal = {part.is_causal for part in parts if hasattr(part, "is_causal")} == {True}
        is_plain = set(getattr(config, "layer_types", None) or ()) <= PLAIN_LAYERS
        is_plain &= not any(isinstance(inner, nn.Conv1d) for inner in model.get_decoder().modules())
        return (
            has_head
            and is_listed
            and is_causal
            and is_plain
            and Decoder.covers(config)
            and model._can_set_attn_implementation()
        )

    def run(self, ops: FusedOps, products: Products, recompute: bool) -> Tensor:
        """Every token's state: what the output layer takes, or else the base model's output."""
        layout, masks = ops.queries.layout, ops.queries.masks

        def contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
            # A layer that runs again in the backward pass must count its dropout from the same site.
            again = replace(ops, queries=Queries(layout, masks and masks.fork()))
            return nullcontext(), self._packing(again, products)

        checkpoint_layers(self.model, {"context_fn": contexts} if recompute else None)
        ids = layout.ids[:, None]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": layout.positions[:, None]}
        with self._packing(ops, products):
            return (self._before_output(inputs) if self.writes else self.base(**inputs, use_cache=False)[0])[:, 0]

    def _before_output(self, inputs: dict[str, Tensor]) -> Tensor:
        """The caller has run the model's own hooks already."""
        caught = []

        def catch(module: object, given: tuple[Tensor, ...]) -> Tensor:
            caught.append(given[0])
            return given[0][:0].detach()

        balances = {"output_router_logits": False} if self.has_balance_loss else {}
        with self.model.get_output_embeddings().register_forward_pre_hook(catch):
            type(self.model).forward(self.model, **inputs, use_cache=False, **balances)
        return caught[0]

    @property
    def has_balance_loss(self) -> bool:
        return bool(getattr(self.model.config.get_text_config(), "output_router_logits", False))

    @cached_property
    def _configs(self) -> list[Any]:
        found = (part.config for part in self.model.modules() if hasattr(part, "config"))
        return list({id(config): config for config in found}.values())

    @contextmanager
    def _packing(self, ops: FusedOps, products: Products) -> Iterator[None]:
        before, token = [config._attn_implementation_internal for config in self._configs], _OPS.set(ops)
        for config in self._configs:
            config._attn_implementation_internal = NAME
        try:
            with ops.queries.dropout(), products():
                yield
        finally:
            _OPS.reset(token)
            for config, name in zip(self._configs, before, strict=True):
                config._attn_implementation_internal = name

    def predictors(self, hidden: Tensor) -> Tensor:
        return hidden
