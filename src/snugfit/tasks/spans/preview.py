"""A row's tokens and targets, as `snugfit check` shows them."""

from dataclasses import dataclass

from snugfit.batching import Rows
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan
from snugfit.tasks.preview import Preview, marked
from snugfit.tasks.spans.extractive_qa import END, START
from snugfit.tasks.spans.problem import SpanProblem


@dataclass(frozen=True)
class SpanPreview(Preview):
    problem: SpanProblem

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
        return int(scan.arrays["classes"][rows].reshape(len(rows), -1).any(1).argmax())
