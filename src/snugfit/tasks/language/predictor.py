"""A saved language model."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from snugfit.config import Execution, Generation
from snugfit.data.conversations import Conversation, read_turns
from snugfit.data.examples import Examples, chunks
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns, plain_texts
from snugfit.data.schema.prompts import prompted_columns
from snugfit.data.store.literals import TokenRules
from snugfit.data.store.sequences import Sequences, probe_of
from snugfit.data.store.tokens import Tokens, tokenize
from snugfit.data.table import CHUNK, Table
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError
from snugfit.generation.search import Request
from snugfit.inference.loading import PROBE, InferenceBudget, load
from snugfit.inference.predictor import Predictor
from snugfit.inference.runtimes import CTranslateModel, OnnxModel
from snugfit.metrics import Array
from snugfit.metrics import text as text_metrics
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.source import Head, Model, ModelSource
from snugfit.tasks.language import languages
from snugfit.tasks.language.chat import Chat
from snugfit.tasks.language.chat_replies import ReplyFormat
from snugfit.tasks.language.ctranslate import CTranslateGenerator
from snugfit.tasks.language.generator import Extras, Prediction, TextGenerator, Watch, is_continuous
from snugfit.tasks.language.onnx import OnnxGenerator
from snugfit.tasks.language.problem import LanguageProblem, Limits, report_cuts
from snugfit.tasks.language.reader import PairReader, request_of
from snugfit.tasks.language.schema import match_requests
from snugfit.tasks.language.spec import problem_class

if TYPE_CHECKING:
    from snugfit.speedups.vocabulary import Vocabulary


# For a model that snugfit did not train.
_LONGEST_ROW, _USUAL_NEW_TOKENS, _NEW_TOKENS_OF_AN_ANSWER = 4096, 256, 32
_EXPORTED: dict[type, type[TextGenerator]] = {CTranslateModel: CTranslateGenerator, OnnxModel: OnnxGenerator}


@dataclass(frozen=True)
class LanguagePredictor(Predictor):
    """A model that snugfit did not train has no columns in its schema, and takes its task from each table."""

    source: ModelSource
    schema: Schema
    limits: Limits
    most: int | None
    vocabulary: Vocabulary
    room: InferenceBudget
    is_served: bool = False
    top_k: int | None = None
    extras: Extras = field(default_factory=Extras)

    @classmethod
    def load(
        cls,
        source: ModelSource,
        stored: dict[str, Any],
        rules: TokenRules,
        execution: Execution,
        base: int | None,
        process_group: ProcessGroup,
    ) -> LanguagePredictor:
        problem = (
            "seq2seq" if source.config.is_encoder_decoder else "chat" if source.tokenizer.chat_template else "causal-lm"
        )
        schema = Schema.from_json(stored["schema"]) if stored else Schema(problem, (), (), ())
        head = Head(schema.spec.auto_class)
        known = {setting.name: stored[setting.name] for setting in fields(Limits) if setting.name in stored}
        limits = Limits(**{"max_length": source.max_length(None, _LONGEST_ROW), **known, **asdict(rules)})
        model, room = load(source, head, stored, execution, base, process_group)
        if source.is_export:  # Its runtime applies the output layer, so only the model is asked for.
            vocabulary = cast("Vocabulary", SimpleNamespace(model=model))
        else:
            vocabulary, room = _tuned(model, head, tokenize(source.tokenizer, PROBE, limits.max_length)[0], room)
        return cls(source, schema, limits, stored.get("max_new_tokens"), vocabulary, room)

    def serving(self, top_k: int | None = None) -> LanguagePredictor:
        return replace(self, is_served=True, top_k=top_k)

    def with_extras(self, extras: Extras) -> LanguagePredictor:
        return replace(self, extras=extras)

    def reply_format(self, has_tools: bool) -> ReplyFormat:
        problem = self._problem(self._for_conversations())
        assert isinstance(problem, Chat)
        return ReplyFormat.of(problem.format, has_tools)

    def is_continuous(self, how: Generation) -> bool:
        return self.schema.spec.generates and is_continuous(self.room.memory, how)

    def prepare(
        self, inputs: Sequence[Any], how: Generation, watch: Watch
    ) -> tuple[list[Request], Callable[[Request], Prediction]]:
        """Requests for `serve`, and what makes a finished one's prediction."""
        schema, texts, places = self._texts_of(inputs)
        writer = replace(self._writer(schema), watch=watch)
        prompts = writer.problem.prompts(texts, places)[0]
        self.room.memory_plan(writer.least_cost(prompts, how), writes=True)
        return writer.requests(prompts, how, np.arange(len(texts))), writer.prediction

    def serve(self, more: Callable[[], Iterable[Request]], done: Callable[[Request], None]) -> None:
        self._writer(self.schema).serve(more, done)

    def with_prompt(self, prompt: str | None) -> LanguagePredictor:
        if prompt is None:
            return self
        return replace(
            self, schema=replace(self.schema, prompt=prompt, text_columns=tuple(prompted_columns(prompt, None)))
        )

    def predict_texts(
        self, inputs: Sequence[Any], how: Generation | None, watch: Watch | None = None
    ) -> Iterator[Prediction]:
        schema, texts, places = self._texts_of(inputs)
        parts = ((texts[at : at + CHUNK], places[at : at + CHUNK]) for at in range(0, len(texts), CHUNK))
        return self._predict(schema, parts, how, watch)

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        schema, texts, places = self._texts_of(inputs)
        return self._problem(schema).prompts(texts, places)[1]

    def _texts_of(self, inputs: Sequence[Any]) -> tuple[Schema, list[str], list[str]]:
        """An input is a text, a tuple of them, or a conversation's list of turns."""
        places, schema = [f"input {number}" for number in range(1, len(inputs) + 1)], self.schema
        if isinstance(inputs[0], list) and inputs[0] and isinstance(inputs[0][0], dict):
            schema, tools = self._for_conversations(), json.loads(self.extras.tools)
            texts = [Conversation(read_turns(*given), tools).to_text() for given in zip(inputs, places, strict=True)]
        else:
            # One text in place of several is the finished prompt.
            if len(schema.text_columns) > 1 and all(isinstance(given, str) for given in inputs):
                schema = replace(schema, prompt=None)
            counted = schema if schema.prompt else replace(schema, text_columns=())
            texts = [request_of(schema, row) for row in plain_texts(inputs, counted)]
        return schema, texts, places

    def requests(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        schema = match_requests(table, self.schema, text, self.source.outline)
        reader = PairReader(table, replace(schema, label_columns=()))
        return schema, (
            Examples([(reader.request(row),) for row in rows], np.empty(0), [number for number, _ in rows], table)
            for rows in chunks(table)
        )

    def predict_examples(
        self, schema: Schema, parts: Iterable[Examples], how: Generation | None = None
    ) -> Iterator[Prediction]:
        return self._predict(schema, (([text for (text,) in part.texts], part.places) for part in parts), how)

    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        how = how or (Generation() if schema.task == "seq2seq" or keeps else None)
        if how and not schema.kind:
            raise SettingsError(
                f"{what} has no reference texts to compare generated text with. Leave out the generation options."
            )
        predictor = self if self.schema.text_columns else replace(self, limits=self._with_languages(schema, what))
        if how:
            memory = self.room.memory
            grown = memory.base + text_metrics.load_libraries(str(schema.kind))
            predictor = replace(predictor, room=replace(self.room, memory=replace(memory, base=grown)))
        findings = predictor._writer(schema).examine(parts, how)
        return findings.assess(schema.kind), findings.spelt() if keeps else None

    def measure(self, sequences: Sequences) -> Array:
        """The summed loss, the hits and the targets of each sequence that has any."""
        return self._writer(self.schema).measure(sequences)

    def _with_languages(self, schema: Schema, what: str) -> Limits:
        """A translation model that snugfit did not train takes them from the table."""
        if not languages.codes_of(self.source.tokenizer):
            return self.limits
        read, written = languages.from_columns(self.source.tokenizer, (schema.text_columns, schema.label_columns))
        if not (read and written):
            raise SettingsError(
                f"{self.source.name} must be told its languages. Name the columns of {what} by their language codes, "
                "such as en and de."
            )
        return replace(self.limits, source_language=read, target_language=written)

    def _for_conversations(self) -> Schema:
        if not self.schema.spec.takes_conversations and (self.schema.text_columns or self.schema.task == "seq2seq"):
            raise SettingsError(f"This is a {self.schema.task} model, which takes no conversation. Give it texts.")
        return replace(self.schema, task="chat", prompt=None)

    def _problem(self, schema: Schema) -> LanguageProblem:
        problem = problem_class(schema)(self.source, schema, self.limits)
        problem.cuts_prompts = not self.is_served
        return problem

    def _writer(self, schema: Schema) -> TextGenerator:
        usual = _NEW_TOKENS_OF_AN_ANSWER if schema.kind == "squad" else _USUAL_NEW_TOKENS
        problem = self._problem(schema)
        if not self.schema.text_columns:
            problem.steer(self.vocabulary.model)
        kind = _EXPORTED.get(type(self.vocabulary.model)) or _generator_class(self.room)
        writer = kind(problem, self.vocabulary, self.room.memory, self.room.running, self.most or usual)
        return replace(writer, extras=self.extras)

    def _predict(
        self,
        schema: Schema,
        parts: Iterable[tuple[list[str], list[str]]],
        how: Generation | None,
        watch: Watch | None = None,
    ) -> Iterator[Prediction]:
        writer, rows, truncated = (
            replace(self._writer(schema), watch=watch, top_k=self.top_k, details=self.is_served),
            0,
            0,
        )
        for texts, places in parts:
            predictions, cut = writer.write(texts, places, how or Generation(), rows)
            rows, truncated = rows + len(texts), truncated + cut
            yield from predictions
        report_cuts(self.limits, rows, truncated)


def _tuned(model: Model, head: Head, tokens: Tokens, room: InferenceBudget) -> tuple[Vocabulary, InferenceBudget]:
    """With the speed-ups that match the stock model on these tokens."""
    from snugfit.speedups.fixed import Fixed
    from snugfit.speedups.tuning import choose_vocabulary

    probe = probe_of(Sequences(tokens, tokens, tokens if head is Head.SEQ2SEQ else None))
    vocabulary = choose_vocabulary(model, head, probe, room.memory.target, room.execution.speedups, training=False)
    if room.memory.shapes:
        vocabulary = replace(vocabulary, network=Fixed.of(model, room.memory.device, room.memory.cost))
    memory = replace(room.memory.running(vocabulary.network), chunked=vocabulary.chunked)
    return vocabulary, replace(room, memory=memory)


def _generator_class(room: InferenceBudget) -> type[TextGenerator]:
    from snugfit.tasks.language.fixed_generator import FixedShapeGenerator

    return FixedShapeGenerator if room.memory.shapes else TextGenerator
