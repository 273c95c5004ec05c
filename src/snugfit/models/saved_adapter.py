"""An adapter folder in peft's format, read as the model that it makes of its base."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from snugfit.errors import ModelError, listing
from snugfit.models import tokens
from snugfit.models.hub import at_commit, fetch, load_tokenizer, quietly
from snugfit.utils import files

if TYPE_CHECKING:
    from snugfit.models.source import ModelSource

MERGED_CONFIG = "merged_config.json"
"""The config of base and adapter together. Named config.json, transformers would take the folder for a whole model."""
_NAME = "adapter_config.json"
_PREFIX = "base_model.model."
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "FEATURE_EXTRACTION": "",
}


def is_adapter(folder: Path) -> bool:
    return (folder / _NAME).is_file() and not (folder / "config.json").is_file()


@dataclass(frozen=True)
class SavedAdapter:
    """`loader` is the auto class that it was trained on. `config` and `tokenizer` are those of the merged model."""

    folder: Path
    base: "ModelSource"
    loader: Any
    config: Any
    tokenizer: Any

    @classmethod
    def open(
        cls, folder: Path, open_base: Callable[[str, tuple[Path, ...]], "ModelSource"], above: tuple[Path, ...]
    ) -> "SavedAdapter":
        try:
            stored, shapes = dict(files.read_json(folder / _NAME)), _shapes(folder)
            merged = files.read_json(folder / MERGED_CONFIG) if (folder / MERGED_CONFIG).is_file() else None
        except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
            raise ModelError(
                f"Cannot read the adapter in {folder}: {error}. Save or copy the whole adapter again."
            ) from None
        if "num_virtual_tokens" in stored:
            raise ModelError(
                f"{folder} is a {stored.get('peft_type')} adapter, which cannot be merged into its base. "
                "Give a LoRA adapter, or the base model."
            )
        name, fix = stored.get("base_model_name_or_path"), f"Set base_model_name_or_path in {folder / _NAME}."
        if not name or folder.resolve() in above:
            raise ModelError(f"The adapter in {folder} names no base model. {fix}")
        try:
            base = open_base(at_commit(name, stored.get("revision")), (*above, folder.resolve()))
        except ModelError as error:
            raise ModelError(
                f"The adapter in {folder} needs its base model. {error.args[0]} If it has moved: {fix}"
            ) from None
        if base.tokenizer is None:
            raise ModelError(
                f"{folder} is an adapter for a model of {base.form}, which snugfit loads only merged. Give its run, or "
                "merge it with peft's merge_and_unload."
            )
        tokenizer = (
            fetch(str(folder), load_tokenizer) if (folder / "tokenizer_config.json").is_file() else base.tokenizer
        )
        own_class = (stored.get("auto_mapping") or {}).get("base_model_class", "")
        head = _HEADS.get(stored.get("task_type") or "") or _head_of(own_class)
        config = type(base.config).from_dict(merged) if merged else _config(base.config, tokenizer, head, shapes)
        return cls(folder, base, getattr(transformers, f"AutoModel{head}"), config, tokenizer)

    def load(self, loader: Any, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        """As `loader.from_pretrained` would give it from the merged model's folder, whatever head that has."""
        weights, generation = self._merged(options["dtype"])
        with quietly():
            with torch.device("meta"):
                model_class = type(loader.from_config(copy.deepcopy(config)))
            model, report = model_class.from_pretrained(None, config=config, state_dict=weights, **options)
            if (self.folder / "generation_config.json").is_file():
                generation = transformers.GenerationConfig.from_pretrained(self.folder)
        if generation and model.can_generate():
            model.generation_config = generation
        model.name_or_path = model.config.name_or_path = str(self.folder)  # The base of any new adapter.
        return model, report

    def _merged(self, dtype: torch.dtype) -> tuple[dict[str, torch.Tensor], Any]:
        """The weights that the base or the adapter has, and the base's generation config."""
        from peft import PeftConfig, get_peft_model

        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size = self.base.config.get_text_config().vocab_size
        model, missing = self.base.read(self.loader, config, dtype)
        tokens.resize(model, self.config.get_text_config().vocab_size)
        try:
            with quietly(), tokens.tied_as_it_is(model), warnings.catch_warnings(action="ignore"):
                wrapper = get_peft_model(model, PeftConfig.from_pretrained(str(self.folder)))
                report = wrapper.load_adapter(str(self.folder), "default", torch_device="cpu")
                if odd := [*report.unexpected_keys, *report.missing_keys]:
                    raise ValueError(f"only one of them has {listing(odd, 2)}")
                model = wrapper.merge_and_unload()
        except (ValueError, RuntimeError, KeyError, TypeError, AttributeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ModelError(
                f"The adapter in {self.folder} does not fit {self.base.name}: {cause.rstrip('.')}. "
                f"Set base_model_name_or_path in its {_NAME} to the model that it was trained on."
            ) from None
        missing -= {name.removeprefix(_PREFIX) for name in _shapes(self.folder)}
        weights = {name: weight for name, weight in model.state_dict().items() if name not in missing}
        return weights, getattr(model, "generation_config", None)


def _shapes(folder: Path) -> dict[str, list[int]]:
    if (old := folder / "adapter_model.bin").is_file() and not (folder / "adapter_model.safetensors").is_file():
        return {name: [*weight.shape] for name, weight in torch.load(old, "meta", weights_only=True).items()}
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        names = file.keys()
        return {name: file.get_slice(name).get_shape() for name in names}


def _head_of(own_class: str) -> str:
    """Without a task type, peft notes the class that it adapted."""
    endings = {head: head for head in [*_HEADS.values(), "ForMaskedLM"] if head}
    endings |= {"LMHeadModel": "ForCausalLM", "ForConditionalGeneration": "ForSeq2SeqLM"}
    return next((head for ending, head in endings.items() if own_class.endswith(ending)), "")


def _config(base: Any, tokenizer: Any, head: str, shapes: dict[str, list[int]]) -> Any:
    """peft stores no config, so the sizes of the head and of the vocabulary come from the adapter's weights."""
    config, text = (copied := copy.deepcopy(base)), copied.get_text_config()
    rows = {name: shape[0] for name, shape in shapes.items() if name.endswith(".weight") and ".lora_" not in name}
    if any("trainable_tokens" in name for name in shapes):
        text.vocab_size = max(text.vocab_size, tokens.beyond(base, tokenizer).stop)
    text.vocab_size = max([text.vocab_size, *(size for name, size in rows.items() if _is_table(name, size, text))])
    outputs = [
        size for name, size in rows.items() if {"classifier", "score", "classification_head"} & {*name.split(".")}
    ]
    if head.endswith("Classification") and outputs:
        # Any other layer of a head keeps the model's width.
        config.num_labels = next((size for size in outputs if size != text.hidden_size), text.hidden_size)
    if head:
        config.architectures = [f"AutoModel{head}"]
    return config


def _is_table(name: str, rows: int, config: Any) -> bool:
    parts = {"embed_tokens", "word_embeddings", "wte", "shared", "embed_in", "tok_embeddings", "lm_head"}
    return rows > config.vocab_size and bool(parts & {*name.split(".")})
