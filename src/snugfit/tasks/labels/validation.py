"""Scoring rows a block at a time, so that memory does not grow with rows times labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.store import gather
from snugfit.engine.step_runner import StepRunner
from snugfit.metrics import Array
from snugfit.metrics.assessment import Answers
from snugfit.tasks.labels.problem import LabelProblem
from snugfit.tasks.labels.windows import TextWindows

_LOGITS_A_BLOCK = 2**18
# While it is reduced or tuned on.
_BYTES_A_LOGIT = 48


@dataclass(frozen=True)
class Reduced:
    """What `LabelProblem.reduce` gave, with what it was `fitted` by. `answers` are kept only for an extra metric."""

    outputs: Array
    targets: Array
    fitted: dict[str, Any]
    answers: Answers | None = None


def row_blocks(rows: Rows, labels: int) -> Iterator[Rows]:
    size = max(1, _LOGITS_A_BLOCK // labels)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def scoring_bytes(problem: LabelProblem, rows: int, recipe: Recipe, *, keeps: bool) -> int:
    labels = len(problem.labels)
    held = rows if keeps else max(-(-rows // problem.tuning_stride(rows, recipe)), min(rows, _LOGITS_A_BLOCK // labels))
    # The rows take most of their room only once the logits have gone.
    return int(max(_BYTES_A_LOGIT * held * labels + problem.bytes_a_row * rows / 4, problem.bytes_a_row * rows))


def validate(
    step_runner: StepRunner, problem: LabelProblem, rows: Rows, targets: Array, windows: TextWindows, recipe: Recipe,
    *, keeps: bool,
) -> tuple[float, Reduced | None]:  # fmt: skip
    """The mean loss and, if that is finite, the rows reduced. Those that the problem is tuned on go first."""
    places, stride = np.arange(len(rows)), problem.tuning_stride(len(rows), recipe)
    blocks = [places[::stride], *row_blocks(places[places % stride > 0], len(problem.labels))]
    total, parts = 0.0, []
    for block in blocks:
        losses, logits = windows.means(partial(_outputs, step_runner, len(problem.labels)), rows[block])
        wanted = gather(targets, windows.firsts(rows[block]))
        if not np.isfinite(total := total + losses.sum()):
            return float(total), None
        if block is blocks[0]:
            problem.tune(logits, wanted, calibrates=recipe.calibrate)
        logits = problem.calibrated(logits)
        parts.append((*problem.reduce(logits, wanted), *((logits, wanted) if keeps else ())))
    order = np.concatenate(blocks).argsort()
    outputs, reduced, *kept = (np.concatenate(column)[order] for column in zip(*parts, strict=True))
    loss = float(total / step_runner.objective.weights[windows.firsts(rows)].sum())
    return loss, Reduced(outputs, reduced, dict(problem.fitted), problem.spelt(*kept) if keeps else None)


def _outputs(step_runner: StepRunner, labels: int, rows: Rows) -> tuple[Array, Array]:
    losses, logits = zip(*map(step_runner.outputs, row_blocks(rows, labels)), strict=True)
    return np.concatenate(losses), np.concatenate(logits)
