"""A run that learns to give a text for audio or images."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Generation, Recipe
from snugfit.data.checks.faults import finding_at
from snugfit.data.checks.findings import Finding
from snugfit.data.media import audio
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Array
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError
from snugfit.metrics import text as text_metrics
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.media import MediaSource
from snugfit.models.source import Head, Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.speedups import media
from snugfit.speedups.image_features import ImageFeatures
from snugfit.tasks.media.inputs import DecodedRows, entries_of, sizes_of
from snugfit.tasks.media.network import network_for
from snugfit.tasks.media.problem import MediaProblem, TextObjective, Writer
from snugfit.tasks.preview import DescribedRow, Preview
from snugfit.tasks.task import Scores, Task, log_before

_MOST_FEATURES_ON_A_CPU, _MOST_FEATURES = 2**27, 2**31


def _kind_of(splits: DatasetSplits) -> Any:
    return resolve_name(splits.schema.spec.problem)  # type: ignore[attr-defined]


class MediaTextTask(Task):
    has_programs = False

    @classmethod
    def configure(cls, source: ModelSource, splits: DatasetSplits, recipe: Recipe) -> tuple[ModelSource, Recipe]:
        return _kind_of(splits).configure(MediaSource.of(source, splits.schema.spec), splits, recipe)

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self.problem: MediaProblem = _kind_of(splits).for_training(source, recipe)
        self.metric_names = tuple(dict.fromkeys(self.metric_names))
        self._measures = np.array([self.problem.measure(one) for part in splits.examples() for one in entries_of(part)])
        self.lengths, self._sizes = self._measures[:, :1], sizes_of(splits)
        self.train_rows = splits.train_rows[self._measures[splits.train_rows, 1] > 0]
        if not len(self.train_rows):
            raise DataError(
                f"No training row fits the model. Give clips of up to {audio.WINDOW_SECONDS} seconds, each with the "
                "words that are spoken in it."
            )
        if self.writes and splits.schema.kind:
            text_metrics.load_libraries(splits.schema.kind)

    @property
    def writes(self) -> bool:
        return not self.splits.schema.kind or self.recipe.metric not in (None, *text_metrics.TOKEN_NAMES)

    def census(self) -> Array:
        return np.empty(0, np.int64)

    def findings(self) -> Iterator[Finding]:
        scan = self.splits.data.training
        is_short = self._sizes[: scan.size, 0] <= 1000 * audio.WINDOW_SECONDS
        if len(rows := np.flatnonzero(is_short & (self._measures[: scan.size, 1] == 0))):
            text = f"transcripts with no words or too many for the model, which are not trained on: {len(rows):,}"
            yield finding_at(scan, "long-transcripts", "warning", text, rows)

    def input_bytes(self, memory: ModelMemory) -> int:
        waiting = 2 * (self.recipe.batch_size or self.splits.schema.spec.batch_size)
        is_cpu = memory.device.is_cpu
        return self.problem.budgeted_bytes(self._sizes, is_cpu, waiting) + self._feature_bytes(memory) * is_cpu

    def _feature_bytes(self, memory: ModelMemory) -> int:
        """On the host, for the features of images. They are at most a vector for each token."""
        if self.head is not Head.IMAGE_TEXT or not memory.allows(media.CACHED_FEATURES):
            return 0
        most = _MOST_FEATURES_ON_A_CPU if memory.device.is_cpu else _MOST_FEATURES
        return min(most, 4 * memory.shape.width * int(self.lengths.sum()))

    def preview(self) -> Preview:
        return DescribedRow(lambda row: self.problem.show(entries_of(row)[0]))

    def read_model(self) -> tuple[Model, set[str]]:
        model, new = self.source.load_as_it_is(self.head, self.storage)
        self.problem.ready(model)
        return model, new

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        network = network_for(model, self.head, memory, training=True)
        rows = DecodedRows.of_splits(self.problem, self.splits, memory.device.is_cpu)
        speedups = ["chunked loss", *network.speedups]
        if (room := self._feature_bytes(memory)) and ImageFeatures.serves(model):
            network = replace(network, image_features=ImageFeatures(model, room))
            speedups.append(media.CACHED_FEATURES)
        return TextObjective(self.problem, network, memory.cost, rows, self._measures), speedups

    def trial(self, objective: TextObjective, rows: Rows, limits: Rows) -> Objective:
        """A row that is not trained on gives way to one that is."""
        rows = np.where(self._measures[rows, 1] > 0, rows, self.train_rows[0])
        return TextObjective(
            self.problem, objective.network, objective.cost, objective.rows.at(rows), self._measures[rows]
        )

    def writing_cost(self, memory: ModelMemory) -> float:
        return memory.cost.of_longest(self.problem.writing_tokens(self.lengths, Generation())) if self.writes else 0

    def read_tokens(self, evaluations: int) -> float:
        """The untrained model is scored too."""
        scored = self.scored_rows(evaluations) + len(self.eval_rows) + self.splits.test_size
        return float(scored * self.lengths.mean() * (1 + 2 * self.writes))

    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        return lambda step_runner: self._result(step_runner, self.splits.examples(rows))

    def _result(self, step_runner: StepRunner, parts: Any) -> Result:
        own = step_runner.objective
        assert isinstance(own, TextObjective)
        writer = Writer(
            self.problem, own.network, own.cost, lambda other, _: nullcontext(replace(step_runner, objective=other))
        )
        found = writer.examine(parts, Generation() if self.writes else None)
        return Result(found.scores(self.splits.schema.kind), found)

    def scores_before(self, step_runner: StepRunner, memory: ModelMemory, memory_plan: MemoryPlan) -> dict[str, Scores]:
        splits, found = self.splits, {}
        parts = {"eval": splits.examples(self.eval_rows)} if len(self.eval_rows) else {}
        for split, rows in (parts | ({"test": splits.data.test.examples()} if splits.data.test else {})).items():
            found[splits.scored[split]] = scores = self._result(step_runner, rows).scores
            log_before(split, scores)
        return found

    def assess(self, result: Result) -> Assessment:
        return result.outputs.assess(self.splits.schema.kind)

    def answers(self, result: Result, rows: Rows) -> Answers:
        return result.outputs.spelt()

    def finish(self, model: Model) -> dict[str, Any]:
        storage = self._cast_for_saving(model)
        return self.problem.usage | {"storage": storage}
