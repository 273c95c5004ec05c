"""The architectures that have a padding-free path: these by `model_type`, and other decoders by one general route."""

from snugfit.models.source import Head, Model
from snugfit.speedups.families.base import Family, Source
from snugfit.speedups.families.bert import Bert, DistilBert, Roberta
from snugfit.speedups.families.deberta import Deberta
from snugfit.speedups.families.gpt2 import Gpt2
from snugfit.speedups.families.llama import Llama
from snugfit.speedups.families.modernbert import ModernBert
from snugfit.speedups.families.mpnet import MpNet
from snugfit.speedups.families.registered import Registered
from snugfit.speedups.families.t5 import T5
from snugfit.speedups.families.vit import Dinov2, Vit
from snugfit.speedups.families.wav2vec2 import Wav2Vec2

__all__ = ["Family", "Source", "family_of"]

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "mpnet": MpNet,
    "modernbert": ModernBert,
    "deberta-v2": Deberta,
    "gpt2": Gpt2,
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], Llama),
    **dict.fromkeys(["t5", "mt5"], T5),
}
_MEDIA_FAMILIES: dict[str, type[Family]] = {"vit": Vit, "dinov2": Dinov2, "wav2vec2": Wav2Vec2, "hubert": Wav2Vec2}


def family_of(model: Model, head: Head = Head.LABELS) -> Family | None:
    if head.reads_media:
        kind = _MEDIA_FAMILIES.get(model.config.model_type)
        return kind(model) if kind and kind.covers(model.config) else None
    if kind := FAMILIES.get(model.config.model_type):
        return kind(model) if head in kind.serves and kind.covers(model.config) else None
    return Registered(model, head) if Registered.takes(model, head) else None
