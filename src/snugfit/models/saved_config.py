"""A saved model's config.json, read without transformers, for the architectures whose names are known here."""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from snugfit.utils import files

_SIZES = ("hidden_size", "num_attention_heads", "num_hidden_layers")
_BART = dict(zip(_SIZES, ("d_model", "encoder_attention_heads", "encoder_layers"), strict=True))
_T5 = dict(zip(_SIZES, ("d_model", "num_heads", "num_layers"), strict=True), head_dim="d_kv")
_ENCODERS = (
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "electra", "modernbert", "mpnet", "roberta"),
    "xlm-roberta",
)
_DECODERS = ("gemma", "gemma2", "gpt_neox", "llama", "mistral", "opt", "phi", "phi3", "qwen2", "qwen3")
KNOWN: dict[str, tuple[str, dict[str, str]]] = {
    **{kind: ("encoder", {}) for kind in _ENCODERS},
    **{kind: ("decoder", {}) for kind in _DECODERS},
    "distilbert": ("encoder", dict(zip(_SIZES, ("dim", "n_heads", "n_layers"), strict=True))),
    "gpt2": (
        "decoder",
        dict(zip(_SIZES, ("n_embd", "n_head", "n_layer"), strict=True), max_position_embeddings="n_positions"),
    ),
    "bart": ("encoder-decoder", _BART),
    "t5": ("encoder-decoder", _T5),
    "mt5": ("encoder-decoder", _T5),
}
"""Each model type's form, and the `attribute_map` of its config class."""


class SavedConfig(SimpleNamespace):
    """As much of a transformers config as prediction reads."""

    @classmethod
    def read(cls, folder: Path) -> "SavedConfig | None":
        """None if it takes transformers to read it, or to say what is wrong with it."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            saved = files.read_json(folder / "config.json")
            form, names = KNOWN[saved["model_type"]]
            labels = saved.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
            usual = dict.fromkeys(["architectures", "problem_type", "pad_token_id"])
            derived: dict[str, Any] = {name: saved[own] for name, own in names.items()} | {
                "form": "decoder" if form == "encoder" and saved.get("is_decoder") else form,
                "is_encoder_decoder": form == "encoder-decoder",
                "id2label": {int(place): label for place, label in labels.items()},
                "num_labels": len(labels),
                "sub_configs": {},
            }
            return cls(**usual | saved | derived)
        return None

    def get_text_config(self) -> "SavedConfig":
        return self
