"""Preference tuning, reward models and GRPO."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.config import Recipe
from snugfit.data.checks.faults import finding_at
from snugfit.data.checks.findings import Finding, Notes
from snugfit.data.conversations import Conversation
from snugfit.data.examples import Examples
from snugfit.data.hashes import hashes, normalised
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Row, Table, to_text
from snugfit.errors import SettingsError, plural
from snugfit.metrics import Array
from snugfit.tasks.alignment import schema as forms
from snugfit.tasks.alignment.reader import PreferenceReader, PromptReader, answered, text_of
from snugfit.tasks.language.spec import ChatSpec
from snugfit.tasks.registry import MAXIMISE
from snugfit.tasks.spec import Reader, TaskSpec

if TYPE_CHECKING:
    from collections import Counter

    from snugfit.inference.predictor import Predictor
    from snugfit.models.source import ModelSource
    from snugfit.tasks.task import Task

# If the longer answer wins this often, a model can score well by its length alone.
_MOSTLY_LONGER = 0.65
_UNBALANCED = 0.25


class AlignmentSpec(ChatSpec):
    """A row's one text is its prompt, as a conversation."""

    settings = frozenset(["prompt"])
    epochs: ClassVar[Mapping[str, int]] = {"fast": 1, "balanced": 1, "best": 3}
    highest_lr, highest_lora_lr = 5e-6, 1e-4
    reads_pairs = needs_targets = True

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.label_smoothing:
            raise SettingsError(f"--label-smoothing does not apply to {self.name}. Leave it out.")

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        return forms.alignment_readings(table, recipe)

    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        return forms.match_schema(table, schema, text, label)

    def groups(self, schema: Schema, rows: Sequence[Row], examples: Examples) -> Sequence[str] | None:
        return [normalised(text) for (text,) in examples.texts]

    def opens(self, source: "ModelSource") -> bool:
        return False


class PreferenceSpec(AlignmentSpec):
    name = forms.PREFERENCE
    baseline = "preferring the longer answer"
    metrics = dict.fromkeys(["preference_accuracy", "margin", "chosen_logp"], MAXIMISE)
    settings = AlignmentSpec.settings | {"method", "beta"}
    target_noun = "answers"

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.alignment.preference:PreferenceTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.alignment.predictor:PreferencePredictor")

    def check_recipe(self, recipe: Recipe) -> None:
        super().check_recipe(recipe)
        if recipe.beta == 0:
            raise SettingsError("With --beta 0, preferences would not change the loss. Give a higher one, such as 0.1.")

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        return PreferenceReader(table, schema, notes).read

    def class_names(self, schema: Schema) -> Sequence[str]:
        return ("undesirable", "desirable") if schema.kind == forms.UNPAIRED else ("shorter", "longer", "as long")

    def classes(self, schema: Schema, examples: Examples, counts: "Counter[str]") -> Array:
        """Of a pair, how its chosen answer compares in length."""
        if schema.kind == forms.UNPAIRED:
            found = np.array([chosen is not None for chosen, _ in examples.targets], np.int8)
        else:
            gaps = np.array([len(text_of(chosen)) - len(text_of(rejected)) for chosen, rejected in examples.targets])
            found = np.where(gaps, gaps > 0, 2).astype(np.int8)
        counts.update(self.class_names(schema)[place] for place in found.tolist())
        return found

    def describe_targets(self, scan: Scan) -> str | None:
        if scan.schema.kind == forms.UNPAIRED:
            return None
        prompts = plural(len(np.unique(scan.arrays["texts"])), "prompt")
        return f"{plural(scan.size, 'pair')} for {prompts}; the longer answer wins {_longer_wins(scan):.0%} of them"

    def assumptions(self, scan: Scan, recipe: Recipe) -> Iterator[Finding]:
        name = scan.origin.name
        if scan.size and scan.schema.kind == forms.IMPLICIT:
            text = f"{name} has no prompt column, so a pair's prompt is the start that its two sides have in common."
            yield Finding("assumption", "note", text, name)
        if scan.size and scan.schema.kind == forms.UNPAIRED and min(scan.counts.values()) < _UNBALANCED * scan.size:
            text = (
                f"{name}: {scan.counts['desirable']:,} of {plural(scan.size, 'answer')} are desirable. KTO weighs all "
                "alike, and learns best from about as many of each kind."
            )
            yield Finding("unbalanced", "warning", text, name)

    def faults(self, scan: Scan) -> Iterator[Finding]:
        sides = [
            hashes([f"{prompt}\0{target[::step]}" for (prompt,), target in zip(part.texts, part.targets, strict=True)])
            for part in scan.examples()
            for step in (1, -1)
        ]
        given, swapped = np.concatenate(sides[::2]), np.concatenate(sides[1::2])
        if len(rows := np.flatnonzero(np.isin(swapped, given) & (swapped != given))):
            text = f"rows whose preference another row reverses, so that the two cancel: {len(rows):,}"
            yield finding_at(scan, "reversed-pairs", "warning", text, rows)
        if scan.schema.kind != forms.UNPAIRED and (share := _longer_wins(scan)) > _MOSTLY_LONGER:
            text = f"{scan.origin.name}: the longer answer wins {share:.0%} of the pairs, so a model may learn length."
            yield Finding("longer-wins", "note", text, scan.origin.name, scan.counts["longer"])

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        """A row is shown where the model gets it wrong."""
        shown, (chosen, rejected) = _turns(texts[0]), target
        if chosen and rejected:
            return {"texts": shown, "expected": text_of(chosen), "found": text_of(rejected)}
        names = self.class_names(schema)
        shown.append(f"assistant: {text_of(chosen or rejected)}")
        return {"texts": shown, "expected": names[bool(chosen)], "found": names[not chosen]}


