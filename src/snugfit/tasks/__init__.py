"""One file a task: its loss, its predictions and its scores."""

from snugfit.tasks.base import Task
from snugfit.tasks.causal_lm import CausalLm
from snugfit.tasks.chat import Chat
from snugfit.tasks.classification import Classification
from snugfit.tasks.language import LanguageTask
from snugfit.tasks.masked_lm import MaskedLm
from snugfit.tasks.multi_label import MultiLabel
from snugfit.tasks.regression import Regression
from snugfit.tasks.seq2seq import Seq2Seq

TASKS: dict[str, type[Task]] = {"classification": Classification, "multi-label": MultiLabel, "regression": Regression}
LANGUAGE_TASKS: dict[str, type[LanguageTask]] = {
    "seq2seq": Seq2Seq,
    "chat": Chat,
    "causal-lm": CausalLm,
    "masked-lm": MaskedLm,
}

__all__ = ["LANGUAGE_TASKS", "TASKS", "LanguageTask", "Task"]
