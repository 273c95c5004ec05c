"""The sizes of a model that decide its memory and its speed."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from snugfit.models.source import Head, Model


@dataclass(frozen=True)
class Shape:
    """Counts of weights, not bytes. `table` is the input embedding, and `largest` the largest other trained weight."""

    layers: int
    """That one token passes through."""
    frozen_layers: int
    """That no gradient passes through."""
    width: int
    inner: int
    heads: int
    cached: int
    """The numbers that generation keeps for one token."""
    vocabulary: int
    """The outputs for each target; none in a classifier."""
    pools: bool
    """Whether the head gives one output a row."""
    has_source: bool
    weights: int
    trained: int
    quantizable: int
    table: int
    table_width: int
    trains_table: bool
    largest: int
    matrices: tuple[tuple[int, int], ...]
    """The trained ones inside the layers."""
    by_layer: tuple[tuple[int, int], ...] = ()
    """Each layer's weights that sharding cuts, and the trained ones among them."""
    keeps_pairs: bool = True
    """Whether stock attention holds a score for each pair of tokens."""
    in_stages: bool = False
    checkpoints: bool = True
    """Whether gradient checkpointing of its stock layers leaves the activations of one small layer."""

    @classmethod
    def of(cls, model: Model, head: Head) -> "Shape":
        from snugfit.models.layers import matrices, own_weights, sides
        from snugfit.models.quantized import quantizable

        table = None if head.reads_media else model.get_input_embeddings().weight
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        outer = cls._of_media(model, head) if table is None else cls._of_text(model, head, table)
        return replace(
            outer,
            checkpoints=model.supports_gradient_checkpointing and not outer.in_stages,
            weights=sum(weight.numel() for weight in model.parameters()),
            trained=sum(weight.numel() for weight in trained),
            quantizable=sum(math.prod(sides(linear)) for linear in quantizable(model)),
            largest=max((weight.numel() for weight in trained if weight is not table), default=0),
            matrices=tuple(sides(linear) for linear in matrices(model).values() if linear.weight.requires_grad),
            by_layer=tuple(
                (sum(w.numel() for w in own), sum(w.numel() for w in own if w.requires_grad))
                for own in own_weights(model).values()
            ),
        )

    @classmethod
    def _of_text(cls, model: Model, head: Head, table: Any) -> "Shape":
        from snugfit.models.layers import stacks

        config = model.config.get_text_config()
        outer = cls.of_config(config, head, getattr(config, "hidden_size", table.shape[1]))
        frozen = sum(_is_frozen(layer) for stack in stacks(model) for layer in stack)
        return replace(
            outer,
            frozen_layers=0 if config.is_encoder_decoder else min(frozen, outer.layers - 1),
            vocabulary=len(table) if head.has_vocabulary else 0,
            table=table.numel(),
            table_width=table.shape[1],
            trains_table=table.requires_grad,
        )

    @classmethod
    def _of_media(cls, model: Model, head: Head) -> "Shape":
        """A model in stages, such as ResNet or Swin, counts as a transformer that keeps about as much for an image."""
        from snugfit.models.layers import dropout_rates, language_part, main_stack

        config = model.config.get_text_config() if head is Head.IMAGE_TEXT else model.config
        stack = main_stack(language_part(model) if head is Head.IMAGE_TEXT else model)
        if is_in_stages(config := getattr(config, "vision_config", config)):
            layers = max(4, sum(getattr(config, "depths", ())) // 2)
            outer = replace(cls.of_config(SimpleNamespace(is_encoder_decoder=False), head, 1024), layers=layers)
        else:
            outer = cls.of_config(config, head, config.hidden_size)
        frozen = outer.layers * sum(map(_is_frozen, stack)) // len(stack)
        drops_scores = any("Attention" in type(part).__name__ for part, _ in dropout_rates(model))
        return replace(
            outer,
            frozen_layers=min(frozen, outer.layers - 1),
            in_stages=is_in_stages(config),
            keeps_pairs=not is_in_stages(config) and (drops_scores or config._attn_implementation != "sdpa"),
        )

    @classmethod
    def of_config(cls, config: Any, head: Head, width: int) -> "Shape":
        """With no counts of weights."""
        heads = _size(config, "num_attention_heads") or 1
        layers = _size(config, "num_hidden_layers", "num_decoder_layers", "decoder_layers", every=True) or 1
        key_width = (_size(config, "num_key_value_heads") or heads) * (
            _size(config, "qk_head_dim", "head_dim", "d_kv") or width // heads
        )
        return cls(
            layers=layers * (2 if config.is_encoder_decoder and head is Head.LABELS else 1),
            frozen_layers=0,
            width=width,
            inner=_size(config, "intermediate_size", "hidden_dim", "d_ff", "encoder_ffn_dim", "n_inner") or 4 * width,
            heads=heads,
            cached=2 * layers * key_width,
            vocabulary=_size(config, "vocab_size") if head.has_vocabulary else 0,
            pools=head is Head.LABELS,
            has_source=head is Head.SEQ2SEQ,
            weights=0,
            trained=0,
            quantizable=0,
            table=0,
            table_width=width,
            trains_table=False,
            largest=0,
            matrices=(),
        )


def is_in_stages(config: Any) -> bool:
    """Whether a model for images shrinks them from layer to layer, and does not read one sequence of patches."""
    return hasattr(config, "depths") or not _size(config, "hidden_size") or not _size(config, "num_attention_heads")


def _is_frozen(layer: Any) -> bool:
    return not any(weight.requires_grad for weight in layer.parameters())


def _size(config: Any, *names: str, every: bool = False) -> int:
    """The first of these that the config has or, with `every`, the largest. Where layers differ, the largest's."""
    if getattr(config, "is_heterogeneous", False):
        return max(_size(layer, *names, every=every) for layer in config.per_layer_config)
    sizes = [size for name in names if isinstance(size := getattr(config, name, None), int)]
    return max(sizes if every else sizes[:1], default=0)
