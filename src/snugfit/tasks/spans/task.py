"""A run that learns to mark spans."""

import logging
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Arrays
from snugfit.data.store.sequences import Sequences
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.speedups.networks import Packed
from snugfit.tasks.preview import Preview
from snugfit.tasks.spans.decoder import SpanDecoder, report_cut_questions
from snugfit.tasks.spans.preview import SpanPreview
from snugfit.tasks.spans.problem import SpanObjective
from snugfit.tasks.spans.spec import problem_class
from snugfit.tasks.task import Task

log = logging.getLogger(__name__)
_ROWS_TO_PREPARE_FROM = 50_000


class SpanTask(Task):
    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self.problem = problem = problem_class(splits.schema).for_training(source, splits.schema.labels, recipe)
        self.literals = problem.literals
        self.recipe = replace(recipe, max_length=problem.max_length, stride=problem.stride)
        problem.prepare(splits.examples(splits.train_rows[:: 1 + len(splits.train_rows) // _ROWS_TO_PREPARE_FROM]))

        def encode(examples: Examples) -> tuple[Arrays, dict[str, int]]:
            windows = problem.encode(examples)
            return windows.sequences.to_arrays() | {"owners": windows.owners}, {"cut": windows.cut}

        stored = self._stored([problem.max_length, problem.stride], encode)
        self.sequences, self.owners = Sequences.from_arrays(stored.arrays), stored.arrays["owners"]
        self.tokens, self.lengths = self.sequences.inputs, self.sequences.lengths
        self.train_rows = np.flatnonzero(self._owned_by(splits.train_rows) & (self.sequences.counts > 0))
        if not len(self.train_rows):
            raise DataError("No training row has any text. Check the columns.")
        report_cut_questions(stored.facts["cut"], problem.max_length)
        if len(self.lengths) > splits.size:
            log.info(f"Windows: long texts are split into windows, giving {len(self.lengths):,} sequences in all")

    def preview(self) -> Preview:
        return SpanPreview(self.problem)

    def read_model(self) -> tuple[Model, set[str]]:
        labels = self.problem.labels or ("start", "end")
        return self.source.load_classifier(labels, None, self.storage, self.head)[:2]

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        network = self._network(model, memory)
        objective = SpanObjective(
            model, network, memory.cost, self.problem, self.sequences, self.recipe.label_smoothing
        )
        return objective, ["packing"] * isinstance(network, Packed)

    def trial(self, objective: SpanObjective, rows: Rows, limits: Rows) -> Objective:
        return SpanObjective(
            objective.module, objective.network, objective.cost, self.problem, self.sequences.take(rows, limits)
        )

    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        def evaluate(step_runner: StepRunner) -> Result:
            objective = step_runner.objective
            assert isinstance(objective, SpanObjective)
            span_decoder = SpanDecoder(
                self.problem,
                objective.module,
                objective.network,
                objective.cost,
                lambda *_: nullcontext(step_runner),
                warns=False,
            )
            found = span_decoder.examine(
                self.splits.examples(rows), keeps=self.recipe.metric not in (None, *self.metric_names)
            )
            self.problem.tune(found.judged)
            scores = self.problem.scorer(found.judged)(np.ones(len(rows)))
            return Result({name: scores[name] for name in self.problem.metric_names} | {"loss": found.loss}, found)

        return evaluate

    def assess(self, result: Result) -> Assessment:
        self.problem.tune(result.outputs.judged)
        return self.problem.assess(result.outputs, "the validation data")

    def answers(self, result: Result, rows: Rows) -> Answers:
        return self.problem.spelt(result.outputs)

    def finish(self, model: Model) -> dict[str, Any]:
        model.float()
        self.source.tokenizer.model_max_length = self.problem.max_length
        usage = {"max_length": self.problem.max_length, "stride": self.problem.stride, "fitted": self.problem.fitted}
        return usage | asdict(self.rules)
