"""A run that learns labels."""

import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.batching import Rows
from snugfit.config import Execution, Recipe
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Array, Arrays, blocks, gather
from snugfit.data.store.lexicon import Lexicon
from snugfit.data.store.tokens import Tokens, report_truncated, tokenize_by_words
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError, SettingsError, plural
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.metrics.extra import imported
from snugfit.models.saved_source import open_source
from snugfit.models.source import Model, ModelSource, output_layer
from snugfit.optim.logistic import LinearHead
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.speedups.networks import Packed
from snugfit.tasks.labels.objective import LabelObjective, as_targets
from snugfit.tasks.labels.own_loss import try_loss
from snugfit.tasks.labels.predictor import literals_for
from snugfit.tasks.labels.preview import LabelPreview
from snugfit.tasks.labels.scope import Scope, with_embeddings
from snugfit.tasks.labels.spec import problem_of
from snugfit.tasks.labels.teacher import DistilledObjective, Lesson, ask_teacher, measure, teachers_places
from snugfit.tasks.labels.validation import Reduced, scoring_bytes, validate
from snugfit.tasks.labels.windows import ALL, TextWindows, in_windows
from snugfit.tasks.preview import Preview
from snugfit.tasks.task import MOST_HEAD_ROWS, Task
from snugfit.utils import rng as keys

log = logging.getLogger(__name__)
_TRIED, _MOST_EMBEDDED, _ROWS_A_BLOCK = 8, 10_000, 1024


