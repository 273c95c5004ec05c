"""One file a task: its loss, its predictions and its scores."""

from snugfit.tasks.base import Task
from snugfit.tasks.classification import Classification
from snugfit.tasks.multi_label import MultiLabel
from snugfit.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {"classification": Classification, "multi-label": MultiLabel, "regression": Regression}

__all__ = ["TASKS", "Task"]
