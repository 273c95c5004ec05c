"""A run that learns to generate text, or to fill masks."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Execution, Generation, Recipe
from snugfit.data.checks.findings import Finding, report
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Array, Arrays
from snugfit.data.store.sequences import Sequences, probe_of
from snugfit.engine.fallback import OomFallback
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError, shortened
from snugfit.inference.predictor import Predictor
from snugfit.metrics import text as text_metrics
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.saving import set_generation
from snugfit.models.source import Head, Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan, halvings
from snugfit.speedups import prefixes
from snugfit.speedups.networks import Packed
from snugfit.speedups.tuning import choose_vocabulary, probe_places
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.tasks.language import teacher
from snugfit.tasks.language.fixed_generator import FixedShapeGenerator
from snugfit.tasks.language.generator import TextGenerator
from snugfit.tasks.language.inherited_rules import broken_rules, generation_config
from snugfit.tasks.language.objective import LanguageObjective
from snugfit.tasks.language.preview import LanguagePreview
from snugfit.tasks.language.problem import report_cuts
from snugfit.tasks.language.spec import problem_class
from snugfit.tasks.preview import Preview
from snugfit.tasks.round_trip import rows_finding
from snugfit.tasks.task import Scores, Task, log_before

log = logging.getLogger(__name__)
_FEWEST_NEW_TOKENS = 32
# Generating a token takes about as long as reading this many, since few rows share each pass over the weights.
_WRITING_TIME = 5
_TEMPLATE_LOSSES = {
    "lost-reasoning": (
        "rows whose reasoning the chat template leaves out, so the model does not learn it",
        "Put the reasoning between <think> and </think> at the start of each answer, or choose a reasoning model "
        "with --model.",
    ),
    "lost-turns": (
        "rows with a turn whose text the chat template changes or leaves out",
        "If that text matters, move it to another turn, or choose another --model.",
    ),
}


def speedups_of(way: Vocabulary) -> list[str]:
    return ["packing"] * isinstance(way.network, Packed) + ["chunked loss"] * way.chunked


class LanguageTask(Task):
    _top_tokens: teacher.TopTokens | None = None

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        schema, self.has_programs = splits.schema, not recipe.teacher
        self.problem = problem_class(schema).for_training(source, schema, recipe)
        self.recipe = replace(recipe, prompt=schema.prompt, **asdict(self.problem.limits))
        self.metric_names, self.literals = self.problem.metric_names, self.problem.literals
        self.problem.lexicon = self._lexicon()
        stored = self._stored(
            [asdict(schema), asdict(self.problem.limits), source.config.to_json_string()], self._encode
        )
        self.problem.lexicon = None
        self.sequences, self.owners = Sequences.from_arrays(stored.arrays), stored.arrays["owners"]
        self.tokens, self.lengths = self.sequences.inputs, self.sequences.lengths
        self.counts = self.problem.counts(self.sequences)
        trained, further = self._owned_by(splits.train_rows) & (self.counts > 0), stored.arrays["further"]
        # Stored runs shuffle the rows in this order.
        self.train_rows = np.concatenate([np.flatnonzero(trained & ~further), np.flatnonzero(trained & further)])
        self._further = np.flatnonzero(further)
        if not self.counts[self._owned_by(splits.eval_rows)].any():
            self.eval_rows = self.eval_rows[:0]
        self._lost = {kind: stored.arrays[kind] for kind in _TEMPLATE_LOSSES if kind in stored.arrays}
        self._dropped: dict[str, Any] = {}
        self._report(stored.facts)
        if self.writes:
            text_metrics.load_libraries(str(schema.kind))

    def _encode(self, examples: Examples) -> tuple[Arrays, dict[str, int]]:
        encoded, rows = self.problem.encode(examples), len(examples.texts)
        arrays = {"owners": encoded.owners, "further": np.arange(len(encoded.owners)) >= rows}
        idle = int((encoded.sequences.counts[:rows] == 0).sum())
        return encoded.sequences.to_arrays() | arrays | encoded.lost, {
            "cut": encoded.cut,
            "targets": encoded.cut_targets,
            "idle": idle,
        }

    def row_ids(self, rows: Rows) -> Rows:
        """The further pieces of long texts count on from the last row."""
        before, through = (self._further.searchsorted(rows, side) for side in ("left", "right"))
        return np.where(through > before, self.splits.size + before, super().row_ids(rows))

    def census(self) -> Array:
        counts = [part.census() for part in (self.sequences.source, self.sequences.inputs) if part]
        return np.sum([np.pad(part, (0, max(map(len, counts)) - len(part))) for part in counts], axis=0)

    def _report(self, counts: dict[str, int]) -> None:
        rows = self.splits.size
        report_cuts(self.problem.limits, rows, counts["cut"], counts["targets"], counts["idle"])
        if not len(self.train_rows):
            raise DataError(
                f"No training row has a target within its first {self.recipe.max_length} tokens. "
                "Raise --max-length, or check the columns."
            )
        if len(self.lengths) > rows:
            why = "long texts are split"
            if self.splits.schema.task == "chat":
                why = "the chat template rewrites earlier turns, so those turns are trained separately"
            log.info(f"Chunks:  {why}, giving {len(self.lengths):,} sequences in all")

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        return self.problem.sides(examples)

    def findings(self) -> Iterator[Finding]:
        yield from super().findings()
        data, limits = self.splits.data, self.problem.limits
        for scan, first in ((data.training, 0), (data.evaluation, data.training.size)):
            for kind, is_lost in self._lost.items():
                if scan and len(rows := np.flatnonzero(is_lost[first : first + scan.size])):
                    yield rows_finding(scan, kind, "warning", *_TEMPLATE_LOSSES[kind], scan.arrays["numbers"][rows])
        if limits.target_language:
            pair = f"translates from {limits.source_language} to {limits.target_language}"
            yield Finding(
                "languages",
                "note",
                f"The model {pair}. To change the languages, give --source-language and --target-language.",
            )
        if getattr(self.source.config.get_text_config(), "output_router_logits", False):
            yield Finding(
                "balance-loss",
                "note",
                "The model's config asks for an expert-balance loss, which is left out: it would change with the "
                "micro-batch size.",
            )
        if self.splits.schema.task != "masked-lm":
            yield from self._drop_rules(generation_config(self.source))

    def _drop_rules(self, config: Any) -> list[Finding]:
        """Unset those that the targets break. The note is of those that were not known yet."""
        if self.rules.data_version == 1:
            return []
        broken = broken_rules(config, self.sequences, self.train_rows)
        for name in broken:
            setattr(config, name, None)
        known = {*self._dropped, *["forced_bos_token_id"] * bool(self.problem.limits.target_language)}
        self._dropped |= broken
        named = ", ".join(f"{name} {shortened(str(value))}" for name, value in broken.items() if name not in known)
        text = (
            f"These settings in the generation config of {self.source.name} would keep it from generating your "
            f"targets, so they are dropped: {named}."
        )
        return [Finding("generation-rules", "note", text)] if named else []

    @property
    def writes(self) -> bool:
        scores_text = self.splits.schema.kind and self.recipe.metric not in (None, *text_metrics.TOKEN_NAMES)
        return self.splits.schema.task == "seq2seq" or bool(scores_text)

    @property
    def most(self) -> int:
        """The tokens that it may generate: 1.5 times the longest target, within the length limit."""
        usual = max(_FEWEST_NEW_TOKENS, int(1.5 * self.counts[self.train_rows].max()))
        return min(usual, self.recipe.max_target_length or self.recipe.max_length or usual)

    def preview(self) -> Preview:
        return LanguagePreview(self.problem)

    def read_model(self) -> tuple[Model, set[str]]:
        model, new = self.source.load_as_it_is(self.head, self.storage)
        if self.splits.schema.task != "masked-lm":
            report(self._drop_rules(model.generation_config))
            self.problem.steer(model)
        return model, new

    def check_teacher(self) -> None:
        teacher.check_teacher(str(self.recipe.teacher), self.source, int(self.lengths.max()))

    def ask_teacher(self, execution: Execution, base: int) -> tuple[Array, dict[str, Any]]:
        validated = self._owned_by(self.eval_rows)
        return teacher.ask_teacher(str(self.recipe.teacher), self.problem, self.sequences, validated, execution, base)

    def learn_from(self, logits: Array) -> None:
        self._top_tokens = teacher.TopTokens(logits, self.counts)

    def measure(self, predictor: Predictor) -> dict[str, Any]:
        return teacher.Tutor.of(predictor, self.problem).measure(self.sequences)

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        probe = probe_of(self.sequences.take(*probe_places(self.lengths[:, 0])))
        way = choose_vocabulary(model, self.head, probe, memory.target, memory.chunked, training=True)
        objective = LanguageObjective(way, memory.cost, self.problem, self.sequences, self.recipe.label_smoothing)
        objective.teacher = self._top_tokens
        return objective, speedups_of(way)

    def common_prefix(self) -> int:
        return prefixes.common_to_all(self.tokens, self.train_rows) if self.head is Head.CAUSAL else 0

    def trial(self, objective: LanguageObjective, rows: Rows, limits: Rows) -> Objective:
        return LanguageObjective(objective.vocabulary, objective.cost, self.problem, self.sequences.take(rows, limits))

    def writing_cost(self, memory: ModelMemory) -> float:
        longest = self.lengths[:, :1].max(0, keepdims=True)
        return float(memory.writing(longest[0], self.most, 1)[0] + memory.cost.of(longest)) if self.writes else 0

    def read_tokens(self, evaluations: int) -> float:
        """The untrained model is scored too."""
        scored = (self.scored_rows(evaluations) + len(self.eval_rows) + self.splits.test_size) / self.splits.size
        reads = 1 + (self.writes and not self.sequences.source)
        return float(scored * (reads * self.lengths.sum() + self.writes * _WRITING_TIME * self.counts.sum()))

    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        def evaluate(step_runner: StepRunner) -> Result:
            findings = self._writer(step_runner, memory, memory_plan).examine(
                self.splits.examples(rows), self._how, warns=False
            )
            return Result(findings.scores(self.splits.schema.kind), findings)

        return evaluate

    def scores_before(self, step_runner: StepRunner, memory: ModelMemory, memory_plan: MemoryPlan) -> dict[str, Scores]:
        splits, found = self.splits, {}
        if len(self.eval_rows) or splits.data.test:
            log.info("Scoring the model before training ...")
        if len(self.eval_rows):
            found["eval"] = self.evaluation(memory, memory_plan, self.eval_rows)(step_runner).scores
        if splits.data.test:
            findings = self._writer(step_runner, memory, memory_plan).examine(splits.data.test.examples(), self._how)
            found["test"] = findings.scores(splits.schema.kind)
        for split, scores in found.items():
            log_before(split, scores)
        return {splits.scored[split]: scores for split, scores in found.items()}

    def _writer(self, step_runner: StepRunner, memory: ModelMemory, memory_plan: MemoryPlan) -> TextGenerator:
        """It generates in the memory that the plan gives to activations."""

        def running(objective: Objective, longest: float, writes: bool) -> AbstractContextManager[StepRunner]:
            own = OomFallback(halvings(memory.cost_within(memory_plan.footprint.activations)), step_runner.device)
            return nullcontext(
                replace(step_runner, objective=objective, fallback=own if writes else step_runner.fallback)
            )

        assert isinstance(step_runner.objective, LanguageObjective)
        kind, records = FixedShapeGenerator if memory.shapes else TextGenerator, step_runner.fallback.microbatch.graphs
        return kind(self.problem, step_runner.objective.vocabulary, memory, running, self.most, records=records)

    @property
    def _how(self) -> Generation | None:
        return Generation() if self.writes else None

    def assess(self, result: Result) -> Assessment:
        return result.outputs.assess(self.splits.schema.kind)

    def answers(self, result: Result, rows: Rows) -> Answers:
        return result.outputs.spelt()

    def finish(self, model: Model) -> dict[str, Any]:
        storage = self._cast_for_saving(model)
        if self.splits.schema.task != "masked-lm":
            set_generation(model, self.problem.stops(model), self.most)
        return {**asdict(self.problem.limits), "max_new_tokens": self.most, "storage": storage}
