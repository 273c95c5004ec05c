"""Sequence to sequence, chat, and causal and masked language modelling."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from snugfit.config import Recipe
from snugfit.data.checks.findings import Notes
from snugfit.data.conversations import Conversation
from snugfit.data.examples import Examples
from snugfit.data.hashes import normalised
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Row, Table
from snugfit.errors import SettingsError
from snugfit.metrics import text as text_metrics
from snugfit.tasks.language.reader import PairReader
from snugfit.tasks.language.schema import language_readings, match_pairs, match_requests
from snugfit.tasks.registry import MAXIMISE, MINIMISE
from snugfit.tasks.spec import QUESTION_KINDS, Reader, TaskSpec

if TYPE_CHECKING:
    from snugfit.inference.predictor import Predictor
    from snugfit.models.source import ModelSource
    from snugfit.tasks.language.problem import LanguageProblem
    from snugfit.tasks.task import Task

# Writing is slow, so fewer rows are scored, and fewer still compared.
_SCORED_WRITINGS, _COMPARED_WRITINGS = 200, 32


class LanguageSpec(TaskSpec):
    """A model predicts tokens of its vocabulary. The schema's kind decides which of the metrics a run has."""

    auto_class = "AutoModelForCausalLM"
    pipeline = "text-generation"
    view = "snugfit.tasks.language:view.js"
    metrics = {"perplexity": MINIMISE} | dict.fromkeys(["token_accuracy", *text_metrics.NAMES["free"]], MAXIMISE)
    settings = frozenset(["prompt"])
    fast_model = None
    multilingual_models: ClassVar[tuple[str, ...]] = ()
    batch_size = 16
    has_new_head = False
    generates = True
    problem: ClassVar[str]
    """Where its `LanguageProblem` is, as MODULE:CLASS."""

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.language.task:LanguageTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.language.predictor:LanguagePredictor")

    def problem_class(self) -> "type[LanguageProblem]":
        return resolve_name(self.problem)

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        return language_readings(table, sample.cells, recipe, outline)

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        return PairReader(table, schema).read

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:
        match_requests(table, schema, text, outline)

    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        return match_pairs(table, schema, text, label, outline)

    def needs_every_text(self, schema: Schema) -> bool:
        return bool(schema.prompt)

    def class_names(self, schema: Schema) -> Sequence[str]:
        return QUESTION_KINDS if schema.kind == "squad" else ()

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        return {"texts": texts, "expected": ", ".join(target[:1])}

    def opens(self, source: "ModelSource") -> bool:
        return source.outline.writes and not source.was_saved_as("Classification")

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        return {"generated_text": prediction["text"], "finish_reason": prediction["finish_reason"]}

    def chat_input(self, schema: Schema, messages: list[dict[str, Any]]) -> Any:
        """A model that was not trained to chat gets the last message alone."""
        return messages[-1]["content"]

    def stand_ins(self, schema: Schema, lines: Sequence[str]) -> Examples:
        return Examples.of([((line,), ()) for line in lines])

    def export_sample(self, examples: Examples, tokenizer: Any) -> tuple[Examples, Examples]:
        return examples.first(_SCORED_WRITINGS), examples.first(_COMPARED_WRITINGS)


class Seq2SeqSpec(LanguageSpec):
    name = "seq2seq"
    problem = "snugfit.tasks.language.seq2seq:Seq2Seq"
    auto_class = "AutoModelForSeq2SeqLM"
    settings = LanguageSpec.settings | {"keep", "max_target_length", "source_language", "target_language"}
    models = ("google/flan-t5-small", "google/flan-t5-base")
    needs_targets = True

    def hub_task(self, schema: Schema) -> str:
        return {"summaries": "summarization", "translations": "translation"}.get(
            str(schema.kind), "text2text-generation"
        )

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        texts = dict.fromkeys(["generated_text", "summary_text", "translation_text"], prediction["text"])
        return texts | super().response(prediction, schema, top_k)


class ChatSpec(LanguageSpec):
    name = "chat"
    problem = "snugfit.tasks.language.chat:Chat"
    models = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
    settings = LanguageSpec.settings | {"teacher"}
    extra_columns = ("system", "history", "tools", "functions")
    takes_conversations = True

    def groups(self, schema: Schema, rows: Sequence[Row], examples: Examples) -> Sequence[str] | None:
        """Without a passage, all of a conversation but its last answer."""
        passages = super().groups(schema, rows, examples)
        return passages or [normalised(text.rpartition('{"role": "assistant"')[0]) for (text,) in examples.texts]

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        turns = Conversation.from_text(texts[0]).question().turns
        return super().show_row(schema, [f"{turn['role']}: {turn['content']}" for turn in turns], target)

    def chat_input(self, schema: Schema, messages: list[dict[str, Any]]) -> Any:
        return messages

    def stand_ins(self, schema: Schema, lines: Sequence[str]) -> Examples:
        return super().stand_ins(
            schema, [Conversation([{"role": "user", "content": line}]).to_text() for line in lines]
        )


class CausalLmSpec(LanguageSpec):
    name = "causal-lm"
    problem = "snugfit.tasks.language.causal_lm:CausalLm"
    models = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M")
    settings = LanguageSpec.settings | {"teacher"}
    reads_plain_text = True

    def chat_input(self, schema: Schema, messages: list[dict[str, Any]]) -> Any:
        """A decoder that snugfit did not train gets the plain chat template."""
        return super().chat_input(schema, messages) if schema.text_columns else messages


class MaskedLmSpec(LanguageSpec):
    name = "masked-lm"
    problem = "snugfit.tasks.language.masked_lm:MaskedLm"
    auto_class = "AutoModelForMaskedLM"
    pipeline = "fill-mask"
    multilingual_models = ("FacebookAI/xlm-roberta-base",) * 2
    settings = LanguageSpec.settings | {"mask_share"}
    reads_plain_text = True
    generates = False

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.label:
            raise SettingsError("masked-lm learns from the text alone. Leave out --label.")

    def response(self, prediction: dict[str, Any], schema: Schema, top_k: int | None) -> Any:
        masks = [
            [
                {"token_str": one["token"], "token": one["id"], "score": one["score"], "sequence": one["sequence"]}
                for one in mask
            ]
            for mask in prediction["masks"]
        ]
        return masks[0] if len(masks) == 1 else masks

    def chat_input(self, schema: Schema, messages: list[dict[str, Any]]) -> Any:
        return TaskSpec.chat_input(self, schema, messages)

    def export_sample(self, examples: Examples, tokenizer: Any) -> tuple[Examples, Examples]:
        """A mask takes the place of the last of each text's first few words."""
        scored, compared = super().export_sample(examples, tokenizer)
        parts = (text.split(" ", 4) for (text,) in compared.texts)
        texts = [(" ".join([*words[:4][:-1], tokenizer.mask_token, *words[4:]]),) for words in parts]
        return scored, replace(compared, texts=[*texts])


def problem_class(schema: Schema) -> "type[LanguageProblem]":
    spec = schema.spec
    assert isinstance(spec, LanguageSpec)
    return spec.problem_class()
