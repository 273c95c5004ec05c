"""A saved tokenizer.json, run by `tokenizers` alone, behind as much of transformers' interface as prediction uses."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from snugfit.utils import files

# These classes add nothing to their tokenizer.json. Others have code of their own, as for language codes.
_PLAIN = {
    *("Albert", "Bart", "Bert", "Camembert", "Deberta", "DebertaV2", "DistilBert", "Electra", "Gemma", "GPT2"),
    *("GPTNeoX", "Llama", "MPNet", "PreTrained", "Qwen2", "Roberta", "T5", "TokenizersBackend", "XLMRoberta"),
}
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids"}


class _Encoded(dict[str, Any]):
    encodings: list[Any]


class SavedTokenizer:
    """It always gives token types. An exported graph takes them only if the model's own tokenizer gives them."""

    is_fast = True

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.backend_tokenizer = backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._settings = settings
        self._side = settings.get("truncation_side") or (backend.truncation or {}).get("direction", "right")
        backend.no_padding()
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        template = folder / "chat_template.jinja"
        self.chat_template: Any = template.read_text("utf-8") if template.is_file() else settings.get("chat_template")
        self.model_max_length = settings["model_max_length"]
        names = [*_ROLES, *(name for name in settings if name.endswith("_token"))]
        self.special_tokens_map = {name: settings[name] for name in names if isinstance(settings.get(name), str)}
        self.special_tokens_map |= settings.get("model_specific_special_tokens") or {}
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or ()
        self.all_special_tokens = list(dict.fromkeys([*self.special_tokens_map.values(), *extra]))
        self.all_special_ids = self.convert_tokens_to_ids(self.all_special_tokens)
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self._size = backend.get_vocab_size()

    @classmethod
    def read(cls, folder: Path) -> "SavedTokenizer | None":
        """None if it takes transformers to run it, or to say what is wrong with it."""
        with suppress(Exception):  # `tokenizers` raises no narrower kind.
            settings = files.read_json(folder / "tokenizer_config.json")
            is_plain = settings["tokenizer_class"].removesuffix("Fast").removesuffix("Tokenizer") in _PLAIN
            if is_plain and settings["pad_token"] and not (folder / "additional_chat_templates").exists():
                return cls(folder, settings)
        return None

    def __getattr__(self, name: str) -> Any:
        """Such as `eos_token` and `eos_token_id`."""
        if (role := name.removesuffix("_id")) not in _ROLES:
            raise AttributeError(name)
        token = self.special_tokens_map.get(role)
        return token if token is None or name == role else self.convert_tokens_to_ids(token)

    def __len__(self) -> int:
        return self._size

    def __call__(
        self, text: Any = None, pair: Sequence[str] | None = None, *, text_target: Any = None,
        add_special_tokens: bool = True, truncation: bool = False, max_length: int = 0, verbose: bool = True,
        return_attention_mask: bool = False, return_offsets_mapping: bool = False,
        return_special_tokens_mask: bool = False,
    ) -> _Encoded:  # fmt: skip
        text, backend = text_target if text is None else text, self.backend_tokenizer
        if truncation:
            backend.enable_truncation(max_length, direction=self._side)
        else:
            backend.no_truncation()
        rows = [text] if isinstance(text, str) else list(zip(text, pair, strict=True) if pair else text)
        encoded = _Encoded()
        encoded.encodings = backend.encode_batch(rows, add_special_tokens=add_special_tokens)
        fields = _FIELDS | ({"offset_mapping": "offsets"} if return_offsets_mapping else {})
        fields |= {"special_tokens_mask": "special_tokens_mask"} if return_special_tokens_mask else {}
        for name, field in fields.items():
            values = [getattr(row, field) for row in encoded.encodings]
            encoded[name] = values[0] if isinstance(text, str) else values
        return encoded

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: place for place, token in sorted(self.added_tokens_decoder.items())}

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if not isinstance(tokens, str):
            return [*map(self.convert_tokens_to_ids, tokens)]
        known = self.backend_tokenizer.token_to_id(tokens)
        return self.unk_token_id if known is None else known

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        spell = self.backend_tokenizer.id_to_token
        return spell(ids) if isinstance(ids, int) else [*map(spell, ids)]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = self.backend_tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)
        is_apt = not isinstance(self.backend_tokenizer.model, models.BPE) or self._settings.get(
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
        )
        for spaced in _SPACED if is_apt and self._settings.get("clean_up_tokenization_spaces") else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def apply_chat_template(self, turns: list[Any], *, tokenize: bool, **variables: Any) -> str:
        from snugfit.models.chat_template import render

        assert not tokenize
        return render(self.chat_template, turns, **self.special_tokens_map | variables)
