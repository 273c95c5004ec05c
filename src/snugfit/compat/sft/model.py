"""The model and the tokenizer that an SFT script names, with its special tokens, chat template and adapter."""

from contextlib import suppress
from copy import deepcopy
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers

from snugfit.errors import ModelError, SettingsError
from snugfit.tasks.language.chat_format import ChatFormat

_VOCABULARY_MULTIPLE = 64


def load_model(model: Any, args: Any, quantization: Any) -> Any:
    options = _options(args) | ({"quantization_config": quantization} if quantization else {})
    if not isinstance(model, str | Path):
        if options:
            name = "quantization_config" if quantization else "model_init_kwargs"
            raise SettingsError(f"{name} cannot change a model that is loaded. Give the model's name, or leave it out.")
        return model
    if quantization and "quantization_config" in _options(args):
        raise SettingsError("quantization_config is in model_init_kwargs too. Give it once.")
    usual = {"dtype": options.pop("torch_dtype", torch.float32), "trust_remote_code": args.trust_remote_code}
    usual |= {"device_map": {"": args.device}} if "quantization_config" in options else {}
    return transformers.AutoModelForCausalLM.from_pretrained(model, **usual | options)


def load_tokenizer(given: Any, model: Any, args: Any) -> Any:
    if given is None and not model.config.name_or_path:
        raise SettingsError("The model has no name by which to find its tokenizer. Give processing_class.")
    if given is None:
        return transformers.AutoTokenizer.from_pretrained(
            model.config.name_or_path, revision=_options(args).get("revision"), trust_remote_code=args.trust_remote_code
        )
    if not isinstance(given, transformers.PreTrainedTokenizerBase):
        raise SettingsError(
            f"This trainer trains on text alone, so processing_class cannot be a {type(given).__name__}. "
            "Give a tokenizer."
        )
    return given


def _options(args: Any) -> dict[str, Any]:
    return args.model_init_kwargs if isinstance(args.model_init_kwargs, dict) else {}


def set_token(model: Any, tokenizer: Any, name: str, token: str | None) -> None:
    """`name` is `eos_token` or `pad_token`."""
    if token not in tokenizer.get_vocab():
        raise SettingsError(f"The {name} {token!r} is not in the tokenizer's vocabulary. Give one that is.")
    setattr(tokenizer, name, token)
    number = tokenizer.convert_tokens_to_ids(token)
    setattr(model.config.get_text_config(), f"{name}_id", number)
    if name == "pad_token":
        model.generation_config.pad_token_id = number
    elif number not in (stops := _stops(model)):
        model.generation_config.eos_token_id = [number, *stops]


def stop_at_end_of_turn(model: Any, tokenizer: Any) -> None:
    with suppress(ModelError):
        stop = ChatFormat(tokenizer, "").stop
        if stop and (number := tokenizer.convert_tokens_to_ids(stop)) not in _stops(model):
            model.generation_config.eos_token_id = [*_stops(model), number]


def _stops(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())


def take_template(model: Any, tokenizer: Any, path: str) -> list[int]:
    """From a Jinja file, or from another tokenizer with its added tokens. Returns the ids of those that are new."""
    if path.endswith((".jinja", ".j2")):
        if not Path(path).is_file():
            raise SettingsError(f"The chat_template_path {path!r} does not exist. Give a Jinja file or a tokenizer.")
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
        return []
    donor, before = transformers.AutoTokenizer.from_pretrained(path), tokenizer.get_vocab()
    tokenizer.chat_template = donor.get_chat_template()
    tokenizer.add_tokens([token for token in donor.added_tokens_decoder.values() if token.content not in before])
    tokenizer.eos_token = donor.eos_token
    model.config.get_text_config().eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    size = model.resize_token_embeddings(len(tokenizer), _VOCABULARY_MULTIPLE).num_embeddings
    spare = (f"<extra_id_{number}>" for number in count())
    while len(tokenizer) < size:
        tokenizer.add_tokens(next(spare))
    return sorted(set(tokenizer.get_vocab().values()) - set(before.values()))


def adapted(model: Any, config: Any, new_tokens: list[int]) -> Any:
    """New tokens are trained too: their embeddings, and the whole output layer."""
    from peft import PeftConfig, PeftModel, get_peft_model

    if not isinstance(config, PeftConfig):
        raise SettingsError(f"peft_config cannot be a {type(config).__name__}. Give one of peft's, such as LoraConfig.")
    if isinstance(model, PeftModel):
        raise SettingsError("The model has an adapter already. Leave out peft_config, or merge that adapter first.")
    if new_tokens:
        config, names = deepcopy(config), {part: name.rpartition(".")[2] for name, part in model.named_modules()}
        table, output = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
        rows = config.trainable_token_indices or {}
        rows = rows if isinstance(rows, dict) else {table: rows}
        config.trainable_token_indices = rows | {table: [*rows.get(table, ()), *new_tokens]}
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), output]))
    return get_peft_model(model, config)
