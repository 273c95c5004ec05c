"""A run that learns labels."""

from dataclasses import asdict, replace
from typing import Any

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Arrays, blocks
from snugfit.data.store.lexicon import Lexicon
from snugfit.data.store.tokens import Tokens, report_truncated, tokenize_by_words
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.source import Model, ModelSource, output_layer
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.speedups.networks import Packed
from snugfit.tasks.labels.objective import LabelObjective
from snugfit.tasks.labels.predictor import literals_for
from snugfit.tasks.labels.preview import LabelPreview
from snugfit.tasks.labels.spec import problem_of
from snugfit.tasks.labels.validation import Reduced, scoring_bytes, validate
from snugfit.tasks.preview import Preview
from snugfit.tasks.task import Task


class LabelTask(Task):
    _knows_labels = False

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self._max_length = max_length = source.max_length(recipe.max_length)
        self.literals = literals_for(source, self.rules)
        self.recipe = replace(recipe, max_length=max_length)
        self.problem = problem_of(splits.schema)
        lexicon = self._lexicon()

        def encode(examples: Examples) -> tuple[Arrays, dict[str, int]]:
            tokens, truncated = self._tokenize(examples, lexicon)
            return tokens.to_arrays() | {"targets": examples.targets}, {"truncated": truncated}

        stored = self._stored([max_length, recipe.keep], encode)
        self.tokens, self.targets = Tokens.from_arrays(stored.arrays), stored.arrays["targets"]
        self.lengths, self.train_rows = self.tokens.lengths[:, None], splits.train_rows
        self.problem.prepare(blocks(self.targets, self.train_rows), recipe)
        report_truncated(stored.facts["truncated"], len(self.lengths), max_length)

    def preview(self) -> Preview:
        return LabelPreview(self.splits.schema, self.source.tokenizer, self._tokenize)

    def _tokenize(self, examples: Examples, lexicon: Lexicon | None = None) -> tuple[Tokens, int]:
        texts = self.literals.escape_rows(examples.texts)
        return tokenize_by_words(lexicon, self.source.tokenizer, texts, self._max_length, self.recipe.keep)

    def read_model(self) -> tuple[Model, set[str]]:
        problem = self.problem
        model, new, self._knows_labels = self.source.load_classifier(problem.labels, problem.problem_type, self.storage)
        return model, new

    def take_over(self, model: Model, trained: bool) -> None:
        self.problem.take_over(output_layer(model), trained or self._knows_labels)

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        network = self._network(model, memory)
        objective = LabelObjective(model, network, memory.cost, self.problem, self.tokens, self.targets)
        return objective, ["packing"] * isinstance(network, Packed)

    def trial(self, objective: LabelObjective, rows: Rows, limits: Rows) -> Objective:
        return LabelObjective(
            objective.module,
            objective.network,
            objective.cost,
            self.problem,
            self.tokens.take(rows, limits),
            self.targets[rows],
        )

    @property
    def _keeps_answers(self) -> bool:
        return self.recipe.metric not in (None, *self.metric_names)

    def scoring_bytes(self) -> int:
        rows = max(len(self.eval_rows), self.splits.test_size)
        return scoring_bytes(self.problem, rows, self.recipe, keeps=self._keeps_answers)

    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        def evaluate(step_runner: StepRunner) -> Result:
            keeps = self._keeps_answers
            loss, found = validate(step_runner, self.problem, rows, self.targets, self.recipe, keeps=keeps)
            scores = self.problem.quick_scores(found.outputs, found.targets) if found else {}
            return Result({**scores, "loss": loss}, found)

        return evaluate

    def assess(self, result: Result) -> Assessment:
        found: Reduced = result.outputs
        self.problem.fitted = dict(found.fitted)
        self.problem.settle(found.outputs, found.targets)
        return self.problem.assess(found.outputs, found.targets, "the validation data")

    def answers(self, result: Result, rows: Rows) -> Answers:
        return result.outputs.answers

    def hand_back(self, model: Model) -> None:
        self.problem.hand_back(output_layer(model))

    def finish(self, model: Model) -> dict[str, Any]:
        model.float()  # Half precision would coarsen a regression's outputs.
        self.source.tokenizer.model_max_length = self.recipe.max_length
        usage = {"max_length": self.recipe.max_length, "keep": self.recipe.keep, "fitted": self.problem.fitted}
        return usage | asdict(self.rules)
