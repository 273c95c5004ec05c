"""Tokenised data, kept between runs under a hash of all that decides it. Losing the cache costs only time."""

import hashlib
import json
import logging
import os
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)
Arrays = dict[str, NDArray[Any]]
# Raise this when the same rows and settings give other tokens.
_VERSION = 1
_MOST_BYTES = 2 * 2**30


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  Path's form can raise.
    return Path(os.environ.get("SNUGFIT_CACHE") or Path(home, "snugfit"), "tokens")


def cached(tokenizer: Any, settings: object, make: Callable[[], Arrays]) -> Arrays:
    """`settings` must hold the data's fingerprint, and whatever else `make` depends on but the tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return make()
    path = folder() / f"{_key(tokenizer, settings)}.npz"
    # The archive's checksums show a damaged entry, which is then made again.
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as archive:
        arrays = dict(archive)
        log.info("Tokens:  from the cache")
        with suppress(OSError):
            path.touch()
        return arrays
    arrays = make()
    with suppress(OSError):
        _store(path, arrays)
    return arrays


def _key(tokenizer: Any, settings: object) -> str:
    inner = tokenizer.backend_tokenizer
    # Each call leaves its own truncation and padding behind.
    inner.no_truncation()
    inner.no_padding()
    facts = [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.truncation_side]
    facts += [tokenizer.model_input_names, settings, _VERSION, version("transformers")]
    return hashlib.sha256((json.dumps(facts, default=str) + inner.to_str()).encode()).hexdigest()


def _store(path: Path, arrays: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryDirectory(dir=path.parent) as aside:
        np.savez(Path(aside, path.name), **arrays)
        Path(aside, path.name).replace(path)
    held = 0
    for entry in sorted(path.parent.glob("*.npz"), key=lambda entry: -entry.stat().st_mtime):
        held += entry.stat().st_size
        if held > _MOST_BYTES and entry != path:
            entry.unlink()