class LabelTask(Task):
    targets: Array
    _knows_labels = False
    _scope: Scope | None = None
    _lesson: Lesson | None = None
    first_head: LinearHead | None = None

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self.problem = problem_of(splits.schema)
        self._encode_rows()
        self.windows, self._trained = TextWindows(self.owners), self._with_weight(splits.train_rows)
        self._rows = splits.size + len(splits.unlabelled_rows)
        self._trained_or_unlabelled = np.append(self._trained, np.arange(splits.size, self._rows))
        self.train_rows = self.windows.of(self._trained_or_unlabelled)
        self.name_rows = self._rows + np.arange(len(self._names()))
        self.problem.prepare(blocks(self.targets, self.windows.firsts(self._trained)), recipe)
        if len(self.lengths) > self._rows + len(self.name_rows):
            log.info(f"Windows: long texts are split, giving {len(self.lengths):,} windows in all")

    def _encode_rows(self) -> None:
        """Set `targets`, `lengths`, and any `owners`."""
        source, recipe = self.source, self.recipe
        self._max_length = max_length = source.max_length(recipe.max_length)
        self.literals = literals_for(source, self.rules)
        self.recipe = replace(recipe, max_length=max_length)
        lexicon = self._lexicon()

        def encode(examples: Examples) -> tuple[Arrays, dict[str, int]]:
            if recipe.keep == ALL:
                tokens, owners = in_windows(source.tokenizer, self.literals.escape_rows(examples.texts), max_length)
                return tokens.to_arrays() | {"targets": examples.targets[owners], "owners": owners}, {"truncated": 0}
            tokens, truncated = self._tokenize(examples, lexicon)
            return tokens.to_arrays() | {"targets": examples.targets}, {"truncated": truncated}

        stored = self._stored([max_length, recipe.keep, *self._names()], encode)
        self.tokens, self.targets = Tokens.from_arrays(stored.arrays), stored.arrays["targets"]
        self.lengths, self.owners = self.tokens.lengths[:, None], stored.arrays.get("owners")
        report_truncated(stored.facts["truncated"], len(self.lengths), max_length)

    def _names(self) -> list[str]:
        """The labels as words, which a few-shot run may take as a row each."""
        schema = self.splits.schema
        if not (self.recipe.few_shot and len(schema.text_columns) == 1):
            return []
        return [re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])", " ", label) for label in schema.labels]

    def _further_examples(self) -> Iterator[Examples]:
        like = self.splits.data.training.arrays["classes"]
        for part in self.splits.unlabelled_examples():
            yield Examples(part.texts, np.zeros((len(part.texts), *like.shape[1:]), like.dtype))
        if names := self._names():
            yield Examples([(name,) for name in names], np.arange(len(names), dtype=like.dtype))

    def _with_weight(self, rows: Rows) -> Rows:
        if (weights := self.splits.data.training.arrays.get("weights")) is None:
            return rows
        if not len(kept := rows[weights[rows] > 0]):
            raise DataError(
                f"Every training row has the weight 0 in {self.recipe.weight!r}. Give --weight another column."
            )
        left_out = f"; {plural(len(rows) - len(kept), 'row')} of weight 0 left out" * (len(kept) < len(rows))
        log.info(f"Weights: {self.recipe.weight!r}, from {weights[kept].min():g} to {weights[kept].max():g}{left_out}")
        return kept

    def _factors(self) -> Array | None:
        """A training row's weight, shared among its windows. Validation rows count alike."""
        weights = self.splits.data.training.arrays.get("weights")
        if weights is None and self.owners is None:
            return None
        factors, rows = np.ones(self._rows), self._trained
        if weights is not None:
            factors[rows] = weights[rows] / weights[rows].mean()
        if self.owners is None:
            return factors
        rows = self._trained_or_unlabelled
        factors[rows] /= self.windows.counts[rows]
        return factors[self.owners]

    def use_loss(self, own: object) -> None:
        name, problem = self.recipe.loss, self.problem
        if not own:
            if name and name not in problem.named_losses:
                raise SettingsError(
                    f"{self.splits.schema.task} has no loss {name!r}. Give "
                    f"{''.join(f'{known}, or ' for known in problem.named_losses)}your own function as FILE.py:NAME. "
                    "A function must be given again on each resume."
                )
            return
        if name in problem.named_losses:
            raise SettingsError(f"snugfit has a built-in loss named {name!r}. Give your function another name.")
        if self.recipe.label_smoothing:
            raise SettingsError("--label-smoothing does not apply to your own --loss. Smooth the labels in it.")
        problem.own_loss = own if callable(own) else imported(str(own), "loss")
        targets = as_targets(torch.from_numpy(gather(self.targets, np.resize(self.train_rows[:_TRIED], _TRIED))))
        try_loss(str(name), partial(problem.losses_by, problem.own_loss), targets, len(problem.labels))

    def check_teacher(self) -> None:
        name = str(self.recipe.teacher)
        teachers_places(name, open_source(name), self.splits.schema)

    def ask_teacher(self, execution: Execution, base: int) -> tuple[Array, dict[str, Any]]:
        return ask_teacher(str(self.recipe.teacher), self.splits, execution, base)

    def learn_from(self, logits: Array) -> None:
        self._lesson = Lesson.of(logits, self.splits, self.owners)

    def measure(self, predictor: Any) -> dict[str, Any]:
        return measure(predictor, self.splits)

    def head_rows(self) -> Rows:
        """All of a few-shot run's. Otherwise a sample, with a row of each class however rare it is."""
        rows = self.windows.of(self._trained)
        if self.recipe.few_shot:
            return rows
        drawn = keys.sample(len(rows), MOST_HEAD_ROWS, self.recipe.seed, keys.SAMPLE)
        return rows[np.union1d(drawn, np.unique(self.classes_of(rows), True)[1])]

    def classes_of(self, rows: Rows) -> Array:
        return gather(self.targets, rows).astype(np.int64)

    def embeddings(self, step_runner: StepRunner, rows: Rows) -> Array:
        return with_embeddings(step_runner, rows)[1]

    def result_of(self, logits: Array, rows: Rows) -> Result:
        """As `evaluation` gives it, for logits from cross-validation."""
        problem, targets = self.problem, self.classes_of(rows)
        losses = problem.losses(torch.from_numpy(logits), torch.from_numpy(targets))
        loss = float(losses.sum() / problem.row_weights(targets).sum())
        problem.tune(logits, targets, calibrates=self.recipe.calibrate)
        logits = problem.calibrated(logits)
        found = Reduced(*problem.reduce(logits, targets), dict(problem.fitted), problem.spelt(logits, targets))
        return Result(problem.quick_scores(found.outputs, found.targets) | {"loss": loss}, found)

    def preview(self) -> Preview:
        return LabelPreview(self.splits.schema, self.source.tokenizer, self._tokenize)

    def _tokenize(self, examples: Examples, lexicon: Lexicon | None = None) -> tuple[Tokens, int]:
        texts = self.literals.escape_rows(examples.texts)
        if self.recipe.keep == ALL:
            return in_windows(self.source.tokenizer, texts, self._max_length)[0], 0
        return tokenize_by_words(lexicon, self.source.tokenizer, texts, self._max_length, self.recipe.keep)

    def read_model(self) -> tuple[Model, set[str]]:
        given = self.problem.labels, self.problem.problem_type, self.storage, self.head
        model, new, self._knows_labels = self.source.load_classifier(*given)
        return model, new

    def take_over(self, model: Model, trained: bool) -> None:
        self.problem.take_over(output := output_layer(model), trained or self._knows_labels)
        if self.first_head:
            output.weight.data.copy_(torch.from_numpy(self.first_head.weight))
            output.bias.data.copy_(torch.from_numpy(self.first_head.bias))

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        network = self._network(model, memory)
        objective = LabelObjective(
            model, network, memory.cost, self.problem, self.tokens, self.targets, self._factors()
        )
        objective = DistilledObjective(objective, self._lesson) if self._lesson else objective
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
            loss, found = validate(
                step_runner, self.problem, rows, self.targets, self.windows, self.recipe, keeps=keeps
            )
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

    def examine(self, step_runner: StepRunner) -> None:
        """Validation rows show how far from the training rows a new text usually lies."""
        if not self.recipe.out_of_scope:
            return
        log.info("Measuring the training rows' embeddings ...")

        def embedded(rows: Rows, most: int) -> Iterator[tuple[Array, Array]]:
            targets = gather(self.targets, self.windows.firsts(rows))
            # Each class keeps a row, however rare it is.
            kept = np.union1d(np.arange(0, len(rows), -(-len(rows) // most)), np.unique(targets, True)[1])
            for block in np.array_split(kept, -(-len(kept) // _ROWS_A_BLOCK)):
                yield self.windows.means(partial(with_embeddings, step_runner), rows[block])[1], targets[block]

        scope = Scope.of(embedded(self._trained, _MOST_EMBEDDED), len(self.problem.labels))
        if not len(self.eval_rows):
            log.warning("With no validation rows, out_of_scope is too high for new texts. Raise --eval-size.")
        usual = embedded(self.eval_rows if len(self.eval_rows) else self._trained, _MOST_EMBEDDED // 5)
        self._scope = scope.beside(np.concatenate([scope.distances(embeddings) for embeddings, _ in usual]))

    def save_beside(self, folder: Path) -> None:
        if self._scope:
            self._scope.write(folder)

    def hand_back(self, model: Model) -> None:
        self.problem.hand_back(output_layer(model))

    def finish(self, model: Model) -> dict[str, Any]:
        model.float()  # Half precision would coarsen a regression's outputs.
        self.source.tokenizer.model_max_length = self.recipe.max_length
        usage = {"max_length": self.recipe.max_length, "keep": self.recipe.keep, "fitted": self.problem.fitted}
        return usage | asdict(self.rules)
