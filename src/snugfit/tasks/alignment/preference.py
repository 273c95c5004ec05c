"""A run that tunes a chat model on preferences. The reference is the model that it starts from, which scores once."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.examples import Examples
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Array, Arrays
from snugfit.data.store.sequences import NO_TARGET
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError, SettingsError
from snugfit.metrics.assessment import Assessment
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.tasks.alignment.comparisons import Comparisons, each_answer
from snugfit.tasks.alignment.methods import Method
from snugfit.tasks.alignment.objective import PreferenceObjective, read_logps
from snugfit.tasks.alignment.predictor import REFERENCE_FILE
from snugfit.tasks.alignment.schema import UNPAIRED
from snugfit.tasks.alignment.scores import Preferences
from snugfit.tasks.alignment.task import AlignmentTask
from snugfit.tasks.language.problem import LanguageProblem, report_cuts
from snugfit.tasks.language.task import speedups_of
from snugfit.tasks.preview import Preview, marked
from snugfit.tasks.task import Scores
from snugfit.utils import rng as keys

log = logging.getLogger(__name__)
_FEWEST_NEW_TOKENS = 32
# In nats a token: the chosen answers' perplexity has then more than doubled.
_COLLAPSE = 0.7
# KTO also reads each step's prompts with other answers, with no backward pass.
_KTO_WORK = 1.4


class PreferenceTask(AlignmentTask):
    _precomputed: Arrays

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        is_unpaired = splits.schema.kind == UNPAIRED
        if is_unpaired and recipe.method not in (None, "kto"):
            raise SettingsError(
                f"--method {recipe.method} needs pairs, and each row has one answer. Give --method kto."
            )
        self.method = Method.of(recipe.method or ("kto" if is_unpaired else "dpo"), recipe.beta)
        self.recipe = replace(self.recipe, method=self.method.name, beta=self.method.beta)
        self.work_factor = _KTO_WORK if self.method.name == "kto" else 1
        stored = self._stored([asdict(splits.schema), asdict(self.problem.limits)], self._encode)
        self.comparisons = Comparisons.from_arrays(stored.arrays)
        self.tokens, self.lengths = self.comparisons.sequences.inputs, self.comparisons.lengths
        has_targets = self.comparisons.counts.min(1) > 0
        self.train_rows = splits.train_rows[has_targets[splits.train_rows]]
        report_cuts(self.problem.limits, splits.size, stored.facts["cut"], idle=int((~has_targets).sum()))
        if not len(self.train_rows):
            raise DataError(f"Every prompt fills the {self.recipe.max_length} tokens of a row. Raise --max-length.")
        longest = self.comparisons.counts[self.train_rows].max()
        self.most = min(max(_FEWEST_NEW_TOKENS, int(1.5 * longest)), self.problem.limits.max_length)

    def _encode(self, examples: Examples) -> tuple[Arrays, dict[str, int]]:
        comparisons, cut = Comparisons.encoded(self.problem, examples)
        return comparisons.to_arrays(), {"cut": cut}

    def sides(self, examples: Examples) -> tuple[Sequence[str], Sequence[str]]:
        read, written = self.problem.sides(each_answer(examples))
        width = len(read) // len(examples.texts)
        return read[::width], [" ".join(written[start : start + width]) for start in range(0, len(written), width)]

    def preview(self) -> Preview:
        return PreferencePreview(self.problem)

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        way = self._tuned(model, memory)
        return PreferenceObjective(way, memory.cost, self.comparisons, self.method), speedups_of(way)

    def trial(self, objective: PreferenceObjective, rows: Rows, limits: Rows) -> Objective:
        return PreferenceObjective(
            objective.vocabulary, objective.cost, self.comparisons.take(rows, limits), self.method
        )

    def read_tokens(self, evaluations: int) -> float:
        scored = self.splits.size if self.method.has_reference else len(self.eval_rows)
        share = (scored + self.splits.test_size + len(self.train_rows) * (self.method.name == "kto")) / self.splits.size
        return super().read_tokens(evaluations) + share * float(self.lengths.sum())

    def _mismatched(self, rows: Rows) -> Comparisons:
        """A row's partner is the one before it in an order that the seed fixes, so the reference scores it once."""
        order = self.train_rows[keys.permutation(len(self.train_rows), self.recipe.seed, keys.SAMPLE)]
        partners = np.zeros(self.splits.size, np.int64)
        partners[order] = np.roll(order, 1)
        return self.comparisons.mismatched(rows, partners[rows], self.problem.limits.max_length)

    def precompute(self, step_runner: StepRunner) -> Arrays:
        """Those of the validation and test rows also go beside the saved model, by their hashes."""
        log.info("Scoring the answers with the model before training ...")
        rows = np.concatenate([self.train_rows[: None if self.method.has_reference else 0], self.eval_rows])
        reference = np.zeros(self.lengths.shape, np.float32)
        reference[rows] = read_logps(step_runner, self.vocabulary, self.comparisons, rows)
        arrays = super().precompute(step_runner) | {"reference": reference}
        held = (
            [(self.comparisons.take(self.eval_rows).keys(), reference[self.eval_rows])] if len(self.eval_rows) else []
        )
        for comparisons in self._test_rows():
            logps = read_logps(step_runner, self.vocabulary, comparisons, np.arange(len(comparisons.lengths)))
            held.append((comparisons.keys(), logps))
        for name, parts in zip(("keys", "logps"), zip(*held, strict=True), strict=False):
            arrays[name] = np.concatenate([part.ravel() for part in parts])
        if self.method.name == "kto":
            arrays["mismatched"], others = np.zeros_like(reference), self._mismatched(self.train_rows)
            found = read_logps(step_runner, self.vocabulary, others, np.arange(len(self.train_rows)))
            arrays["mismatched"][self.train_rows] = found
        return arrays

    def _test_rows(self) -> list[Comparisons]:
        test = self.splits.data.test
        return [Comparisons.encoded(self.problem, part)[0] for part in test.examples()] if test else []

    def use_precomputed(self, arrays: Arrays, objective: Objective) -> None:
        assert isinstance(objective, PreferenceObjective)
        self._precomputed, objective.reference = arrays, arrays["reference"]
        if self.method.name == "kto":
            every = self._mismatched(self.train_rows)
            objective.mismatched = lambda rows: (
                every.take(self.train_rows.searchsorted(rows)),
                arrays["mismatched"][rows],
            )

    def _preferences(self, comparisons: Comparisons, logps: Array, reference: Array) -> Preferences:
        given = comparisons.counts, comparisons.is_good, comparisons.sizes
        return Preferences.of_logps(self.method, logps, reference, *given)

    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        def evaluate(step_runner: StepRunner) -> Result:
            logps = read_logps(step_runner, self.vocabulary, self.comparisons, rows)
            found = self._preferences(self.comparisons.take(rows), logps, self._precomputed["reference"][rows])
            return Result(found.scores(), found)

        return evaluate

    def scores_before(self, step_runner: StepRunner, memory: ModelMemory, memory_plan: MemoryPlan) -> dict[str, Scores]:
        arrays = self._precomputed
        known = dict(zip(arrays["keys"].tolist(), arrays["logps"].tolist(), strict=True)) if "keys" in arrays else {}
        splits = {
            "eval": [self.comparisons.take(self.eval_rows)] if len(self.eval_rows) else [],
            "test": self._test_rows(),
        }
        found = {}
        for split, parts in splits.items():
            logps = [np.vectorize(known.get, [float])(part.keys(), np.nan) for part in parts]
            if parts and not any(np.isnan(own).any() for own in logps):
                scored = [self._preferences(part, own, own) for part, own in zip(parts, logps, strict=True)]
                found[self.splits.scored[split]] = Preferences.joined(scored).scores()
        return found

    def assess(self, result: Result) -> Assessment:
        own, reference = result.outputs, self._precomputed["reference"][self.eval_rows]
        before, after = replace(own, logps=reference).scores()["chosen_logp"], result.scores["chosen_logp"]
        if before - after > _COLLAPSE:
            log.warning(
                f"The chosen answers have become far less likely: their log probability fell from {before:.2f} to "
                f"{after:.2f} a token. The model may write worse, whatever its accuracy. Try a lower --lr, a higher "
                "--beta, or --method orpo."
            )
        return super().assess(result)

    def save_beside(self, folder: Path) -> None:
        if self.method.has_reference and "keys" in self._precomputed:
            np.savez(folder / REFERENCE_FILE, keys=self._precomputed["keys"], logps=self._precomputed["logps"])

    def finish(self, model: Model) -> dict[str, Any]:
        reference = self.source.pinned if self.source.commit else self.recipe.model
        return super().finish(model) | {"method": self.method.name, "beta": self.method.beta, "reference": reference}


@dataclass(frozen=True)
class PreferencePreview(Preview):
    problem: LanguageProblem

    def show(self, row: Examples) -> str:
        """The prompt once, and then each answer."""
        comparisons, parts = Comparisons.encoded(self.problem, row)[0], list[str]()
        rows = comparisons.sequences.inputs.rows(), comparisons.sequences.targets.rows(), comparisons.is_good[0]
        for ids, targets, is_good in zip(*rows, strict=True):
            marks = [
                None,
                *(None if one == NO_TARGET else " (chosen)" if is_good else " (rejected)" for one in targets),
            ]
            start = int((targets != NO_TARGET).argmax()) + 1 if parts else 0
            whole = np.append(ids, targets[-1:][targets[-1:] != NO_TARGET])
            parts.append(marked(self.problem.tokenizer, whole[start:], marks[start:]))
        return " ".join(parts)
