"""A table as a model will get it: the rows that it truncates, and the tokens that it is trained on."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from snugfit.config import Recipe
from snugfit.data.checks.describe import spread_of
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan
from snugfit.data.store.sequences import NO_TARGET
from snugfit.data.store.tokens import tokenize
from snugfit.models.source import ModelSource
from snugfit.tasks.kinds import LANGUAGE_TASKS, SPAN_TASKS, head_of
from snugfit.tasks.spans.extractive_qa import END, START
from snugfit.training.validation import check_recipe
from snugfit.utils import rng as keys

# A share is then known to within half a point.
_MOST_ROWS = 50_000
_SHOWN = 240


def preview(scan: Scan, source: ModelSource, recipe: Recipe) -> tuple[dict[str, int], dict[str, Any]]:
    """The spread of the rows' tokens, and the fields of `Check` that need a model."""
    task = scan.schema.task
    check_recipe(recipe, task)
    source.require(head_of(task), task)
    view = (_Spans if task in SPAN_TASKS else _Language if task in LANGUAGE_TASKS else _Labels)(scan, source, recipe)
    rows = keys.sample(scan.size, _MOST_ROWS, recipe.seed, keys.SAMPLE)
    lengths, cuts = zip(*map(view.measure, scan.examples(rows)), strict=True)
    classes = scan.arrays["classes"][rows[:1000]].reshape(len(rows[:1000]), -1)
    # The first row that has something to mark.
    place = int(classes.any(1).argmax()) if task in SPAN_TASKS else 0
    example = view.show(next(scan.examples(rows[place : place + 1])))
    fields = {"max_length": view.max_length, "truncated": sum(cuts) / len(rows), "example": example}
    return spread_of(np.concatenate(lengths)), fields


class _Labels:
    def __init__(self, scan: Scan, source: ModelSource, recipe: Recipe) -> None:
        self.schema, self.tokenizer, self.keep = scan.schema, source.tokenizer, recipe.keep
        self.max_length = source.max_length(recipe.max_length)

    def measure(self, examples: Examples) -> tuple[Any, int]:
        """The tokens in each row as it is trained, and the rows that are truncated."""
        tokens, cut = tokenize(self.tokenizer, examples.texts, self.max_length, self.keep)
        return tokens.lengths, cut

    def show(self, row: Examples) -> str:
        ids, target = tokenize(self.tokenizer, row.texts, self.max_length, self.keep)[0].ids, row.targets[0]
        names = np.atleast_1d(target if self.schema.task == "regression" else np.array(self.schema.labels)[target])
        return f"{_marked(self.tokenizer, ids, [None] * len(ids))} ⟦{', '.join(map(str, names))}⟧"


class _Spans:
    def __init__(self, scan: Scan, source: ModelSource, recipe: Recipe) -> None:
        self.task = SPAN_TASKS[scan.schema.task].for_training(source, scan.schema.labels, recipe)
        self.max_length = self.task.max_length

    def measure(self, examples: Examples) -> tuple[Any, int]:
        windows = self.task.encode(examples)
        return windows.sequences.inputs.lengths, windows.cut

    def show(self, row: Examples) -> str:
        windows, labels = self.task.encode(row).rows[0], self.task.labels
        window = max(windows, key=lambda window: bool((window.targets[1:] > 0).any()))
        marks: list[str | None]
        if labels:
            marks = [f" {labels[target]}" if target > 0 else None for target in window.targets]
        else:
            first, last = ((window.targets & edge).argmax() for edge in (START, END))
            marks = ["" if first <= place <= last else None for place in range(len(window.ids))]
        return _marked(self.task.tokenizer, window.ids, marks)


class _Language:
    def __init__(self, scan: Scan, source: ModelSource, recipe: Recipe) -> None:
        self.task = LANGUAGE_TASKS[scan.schema.task].for_training(source, scan.schema, recipe)
        self.max_length = self.task.limits.max_length

    def measure(self, examples: Examples) -> tuple[Any, int]:
        encoded = self.task.encode(examples)
        return encoded.sequences.lengths[:, 0], max(encoded.cut, encoded.cut_targets)

    def show(self, row: Examples) -> str:
        batch = self.task.batch(self.task.encode(row).sequences.take(np.zeros(1, np.int64)), None)
        ids, targets = batch.inputs.ids, batch.targets.ids
        if batch.source:
            ids, targets = np.append(batch.source.ids, targets), np.append([NO_TARGET] * len(batch.source.ids), targets)
        elif self.task.schema.task != "masked-lm":
            ids, targets = np.append(ids, targets[-1:][targets[-1:] != NO_TARGET]), np.append(NO_TARGET, targets)
        return _marked(self.task.tokenizer, ids, [None if target == NO_TARGET else "" for target in targets])


def _marked(tokenizer: Any, ids: Any, marks: Sequence[str | None]) -> str:
    """A run of tokens with a mark stands in brackets, with the mark. Long runs lose their middles."""
    parts = []
    for mark, run in groupby(zip(ids.tolist(), marks, strict=False), key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False).strip(" ")
        text = f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}" if len(text) > _SHOWN else text
        parts.append(text if mark is None else f"⟦{text}{mark}⟧")
    return " ".join(parts).replace("\n", "\\n")