class RewardSpec(PreferenceSpec):
    name = forms.REWARD
    auto_class = "AutoModelForSequenceClassification"
    pipeline = "text-classification"
    view = "snugfit.tasks.alignment:view.js"
    metrics = dict.fromkeys(["preference_accuracy", "margin"], MAXIMISE)
    settings = AlignmentSpec.settings
    parameters = frozenset[str]()
    highest_lr, highest_lora_lr = 5e-5, 3e-4
    generates = takes_conversations = False

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.alignment.reward_task:RewardTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.alignment.reward_model:RewardPredictor")

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:
        forms.columns_to_reward(table, text)

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        return {"score": prediction["score"]}

    def chat_input(self, schema: Schema, messages: list[dict[str, Any]]) -> Any:
        return TaskSpec.chat_input(self, schema, messages)

    def export_sample(self, examples: Examples, tokenizer: Any) -> tuple[Examples, Examples]:
        if not len(examples.targets[0]):
            return examples, examples
        given = zip(examples.texts, examples.targets, strict=True)
        return examples, Examples.of([((answered(prompt, target[0]),), ()) for (prompt,), target in given])

    def agreement(self, own: list[dict[str, Any]], others: list[dict[str, Any]]) -> float:
        first, second = ([one["score"] for one in found] for found in (own, others))
        return float(np.isclose(second, first, 1e-4, 0.1 * np.std(first)).mean())


class GrpoSpec(AlignmentSpec):
    name = forms.GRPO
    metrics = dict.fromkeys(["mean_reward"], MAXIMISE)
    settings = AlignmentSpec.settings | {"beta", "max_target_length", "reward", "reward_weights"}
    settings |= {"group_size", "sample_temperature"}
    target_noun = "the rewards' arguments"
    batch_size = 8

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.alignment.grpo:GrpoTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.alignment.predictor:PolicyPredictor")

    def check_recipe(self, recipe: Recipe) -> None:
        super().check_recipe(recipe)
        if not recipe.reward:
            raise SettingsError("grpo learns from a reward. Give --reward FILE.py:FUNCTION, or --reward exact.")
        if recipe.reward_weights and len(recipe.reward_weights) != len(recipe.reward):
            raise SettingsError(
                f"--reward-weights has {plural(len(recipe.reward_weights), 'weight')} for "
                f"{plural(len(recipe.reward), 'reward')}. Give one for each."
            )
        if recipe.beta and not recipe.lora:
            raise SettingsError(
                "A KL penalty needs the starting model at every step, which only LoRA keeps. Add --lora, or leave out "
                "--beta."
            )

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        return PromptReader(table, schema).read

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        expected = "; ".join(f"{name}: {to_text(value)}" for name, value in target[1].items())
        return {"texts": _turns(texts[0]), "expected": expected}


def _turns(prompt: str) -> list[str]:
    return [f"{turn['role']}: {turn['content']}" for turn in Conversation.from_text(prompt).turns]


def _longer_wins(scan: Scan) -> float:
    return (scan.counts["longer"] + scan.counts["as long"] / 2) / scan.size
