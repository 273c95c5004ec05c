"""The architectures that have a tuned path, by `model_type`."""

from snugfit.models.source import Model
from snugfit.speedups.families.base import Family
from snugfit.speedups.families.bert import Bert, DistilBert, Roberta
from snugfit.speedups.families.deberta import Deberta
from snugfit.speedups.families.modernbert import ModernBert

__all__ = ["Family", "family_of"]

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "modernbert": ModernBert,
    "deberta-v2": Deberta,
}


def family_of(model: Model) -> Family | None:
    kind = FAMILIES.get(model.config.model_type)
    return kind(model) if kind and kind.covers(model.config) else None
