"""`group_by_length` evaluates the rows out of order. The script still gets their predictions in order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from transformers.trainer_utils import EvalPrediction

from snugfit.compat.evaluation import each_leaf


class Grouped(list[int]):
    """A sampler: the order in which the rows are evaluated."""


@contextmanager
def restored(trainer: Any, loader: Any) -> Iterator[Callable[[Any], Any]]:
    """Inside, `compute_metrics` gets the rows in order. This yields what puts an `EvalLoopOutput` in order."""
    order, compute = getattr(getattr(loader, "batch_sampler", None), "sampler", None), trainer.compute_metrics
    if not isinstance(order, Grouped):
        yield lambda output: output
        return
    places = np.argsort(order)

    def in_order(value: Any) -> Any:
        return each_leaf(lambda array: array[places] if len(array) == len(places) else array, value)

    def on_ordered(found: Any) -> Any:
        parts = (found.predictions, found.label_ids, found.inputs, found.losses)
        return compute(EvalPrediction(*map(in_order, parts)))

    trainer.compute_metrics = compute and on_ordered
    try:
        yield lambda output: output._replace(
            predictions=in_order(output.predictions), label_ids=in_order(output.label_ids)
        )
    finally:
        trainer.compute_metrics = compute
