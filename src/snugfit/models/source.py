"""A model's config, tokenizer and weights, from a folder or the Hub."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging as library_logging

from snugfit.errors import ModelError, SettingsError, listing

log = logging.getLogger(__name__)
Model = Any
"""A transformers model. Its class, and so its attributes, depend on the checkpoint."""

_DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class ModelSource:
    """Opening one reads no weights."""

    name: str
    config: Any
    tokenizer: Any

    @classmethod
    def open(cls, name: str) -> "ModelSource":
        folder = Path(name).expanduser()
        if (folder / "run.json").is_file():
            folder /= "model"
        if folder.exists() and not (folder / "config.json").is_file():
            raise ModelError(f"{folder} has no config.json. Give the folder that save_pretrained wrote, or a hub name.")
        name = str(folder) if folder.exists() else name
        config, tokenizer = _fetch(name, AutoConfig.from_pretrained), _fetch(name, _load_tokenizer)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
        return cls(name, config, tokenizer)

    @property
    def stored_in_fp32(self) -> bool:
        return getattr(self.config, "dtype", None) == torch.float32

    def max_length(self, wanted: int | None) -> int:
        limit = self.tokenizer.model_max_length
        if positions := getattr(self.config, "max_position_embeddings", None):
            # These count positions from just after the padding id.
            offset = self.config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet")
            limit = positions - (self.config.pad_token_id + 1 if offset else 0)
        if wanted and wanted > limit and getattr(self.config, "position_biased_input", True):
            raise SettingsError(
                f"{self.name} reads at most {limit} tokens, not {wanted}. "
                "Lower --max-length, or use a model for long texts such as answerdotai/ModernBERT-base."
            )
        return wanted or min(limit, _DEFAULT_MAX_LENGTH)

    def skeleton(self, outputs: int) -> Model:
        """The classifier with shapes but no weights."""
        config = copy.deepcopy(self.config)
        config.problem_type, config.num_labels = None, outputs
        try:
            with torch.device("meta"), quietly():
                return AutoModelForSequenceClassification.from_config(config)
        except ValueError:
            raise ModelError(
                f"transformers has no text classifier for {self.name} (a {config.model_type} model). "
                "Choose a text model, such as distilbert/distilbert-base-uncased."
            ) from None

    def load_trained(self) -> Model:
        model, missing = self._load(self.config)
        if missing:
            raise ModelError(
                f"{self.name} is not a trained classifier: it has no weights for {listing(sorted(missing), 3)}. "
                f"Train it first, with: snugfit train DATA --model {self.name}"
            )
        return model.eval()

    def load_for_training(self, labels: Sequence[str], problem_type: str) -> tuple[Model, bool]:
        """Return the model, and whether its output layer was trained on these very labels. If not, that is new."""
        config = copy.deepcopy(self.config)
        same_labels = [config.id2label[place] for place in sorted(config.id2label)] == list(labels)
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: place for place, label in enumerate(labels)}
        config.problem_type = problem_type
        model, missing = self._load(config)
        body = [name for name in missing if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name]
        if body:
            log.warning(f"{self.name} has no weights for {listing(sorted(body), 3)}; they start at random.")
        layer = output_layer(model)
        is_new = any(weight is layer.weight for name, weight in model.named_parameters() if name in missing)
        if not (is_new or same_labels):
            nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        return model, same_labels and not is_new

    def _load(self, config: Any) -> tuple[Model, set[str]]:
        model, report = _fetch(
            self.name,
            AutoModelForSequenceClassification.from_pretrained,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def output_layer(model: Model) -> nn.Linear:
    return [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == model.config.num_labels][-1]


def save(model: Model, tokenizer: Any, folder: Path) -> None:
    try:
        with quietly():
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    except Exception as error:
        if "os error" in str(error):  # How the Rust writers of weights and tokenizers report a full disk.
            raise OSError(str(error)) from None
        raise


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


def _load_tokenizer(name: str, **options: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # Without its files, transformers builds a tokenizer that knows no words, and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise ValueError("its tokenizer files are missing")
    return tokenizer


def _fetch(name: str, load: Callable[..., Any], **options: Any) -> Any:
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
