"""Reading a model's files from a folder, the cache or the Hub, with errors that say what to do."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from snugfit.errors import ModelError

log = logging.getLogger(__name__)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' bars and its report of the new head. What matters in it, snugfit says itself."""
    from transformers.utils import logging as library_logging

    level, bars = library_logging.get_verbosity(), library_logging.is_progress_bar_enabled()
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(level)
        if bars:
            library_logging.enable_progress_bar()


def parts_of(name: str) -> tuple[str, str | None]:
    """The repository and the revision in NAME@REVISION. A folder has no revision."""
    repo, _, revision = name.partition("@")
    return (name, None) if Path(name).exists() else (repo, revision or None)


def at_commit(name: str, commit: str | None) -> str:
    return f"{parts_of(name)[0]}@{commit}" if commit and not Path(name).exists() else name


def latest_commit(name: str) -> str | None:
    """None for a folder. huggingface_hub asks the Hub, and takes its cache if that cannot be reached."""
    from huggingface_hub import hf_hub_download

    if Path(name).exists():
        return None
    repo, revision = parts_of(name)
    try:
        with quietly():
            commit = Path(hf_hub_download(repo, "config.json", revision=revision)).parent.name
    except Exception as error:  # The client passes on those of its HTTP library.
        raise ModelError(_explain(name, error)) from None
    return commit


def cached_commit(name: str) -> str | None:
    return None if (folder := folder_of(name)) == Path(name) else folder.name


def folder_of(name: str) -> Path:
    """Where the files of a model that has been opened are."""
    cached = None if Path(name).exists() else _cached(name, "config.json")
    return Path(cached).parent if isinstance(cached, str) else Path(name)


def knows_of(name: str, file: str) -> bool:
    """Whether the cache has the file, or knows that the model has none."""
    return _cached(name, file) is not None


def download(name: str, files: Iterable[str], *, if_there: bool = False) -> None:
    """Files that transformers does not ask for. `name` has its commit, so none is asked for twice."""
    from huggingface_hub import hf_hub_download

    repo, commit = parts_of(name)
    for file in (file for file in files if not knows_of(name, file)):
        try:
            with quietly():
                hf_hub_download(repo, file, revision=commit)
        except Exception as error:
            if not if_there:
                raise ModelError(_explain(name, error)) from None


def _cached(name: str, file: str) -> object:
    from huggingface_hub import try_to_load_from_cache

    repo, revision = parts_of(name)
    with suppress(ValueError):  # No repository can have that name.
        return try_to_load_from_cache(repo, file, revision=revision)
    return None


def load_tokenizer(name: str, **options: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Without its files, transformers builds a tokenizer that knows no words, and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise ValueError("its tokenizer files are missing")
    return tokenizer


def fetch(name: str, load: Callable[..., Any], **options: Any) -> Any:
    """`name` is a folder, or has its commit. A commit's files never change, so the cache comes first."""
    name, commit = parts_of(name)
    options |= {"revision": commit} if commit else {}
    with quietly():
        try:
            return load(name, local_files_only=True, trust_remote_code=False, **options)
        except MemoryError:
            raise
        except Exception as error:  # Each file format fails with an error of its own.
            if Path(name).exists():
                raise ModelError(
                    f"Cannot load the model in {name}: {error}. Save or copy the whole model again."
                ) from None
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
        what = "name and revision" if "@" in name else "name"
        return (
            f"There is no folder {name}, and the Hugging Face Hub gives no model of that {what}. "
            "Check the spelling; if the model is private or gated, log in with: hf auth login"
        )
    if any(sign in kinds for sign in ("Connect", "Timeout", "Offline", "LocalEntryNotFound", "Proxy")):
        return (
            f"{name} is not on this machine, and the Hugging Face Hub cannot be reached. "
            "Connect to the network (and unset HF_HUB_OFFLINE), or give the folder of a downloaded model."
        )
    return f"Cannot load {name}: {error} Choose a model that transformers loads without custom code."
