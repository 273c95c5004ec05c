"""A run that trains a chat model on a reward, by Group Relative Policy Optimization."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from snugfit.batching import PLAIN, Cost, ForwardOptions, Rows
from snugfit.config import Execution, Generation, Recipe
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Arrays
from snugfit.data.store.tokens import Tokens
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.inference.predictor import Predictor
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.reporting.stored import SPLIT_NAMES
from snugfit.speedups.networks import Network
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.tasks.alignment.predictor import PolicyPredictor
from snugfit.tasks.alignment.rewards import Rewards, Samples
from snugfit.tasks.alignment.rollouts import Groups, Policy, Rollouts, answered, without_adapters
from snugfit.tasks.alignment.scores import Rewarded
from snugfit.tasks.alignment.task import AlignmentTask
from snugfit.tasks.language.problem import LanguageProblem, report_cuts
from snugfit.tasks.language.task import speedups_of
from snugfit.tasks.preview import Preview, marked
from snugfit.tasks.task import Scores
from snugfit.utils import rng as keys

log = logging.getLogger(__name__)
_USUAL_NEW_TOKENS = 256
_TRIED_PROMPTS = 2
# After so many steps in a row in which every group is tied, the user is told.
_IDLE_STEPS = 10


class GrpoTask(AlignmentTask):
    rewards: Rewards
    """Only the leader has them."""

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self.most = source.max_length(recipe.max_target_length, _USUAL_NEW_TOKENS, "--max-target-length")
        self.recipe = replace(self.recipe, max_target_length=self.most, beta=recipe.beta or 0.0)
        stored = self._stored([asdict(splits.schema), asdict(self.problem.limits)], self._encode)
        self.tokens, self.train_rows, self.work_factor = (
            Tokens.from_arrays(stored.arrays),
            splits.train_rows,
            recipe.group_size,
        )
        self.lengths = np.minimum(self.tokens.lengths + self.most, source.positions or 2**31)[:, None]
        self.metric_names = ("mean_reward", "loss")
        self._idle_steps = 0
        report_cuts(self.problem.limits, splits.size, stored.facts["cut"])

    def _encode(self, examples: Examples) -> tuple[Arrays, dict[str, int]]:
        prompts, cut = self.problem.prompts([text for (text,) in examples.texts], examples.places)
        return prompts.to_arrays(), {"cut": cut}

    def use_rewards(self, given: Sequence[object], execution: Execution) -> None:
        self.rewards = Rewards.of(self.recipe.reward or (), given, self.recipe.reward_weights, execution)

    def for_test(self, predictor: Predictor) -> Predictor:
        assert isinstance(predictor, PolicyPredictor)
        return replace(predictor, rewards=self.rewards)

    def preview(self) -> Preview:
        return PromptPreview(self.problem)

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        way = replace(self._tuned(model, memory), temperature=self.recipe.sample_temperature)
        return PromptObjective(way, memory.cost, self.tokens, self.lengths, self._roll_out), speedups_of(way)

    def trial(self, objective: "PromptObjective", rows: Rows, limits: Rows) -> Objective:
        prompts = self.tokens.take(rows, limits)
        return PromptObjective(
            objective.vocabulary, objective.cost, prompts, prompts.lengths[:, None] + 2, self._roll_out
        )

    def writing_cost(self, memory: ModelMemory) -> float:
        return float(memory.writing(self.tokens.lengths.max(keepdims=True), self.most, 1)[0])

    def read_tokens(self, evaluations: int) -> float:
        """The untrained model is scored too."""
        return super().read_tokens(evaluations) + (len(self.eval_rows) + self.splits.test_size) * float(
            self.lengths.mean()
        )

    def _rewarded(
        self, step_runner: StepRunner, parts: Sequence[Examples], prompts: Tokens, how: Generation, step: int = 0
    ) -> tuple[list[list[int]], Rewarded]:
        """Sampling gives a group of answers to each prompt."""
        group = self.recipe.group_size if how.temperature else 1
        answers = self.generate(step_runner, prompts, self.most, how, group)

        def score() -> Rewarded:
            samples, texts = Samples(), self.decoded(answers)
            for part in parts:
                own = slice(len(samples), len(samples) + group * len(part.texts))
                samples.add(part, texts[own], answers[own])
            return self.rewards.rewarded(samples, SimpleNamespace(global_step=step))

        return answers, step_runner.process_group.lead(score)

    def _sampled(self, step_runner: StepRunner, rows: Rows, seed: int, step: int) -> tuple[list[list[int]], Rewarded]:
        how = Generation(
            temperature=self.recipe.sample_temperature, seed=int(keys.mix(seed, keys.SAMPLING, step)[0]) >> 11
        )
        return self._rewarded(
            step_runner, [*self.splits.data.training.examples(rows)], self.tokens.take(rows), how, step
        )

    def _roll_out(self, step_runner: StepRunner, rows: Rows, rng_key: keys.RngKey) -> tuple[Rollouts, dict[str, float]]:
        answers, rewarded = self._sampled(step_runner, rows, rng_key.seed, rng_key.step)
        assert rewarded.totals is not None and isinstance(step_runner.objective, PromptObjective)
        groups, way, beta = (
            Groups(rewarded.totals.reshape(len(rows), -1)),
            step_runner.objective.vocabulary,
            self.recipe.beta,
        )
        self._idle_steps = (self._idle_steps + 1) * bool(groups.is_tied.all())
        if self._idle_steps == _IDLE_STEPS == rng_key.step + 1:
            log.warning(
                f"In the first {_IDLE_STEPS} steps, all answers to each prompt had the same reward, so the model "
                "learns nothing. Reward a part of the task too, or give a larger --group-size or a stronger --model."
            )
        policy = Policy(way, step_runner.objective.cost, self.memory.saved_by_sharing)
        policy = replace(policy, beta=beta, reference=without_adapters(way)) if beta else policy
        prompts, scales = self.tokens.take(rows), np.full(len(answers), 1 / rewarded.lengths.sum())
        return Rollouts(policy, prompts, answered(prompts, answers), groups.advantages(), scales), groups.stats(
            rewarded
        )

    def precompute(self, step_runner: StepRunner) -> Arrays:
        """A mistake in a reward shows now, before the run folder changes."""
        self._sampled(step_runner, self.train_rows[:_TRIED_PROMPTS], self.recipe.seed, 0)
        return super().precompute(step_runner)

    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        def evaluate(step_runner: StepRunner) -> Result:
            found = self._rewarded(step_runner, [*self.splits.examples(rows)], self.tokens.take(rows), Generation())[1]
            return Result(found.scores(), found)

        return evaluate

    def scores_before(self, step_runner: StepRunner, memory: ModelMemory, memory_plan: MemoryPlan) -> dict[str, Scores]:
        found = {}
        if len(self.eval_rows):
            found["eval"] = self.evaluation(memory, memory_plan, self.eval_rows)(step_runner).scores
        if test := self.splits.data.test:
            parts = [*test.examples()]
            prompts = Tokens.joined([Tokens.from_arrays(self._encode(part)[0]) for part in parts])
            found["test"] = self._rewarded(step_runner, parts, prompts, Generation())[1].scores()
        for split, scores in found.items():
            log.info(f"{SPLIT_NAMES[split].capitalize()} before training: mean_reward {scores['mean_reward']:.4f}")
        return {self.splits.scored[split]: scores for split, scores in found.items()}

    def finish(self, model: Model) -> dict[str, Any]:
        return super().finish(model) | {"rewards": self.recipe.reward, "reward_weights": self.recipe.reward_weights}


class PromptObjective(Objective):
    """A row is a prompt, and a step trains on its samples. `forward` only serves to try and to time the passes."""

    uses_every_weight = True

    def __init__(
        self, vocabulary: Vocabulary, cost: Cost, prompts: Tokens, lengths: Rows,
        sample: Callable[[StepRunner, Rows, keys.RngKey], tuple[Rollouts, dict[str, float]]],
    ) -> None:  # fmt: skip
        self.module, self.vocabulary, self.cost = vocabulary.model, vocabulary, cost
        self.prompts, self.lengths, self.weights, self._sample = prompts, lengths, np.ones(len(lengths)), sample

    @property
    def network(self) -> Network:
        return self.vocabulary.network

    def roll_out(self, step_runner: StepRunner, rows: Rows, rng_key: keys.RngKey) -> tuple[StepRunner, Rows]:
        rollouts, self.stats = self._sample(step_runner, rows, rng_key)
        return replace(step_runner, objective=rollouts), rollouts.owners

    def forward(
        self, rows: Rows, rng_key: keys.RngKey | None = None, options: ForwardOptions = PLAIN
    ) -> tuple[Tensor, Tensor]:
        """Each prompt is repeated as its own answer, of the greatest length."""
        prompts, ones = self.prompts.take(rows), np.ones(len(rows))
        answers = [
            np.resize(ids, n - len(ids)).tolist() for ids, (n,) in zip(prompts.rows(), self.lengths[rows], strict=True)
        ]
        rollouts = Rollouts(Policy(self.vocabulary, self.cost, 0), prompts, answered(prompts, answers), ones, ones)
        return rollouts.forward(np.arange(len(rows)), rng_key, options)


@dataclass(frozen=True)
class PromptPreview(Preview):
    problem: LanguageProblem

    def show(self, row: Examples) -> str:
        ids = self.problem.prompts([row.texts[0][0]], row.places)[0].ids
        return f"{marked(self.problem.tokenizer, ids, [None] * len(ids))} ⟦a sampled answer⟧"
