"""What preference tuning and GRPO share: a chat model with no dropout, and its answers before and after."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Generation, Recipe
from snugfit.data.conversations import Conversation
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Arrays
from snugfit.data.store.sequences import Sequences, probe_of
from snugfit.data.store.tokens import Tokens
from snugfit.engine.loop import Result
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import shortened
from snugfit.generation.between_steps import generate
from snugfit.generation.search import Request
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models import quantized
from snugfit.models.layers import disable_dropout
from snugfit.models.saving import set_generation
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.speedups.tuning import choose_vocabulary, probe_rows
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.tasks.language.chat import Chat
from snugfit.tasks.task import Task

_SHOWN_PROMPTS, _SHOWN_TOKENS, _SHOWN_CHARACTERS = 4, 48, 1500


class AlignmentTask(Task):
    """Dropout would make a model differ from itself, where these methods compare it with its own start or samples."""

    has_programs = False
    most: int
    """The tokens that the saved model may generate."""
    vocabulary: Vocabulary
    memory: ModelMemory

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self.problem = Chat.for_training(source, splits.schema, recipe)
        self.recipe = replace(recipe, prompt=splits.schema.prompt, max_length=self.problem.limits.max_length)
        self.literals = self.problem.literals
        self._after: list[str] = []

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        return self.problem.sides(examples)[0], ()

    def read_model(self) -> tuple[Model, set[str]]:
        return self.source.load_as_it_is(self.head, self.storage)

    def take_over(self, model: Model, trained: bool) -> None:
        disable_dropout(model)

    def _tuned(self, model: Model, memory: ModelMemory) -> Vocabulary:
        rows = probe_rows(self.tokens)
        probe = probe_of(Sequences(rows, rows))
        self.vocabulary = choose_vocabulary(model, self.head, probe, memory.target, memory.chunked, training=True)
        self.memory = memory.running(self.vocabulary.network)
        return self.vocabulary

    def generate(
        self, step_runner: StepRunner, prompts: Tokens, most: int, how: Generation, group: int = 1
    ) -> list[list[int]]:
        """So many answers to each prompt. The generation config's rules do not apply."""
        stops, positions = self.problem.stops(self.vocabulary.model), self.source.positions or 2**31
        requests = [
            Request(ids.tolist(), min(most, positions - len(ids)), group * row + member, stops, how)
            for row, ids in enumerate(prompts.rows())
            for member in range(group)
        ]
        return generate(step_runner, self.vocabulary, self.memory, requests, group)

    def decoded(self, answers: Sequence[list[int]]) -> list[str]:
        stops = self.problem.stops(self.vocabulary.model)
        return [self.problem.decode(ids[:-1] if ids[-1] in stops else ids) for ids in answers]

    def writing_cost(self, memory: ModelMemory) -> float:
        longest = np.array([min(self.lengths.max(), self.problem.limits.max_length)])
        return float(memory.writing(longest, _SHOWN_TOKENS, 1)[0])

    def _shown_prompts(self) -> list[str]:
        rows = self.eval_rows[:: max(1, len(self.eval_rows) // (4 * _SHOWN_PROMPTS))]
        prompts = dict.fromkeys(text for part in self.splits.examples(rows) for (text,) in part.texts)
        return [*prompts][:_SHOWN_PROMPTS]

    def _shown_answers(self, step_runner: StepRunner) -> list[str]:
        if not (texts := self._shown_prompts()):
            return []
        prompts = self.problem.prompts(texts, ["A validation row"] * len(texts))[0]
        return self.decoded(self.generate(step_runner, prompts, min(self.most, _SHOWN_TOKENS), Generation()))

    def precompute(self, step_runner: StepRunner) -> Arrays:
        return {"answers": np.array(json.dumps(self._shown_answers(step_runner)))}

    def examine(self, step_runner: StepRunner) -> None:
        self._after = self._shown_answers(step_runner)

    def compare_with_start(self, assessment: Assessment, split: str, precomputed: Arrays) -> None:
        before = json.loads(precomputed["answers"].item()) if "answers" in precomputed else []
        asked = (Conversation.from_text(text).turns[-1]["content"] for text in self._shown_prompts())
        assessment.charts["answers"] = [
            {"prompt": shortened(prompt, _SHOWN_CHARACTERS), "before": earlier, "after": later}
            for prompt, earlier, later in zip(asked, before, self._after, strict=False)
        ]

    def assess(self, result: Result) -> Assessment:
        return result.outputs.assess()

    def answers(self, result: Result, rows: Rows) -> Answers:
        return result.outputs.answers()

    def finish(self, model: Model) -> dict[str, Any]:
        storage = {"4bit": "bf16"}.get(self.storage, self.storage)
        model.to(quantized.DTYPES[storage])
        set_generation(model, self.problem.stops(model), self.most)
        return {**asdict(self.problem.limits), "max_new_tokens": self.most, "storage": storage}
