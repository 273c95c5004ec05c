"""One file a task: its loss, its predictions and its scores."""

from snugfit.models.source import Head
from snugfit.tasks.labels.base import LabelTask
from snugfit.tasks.labels.classification import Classification
from snugfit.tasks.labels.multi_label import MultiLabel
from snugfit.tasks.labels.regression import Regression
from snugfit.tasks.language.base import LanguageTask
from snugfit.tasks.language.causal_lm import CausalLm
from snugfit.tasks.language.chat import Chat
from snugfit.tasks.language.masked_lm import MaskedLm
from snugfit.tasks.language.seq2seq import Seq2Seq
from snugfit.tasks.spans.base import SpanTask
from snugfit.tasks.spans.extractive_qa import ExtractiveQa
from snugfit.tasks.spans.tagging import Tagging

TASKS: dict[str, type[LabelTask]] = {
    "classification": Classification,
    "multi-label": MultiLabel,
    "regression": Regression,
}
SPAN_TASKS: dict[str, type[SpanTask]] = {"tagging": Tagging, "extractive-qa": ExtractiveQa}
LANGUAGE_TASKS: dict[str, type[LanguageTask]] = {
    "seq2seq": Seq2Seq,
    "chat": Chat,
    "causal-lm": CausalLm,
    "masked-lm": MaskedLm,
}

__all__ = ["LANGUAGE_TASKS", "SPAN_TASKS", "TASKS", "LabelTask", "LanguageTask", "SpanTask", "head_of"]


def head_of(task: str) -> Head:
    kind = SPAN_TASKS.get(task) or LANGUAGE_TASKS.get(task)
    return kind.head if kind else Head.LABELS
