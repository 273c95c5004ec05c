"""A row's tokens and targets, as `snugfit check` shows them."""

from typing import Any

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan
from snugfit.models.source import ModelSource
from snugfit.tasks.preview import Preview, marked
from snugfit.tasks.spans.extractive_qa import END, START
from snugfit.tasks.spans.spec import problem_class


class SpanPreview(Preview):
    def __init__(self, scan: Scan, source: ModelSource, recipe: Recipe) -> None:
        self.problem = problem_class(scan.schema).for_training(source, scan.schema.labels, recipe)
        self.max_length = self.problem.max_length

    def measure(self, examples: Examples) -> tuple[Any, int]:
        windows = self.problem.encode(examples)
        return windows.sequences.inputs.lengths, windows.cut

    def show(self, row: Examples) -> str:
        windows, labels = self.problem.encode(row).rows[0], self.problem.labels
        window = max(windows, key=lambda window: bool((window.targets[1:] > 0).any()))
        marks: list[str | None]
        if labels:
            marks = [f" {labels[target]}" if target > 0 else None for target in window.targets]
        else:
            first, last = ((window.targets & edge).argmax() for edge in (START, END))
            marks = ["" if first <= place <= last else None for place in range(len(window.ids))]
        return marked(self.problem.tokenizer, window.ids, marks)

    def row_to_show(self, scan: Scan, rows: Rows) -> int:
        """The first that has something to mark."""
        return int(scan.arrays["classes"][rows[:1000]].reshape(len(rows[:1000]), -1).any(1).argmax())
