"""One file a task: its loss, its predictions and its scores."""

from snugfit.models.source import Head
from snugfit.tasks.base import Task
from snugfit.tasks.causal_lm import CausalLm
from snugfit.tasks.chat import Chat
from snugfit.tasks.classification import Classification
from snugfit.tasks.extractive_qa import ExtractiveQa
from snugfit.tasks.language import LanguageTask
from snugfit.tasks.masked_lm import MaskedLm
from snugfit.tasks.multi_label import MultiLabel
from snugfit.tasks.regression import Regression
from snugfit.tasks.seq2seq import Seq2Seq
from snugfit.tasks.spans import SpanTask
from snugfit.tasks.tagging import Tagging

TASKS: dict[str, type[Task]] = {"classification": Classification, "multi-label": MultiLabel, "regression": Regression}
SPAN_TASKS: dict[str, type[SpanTask]] = {"tagging": Tagging, "extractive-qa": ExtractiveQa}
LANGUAGE_TASKS: dict[str, type[LanguageTask]] = {
    "seq2seq": Seq2Seq,
    "chat": Chat,
    "causal-lm": CausalLm,
    "masked-lm": MaskedLm,
}

__all__ = ["LANGUAGE_TASKS", "SPAN_TASKS", "TASKS", "LanguageTask", "SpanTask", "Task", "head_of"]


def head_of(task: str) -> Head:
    kind = SPAN_TASKS.get(task) or LANGUAGE_TASKS.get(task)
    return kind.head if kind else Head.LABELS
