"""Writing a model in the stock format."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import transformers

from snugfit.models.hub import quietly
from snugfit.models.saved_adapter import MERGED_CONFIG
from snugfit.models.source import Model


def set_generation(model: Model, stops: list[int], most: int) -> None:
    """So that stock `generate` stops where the model was trained to."""
    config = model.generation_config
    config.update(eos_token_id=stops if len(stops) > 1 else stops[0], max_new_tokens=most, max_length=None)
    try:
        config.validate(strict=True)
    except ValueError:  # Some checkpoints ship settings that transformers loads, but refuses to save.
        ids = {name: value for name, value in vars(config).items() if name.endswith("_token_id")}
        model.generation_config = transformers.GenerationConfig(max_new_tokens=most, **ids)


def save(model: Model, tokenizer: Any, folder: Path, largest_file: int | None = None) -> None:
    # Else a run of its own, in any process of a launcher but the first, would write nothing and say nothing.
    model.should_save_on_this_rank = lambda *_: True
    with writing():
        model.save_pretrained(folder, **({"max_shard_size": largest_file} if largest_file else {}))
        tokenizer.save_pretrained(folder)


def save_beside_adapter(model: Model, tokenizer: Any, folder: Path) -> None:
    """All but the weights, so that the adapter can be used away from its run."""
    with writing():
        model.config.to_json_file(folder / MERGED_CONFIG)
        tokenizer.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


@contextmanager
def writing() -> Iterator[None]:
    try:
        # Where DeepSpeed is installed, saving imports it, and it logs to standard output.
        with quietly(), redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        if "os error" in str(error):  # How the Rust writers of weights and tokenizers report a full disk.
            raise OSError(str(error)) from None
        raise
