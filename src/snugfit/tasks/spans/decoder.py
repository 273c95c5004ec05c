"""A model that marks spans, run over rows. Training's evaluations, `evaluate` and `predict` all use this."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import nlargest
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.batching import Cost, Rows
from snugfit.data.checks.findings import warn
from snugfit.data.examples import Examples
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.errors import is_or_are, plural
from snugfit.inference.loading import Running
from snugfit.inference.runtimes import OnnxModel
from snugfit.metrics import Array
from snugfit.metrics.assessment import MOST_CASES
from snugfit.models.source import Model
from snugfit.tasks.spans.problem import Examined, Prediction, SpanObjective, SpanProblem
from snugfit.utils.messages import Counting

if TYPE_CHECKING:
    from snugfit.speedups.networks import Network


log = logging.getLogger(__name__)
_LOGIT_BYTES = 2**24


@dataclass(frozen=True)
class SpanDecoder:
    problem: SpanProblem
    model: Model
    network: Network
    cost: Cost
    running: Running
    warns: bool = True

    def predict(self, parts: Iterable[Examples]) -> Iterator[Prediction]:
        for _, predictions, _ in self._read(parts):
            yield from map(self.problem.decide, predictions)

    def examine(self, parts: Iterable[Examples], *, keeps: bool = False) -> Examined:
        """With `keeps`, every row's target and prediction stay in memory."""
        judged: list[Array] = []
        targets: list[Any] = []
        totals, kept, first = np.zeros(2), dict[int, tuple[float, Prediction]](), 0
        for examples, predictions, sums in self._read(parts):
            judged.append(self.problem.judge(predictions, examples))
            faults = self.problem.faults(judged[-1]).tolist()
            kept |= dict(enumerate(zip(faults, predictions, strict=True), first))
            if keeps:
                targets += examples.targets.tolist()
            else:  # More than a report shows, since a threshold that is tuned later changes which are the worst.
                kept = dict(nlargest(10 * MOST_CASES, kept.items(), key=lambda item: item[1][0]))
            totals, first = totals + sums, first + len(predictions)
        loss = float(totals[0] / max(totals[1], 1))
        return Examined(np.concatenate(judged), loss, {row: found for row, (_, found) in kept.items()}, targets)

    def _read(self, parts: Iterable[Examples]) -> Iterator[tuple[Examples, list[Prediction], tuple[float, float]]]:
        counting, cut = Counting("Read"), 0
        most = _LOGIT_BYTES // max(2, len(self.problem.labels))  # A token's logit has about a byte for each character.
        for examples in (some for part in parts for some in part.split(most)):
            windows = self.problem.encode(examples)
            objective = SpanObjective(self.model, self.network, self.cost, self.problem, windows.sequences)
            losses, logits = zip(*self._run(objective), strict=True)
            left = iter(logits)
            predictions = [
                self.problem.read(texts, target, row, list(islice(left, len(row))))
                for texts, target, row in zip(examples.texts, examples.targets, windows.rows, strict=True)
            ]
            yield examples, predictions, (sum(losses), objective.weights.sum())
            counting.add(len(predictions))
            cut += windows.cut
        report_cut_questions(cut * self.warns, self.problem.max_length)

    def _run(self, objective: SpanObjective) -> list[tuple[float, Array]]:
        counts = objective.sequences.counts

        def work(rows: Rows, microbatch: MicrobatchConfig) -> Iterable[tuple[Any, Array]]:
            if isinstance(self.model, OnnxModel):  # Only training reports the loss.
                losses, logits = np.full(len(rows), np.nan), self.model.at_targets(objective.sequences.take(rows))
            else:
                losses, logits = (tensor.cpu().numpy() for tensor in objective.forward(rows))
            return zip(losses.tolist(), np.split(logits, counts[rows].cumsum()[:-1]), strict=True)

        with self.running(objective, objective.cost.of_longest(objective.lengths), False) as step_runner:
            return step_runner.each(objective.lengths, objective.cost, work)


def report_cut_questions(count: int, max_length: int) -> None:
    if count:
        warn(
            "truncated",
            count,
            f"{plural(count, 'question')} {is_or_are(count)} longer than {max_length // 2} tokens and "
            f"{is_or_are(count)} truncated. To keep more, train with a higher --max-length.",
        )
