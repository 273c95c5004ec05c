"""Prepared data, kept between runs under a hash of all that decides it. Losing the cache costs only time."""

import gc
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from snugfit.data.store import Stored, StoreWriter
from snugfit.errors import DataError
from snugfit.utils import files

# Raise this when the same file and settings give other rows, findings or tokens.
_VERSION = 5
_MOST_BYTES = 2 * 2**30
# A large file's rows and its tokens are kept whatever their size.
_ALWAYS_KEPT = 2
_ABANDONED_SECONDS = 24 * 3600
_OBJECTS_A_COLLECTION = 100_000


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  Path's form can raise.
    return Path(os.environ.get("SNUGFIT_CACHE") or Path(home, "snugfit"), "tokens")


def scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder for large files. The system's own is often in memory, so it comes second."""
    try:
        folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        return tempfile.TemporaryDirectory(prefix=".", dir=folder(), ignore_cleanup_errors=True)
    except OSError:
        return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def no_room(error: OSError) -> DataError:
    return DataError(
        f"Cannot keep the prepared data in {folder()}: {error}. Free some disk space, or set SNUGFIT_CACHE to a "
        "folder that has room."
    )


def cached(
    key: object,
    make: Callable[[StoreWriter], dict[str, Any]],
    serves: Callable[[dict[str, Any]], bool] = lambda facts: True,
) -> tuple[Stored, bool]:
    """What `make` writes and returns, and whether that was found in the cache. Nothing is kept for the key None.

    An entry is made again unless it `serves`.
    """
    entry = folder() / hashlib.sha256(json.dumps([key, _VERSION], default=str).encode()).hexdigest()
    if key is not None and (found := _find(entry, serves)):
        return found, True
    with ExitStack() as stack:
        writer = StoreWriter(cache(lambda: Path(stack.enter_context(scratch()))))
        try:
            with _collecting_rarely():
                facts = make(writer)
            held = None if writer.spilled else Stored(writer.held(), facts)
            if not held:
                writer.close(facts)
            # Windows renames no folder whose files are mapped, so they are opened last.
            is_kept = key is not None and _keep(writer, facts, entry)
            stored = held or Stored.open(entry if is_kept else writer.folder(), verify=False)
        except OSError as error:
            raise no_room(error) from None
    if is_kept:
        with suppress(OSError):
            _evict()
    return stored, False


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A chunk's rows outlive young collections, and so set off full ones, which walk all of torch's objects too."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_A_COLLECTION), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _find(entry: Path, serves: Callable[[dict[str, Any]], bool]) -> Stored | None:
    with suppress(OSError, ValueError):
        if serves((stored := Stored.open(entry)).facts):
            with suppress(OSError):
                os.utime(entry)
            return stored
    return None


def _keep(writer: StoreWriter, facts: dict[str, Any], entry: Path) -> bool:
    try:
        writer.close(facts)
        files.remove(entry)
        writer.folder().rename(entry)
    except OSError:
        return False
    return True


def tokenizer_key(tokenizer: Any) -> object:
    """None for a tokenizer that cannot be told from another."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    inner = tokenizer.backend_tokenizer
    # Each call leaves its own truncation and padding behind.
    inner.no_truncation()
    inner.no_padding()
    facts = [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.truncation_side]
    return [*facts, tokenizer.model_input_names, version("transformers"), inner.to_str()]


def _evict() -> None:
    held = count = 0
    for entry in sorted(folder().iterdir(), key=lambda entry: -entry.stat().st_mtime):
        if entry.name.startswith("."):
            is_spare = entry.stat().st_mtime < time.time() - _ABANDONED_SECONDS and not any(
                part.stat().st_mtime > time.time() - _ABANDONED_SECONDS for part in entry.glob("*")
            )
        else:
            held, count = held + sum(part.stat().st_size for part in (entry, *entry.glob("*"))), count + 1
            is_spare = held > _MOST_BYTES and count > _ALWAYS_KEPT
        if is_spare:
            files.remove(entry)
