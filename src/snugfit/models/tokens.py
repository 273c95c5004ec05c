"""Embeddings for tokens that were added to a tokenizer after its model was saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from snugfit.models.hub import quietly


def beyond(config: Any, tokenizer: Any) -> range:
    """The tokenizer's ids past the config's vocabulary."""
    known = getattr(config.get_text_config(), "vocab_size", None)
    needed = max(len(tokenizer), max(tokenizer.get_added_vocab().values(), default=0) + 1)
    return range(known, needed) if known and needed > known else range(0)


def require_table(model: Any) -> None:
    table = model.get_input_embeddings()
    if not isinstance(getattr(table, "weight", None), Tensor):
        raise TypeError(f"its input layer is a {type(table).__name__}")


def resize(model: Any, size: int) -> None:
    """New rows start at the mean of the old ones, so the model's outputs hardly change. It never shrinks."""
    if size and size > len(weight := model.get_input_embeddings().weight):
        with quietly(), tied_as_it_is(model):
            model.resize_token_embeddings(size, mean_resizing=not weight.is_meta)


def tables(model: Any) -> list[str]:
    """The names of the input embedding, and of any output layer with weights of its own."""
    layers = [model.get_input_embeddings(), *[model.get_output_embeddings()] * _has_own_output(model)]
    names = {module: name for name, module in model.named_modules()}
    return [names[layer] for layer in layers]


def _has_own_output(model: Any) -> bool:
    output = model.get_output_embeddings()
    return output is not None and output.weight is not model.get_input_embeddings().weight


@contextmanager
def tied_as_it_is(model: Any) -> Iterator[None]:
    """Flan-T5's config claims a tied output layer, and its checkpoint has its own, which a new tie would lose."""
    is_false = getattr(model.config, "tie_word_embeddings", False) and _has_own_output(model)
    if is_false:
        model.config.tie_word_embeddings = False
    try:
        yield
    finally:
        if is_false:
            model.config.tie_word_embeddings = True
