"""A run that trains a reward model on preference pairs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.conversations import Conversation
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Arrays
from snugfit.data.store.tokens import Tokens
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models import quantized
from snugfit.models.layers import disable_dropout
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.speedups.networks import Packed
from snugfit.tasks.alignment.comparisons import each_answer
from snugfit.tasks.alignment.reader import text_of
from snugfit.tasks.alignment.reward_model import RewardEncoder, RewardObjective
from snugfit.tasks.alignment.schema import REWARD
from snugfit.tasks.alignment.scores import Preferences
from snugfit.tasks.language.chat import Chat
from snugfit.tasks.language.problem import Limits, report_cuts
from snugfit.tasks.preview import Preview, marked
from snugfit.tasks.task import Task


class RewardTask(Task):
    """As in TRL there is no dropout, which would give a pair's two answers different noise."""

    has_programs = False

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        length = source.max_length(recipe.max_length, Chat.usual_length)
        self.recipe = replace(recipe, max_length=length, prompt=splits.schema.prompt)
        limits = Limits(**{one.name: getattr(self.recipe, one.name) for one in fields(Limits)})
        self.encoder = RewardEncoder(source, splits.schema, limits, source.form == "decoder")
        self.literals = self.encoder.literals
        stored = self._stored([asdict(splits.schema), asdict(limits), source.form], self._encode)
        self.tokens, self.sizes = Tokens.from_arrays(stored.arrays), stored.arrays["sizes"]
        self.lengths, self.train_rows = self.tokens.lengths.reshape(-1, 2), splits.train_rows
        report_cuts(limits, splits.size, min(splits.size, stored.facts["cut"]))

    def _encode(self, examples: Examples) -> tuple[Arrays, dict[str, int]]:
        tokens, cut = self.encoder.encode(answers := each_answer(examples))
        is_full = (tokens.lengths >= self.encoder.limits.max_length).reshape(-1, 2).any(1)
        return tokens.to_arrays() | {"sizes": answers.targets[:, 1].reshape(-1, 2)}, {"cut": min(cut, is_full.sum())}

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        rows = zip(examples.texts, examples.targets, strict=True)
        texts = (text_of([*Conversation.from_text(prompt).turns, *one, *other]) for (prompt,), (one, other) in rows)
        return [*map(self.literals.escape, texts)], ()

    def preview(self) -> Preview:
        return RewardPreview(self.encoder)

    def read_model(self) -> tuple[Model, set[str]]:
        """A model that gives one score already keeps its head, whatever that score is called."""
        known = [*self.source.config.id2label.values()] if self.source.was_saved_as("ForSequenceClassification") else []
        return self.source.load_classifier(known if len(known) == 1 else [REWARD], "regression", self.storage)[:2]

    def take_over(self, model: Model, trained: bool) -> None:
        disable_dropout(model)

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        network = self._network(model, memory)
        return RewardObjective(model, network, memory.cost, self.tokens, 2), ["packing"] * isinstance(network, Packed)

    def trial(self, objective: RewardObjective, rows: Rows, limits: Rows) -> Objective:
        return RewardObjective(objective.module, objective.network, objective.cost, objective.take(rows, limits), 2)

    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        def evaluate(step_runner: StepRunner) -> Result:
            found = Preferences.of_rewards(step_runner.outputs(rows)[1], self.sizes[rows])
            return Result(found.scores(), found)

        return evaluate

    def assess(self, result: Result) -> Assessment:
        return result.outputs.assess()

    def answers(self, result: Result, rows: Rows) -> Answers:
        return result.outputs.answers()

    def finish(self, model: Model) -> dict[str, Any]:
        storage = {"4bit": "bf16"}.get(self.storage, self.storage)
        model.to(quantized.DTYPES[storage])
        return {**asdict(self.encoder.limits), "is_decoder": self.encoder.is_decoder, "storage": storage}


@dataclass(frozen=True)
class RewardPreview(Preview):
    encoder: RewardEncoder

    def show(self, row: Examples) -> str:
        rows = zip(self.encoder.encode(each_answer(row))[0].rows(), (" (chosen)", " (rejected)"), strict=True)
        return " ".join(marked(self.encoder.source.tokenizer, ids, [mark] * len(ids)) for ids, mark in rows)
