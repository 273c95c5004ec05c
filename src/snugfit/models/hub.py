"""Reading a model's files from a folder, the cache or the Hub, with errors that say what to do."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import logging as library_logging

from snugfit.errors import ModelError

log = logging.getLogger(__name__)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' bars and its report of the new head. What matters in it, snugfit says itself."""
    level, bars = library_logging.get_verbosity(), library_logging.is_progress_bar_enabled()
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(level)
        if bars:
            library_logging.enable_progress_bar()


def load_config(name: str, **options: Any) -> Any:
    """A model that snugfit pushed has one more file, which comes with the config."""
    config = AutoConfig.from_pretrained(name, **options)
    if not options.get("local_files_only"):
        with suppress(Exception):
            hf_hub_download(name, "snugfit.json")
    return config


def folder_of(name: str) -> Path:
    """Where the files of a model that has been opened are."""
    cached = None if Path(name).exists() else try_to_load_from_cache(name, "config.json")
    return Path(cached).parent if isinstance(cached, str) else Path(name)


def load_tokenizer(name: str, **options: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Without its files, transformers builds a tokenizer that knows no words, and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise ValueError("its tokenizer files are missing")
    return tokenizer


def fetch(name: str, load: Callable[..., Any], **options: Any) -> Any:
    """What is on this machine comes first, so a model that has been used once needs no network."""
    with quietly():
        try:
            return load(name, local_files_only=True, trust_remote_code=False, **options)
        except MemoryError:
            raise
        except Exception as error:  # Each file format fails with an error of its own.
            if Path(name).exists():
                raise ModelError(f"Cannot load the model in {name}: {error}. Save or copy it again, whole.") from None
        if "config" in options:
            log.info(f"Downloading {name} ...")
        try:
            return load(name, trust_remote_code=False, **options)
        except Exception as error:
            raise ModelError(_explain(name, error)) from None


def _explain(name: str, error: Exception) -> str:
    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    kinds = " ".join(type(cause).__name__ for cause in causes)
    if statuses & {401, 403, 404} or "HFValidationError" in kinds:
        return (
            f"There is no folder {name}, and the Hugging Face Hub gives no model of that name. "
            "Check the spelling; if the model is private or gated, log in with: hf auth login"
        )
    if any(sign in kinds for sign in ("Connect", "Timeout", "Offline", "LocalEntryNotFound", "Proxy")):
        return (
            f"{name} is not on this machine, and the Hugging Face Hub cannot be reached. "
            "Connect to the network (and unset HF_HUB_OFFLINE), or give the folder of a downloaded model."
        )
    return f"Cannot load {name}: {error} Choose a model that transformers loads without custom code."
