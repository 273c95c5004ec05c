"""A saved tagger, or a model that finds answers in passages."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from snugfit.config import Execution, Generation
from snugfit.data.examples import Examples, chunks, texts_of
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns, plain_texts
from snugfit.data.store.literals import TokenRules
from snugfit.data.table import Table, in_chunks, to_cell
from snugfit.distributed.process_group import ProcessGroup
from snugfit.inference.loading import InferenceBudget, load, refuse_writing, tuned_network
from snugfit.inference.predictor import Predictor
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.source import Head, ModelSource
from snugfit.tasks.spans.decoder import SpanDecoder
from snugfit.tasks.spans.entity_reader import untagged
from snugfit.tasks.spans.problem import Prediction
from snugfit.tasks.spans.schema import match_span_texts
from snugfit.tasks.spans.spec import problem_class

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpanPredictor(Predictor):
    """`is_own` says that snugfit trained the model."""

    source: ModelSource
    schema: Schema
    span_decoder: SpanDecoder
    room: InferenceBudget
    is_own: bool

    @classmethod
    def load(
        cls,
        source: ModelSource,
        stored: dict[str, Any],
        rules: TokenRules,
        execution: Execution,
        base: int | None,
        process_group: ProcessGroup,
    ) -> "SpanPredictor":
        schema = Schema.from_json(stored["schema"]) if stored else _schema_of(source)
        kind, head = problem_class(schema), Head(schema.spec.auto_class)
        max_length = stored.get("max_length") or source.max_length(None, kind.usual_length)
        problem = kind(
            source.tokenizer, schema.labels, max_length, stored.get("stride"), stored.get("fitted", {}), rules
        )
        model, room = load(source, head, stored, execution, base, process_group)
        network, room = tuned_network(source, model, head, room, max_length)
        return cls(
            source, schema, SpanDecoder(problem, model, network, room.memory.cost, room.running), room, bool(stored)
        )

    def serving(self, top_k: int | None = None) -> "SpanPredictor":
        problem = copy(self.span_decoder.problem)
        problem.candidates = top_k or 1
        return replace(self, span_decoder=replace(self.span_decoder, problem=problem))

    def predict_texts(self, inputs: Sequence[Any], how: Generation | None, watch: Any = None) -> Iterator[Prediction]:
        return self._predict(self._examples_of(inputs), how)

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        """Windows cover a text of any length, so only a question can be cut."""
        if self.schema.task == "tagging":
            return 0
        return sum(self.span_decoder.problem.encode(examples).cut for examples in self._examples_of(inputs))

    def _examples_of(self, inputs: Sequence[Any]) -> Iterator[Examples]:
        """For a tagger, an input is a text or a list of words."""
        pairs: list[tuple[tuple[str, ...], Any]]
        if self.schema.task == "tagging":
            pairs = [untagged(to_cell(given)) for given in inputs]
        else:
            pairs = [(texts, ()) for texts in plain_texts([*map(_as_pair, inputs)], self.schema)]
        return map(Examples.of, in_chunks(pairs, lambda pair: len(pair[0][-1])))

    def requests(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        names = match_span_texts(table, self.schema, text)
        if self.schema.task == "tagging":
            parts = (Examples.of([untagged(cells[names[0]]) for _, cells in rows]) for rows in chunks(table))
        else:
            parts = (Examples.of([(texts, ()) for texts in texts_of(rows, names)]) for rows in chunks(table))
        return self.schema, parts

    def predict_examples(
        self, schema: Schema, parts: Iterable[Examples], how: Generation | None = None
    ) -> Iterator[Prediction]:
        return self._predict(parts, how)

    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        refuse_writing(self.schema.task, how)
        problem, found = self.span_decoder.problem, self.span_decoder.examine(parts, keeps=keeps)
        if schema.task == "extractive-qa" and "threshold" not in problem.fitted and not found.judged[:, 2].all():
            if self.is_own:
                log.warning(f"{what} has unanswerable questions, and the model was trained to answer every one.")
            else:
                log.info(
                    "The model has no stored no-answer threshold, so it gives no answer when 'no answer' outscores "
                    "its best span."
                )
                problem = copy(problem)
                problem.fitted = {"threshold": 0.0}
        return problem.assess(found, what), problem.spelt(found) if keeps else None

    def _predict(self, parts: Iterable[Examples], how: Generation | None) -> Iterator[Prediction]:
        refuse_writing(self.schema.task, how)
        return self.span_decoder.predict(parts)


def _as_pair(given: Any) -> Any:
    """One text may hold both, as the prompt of a generative model its answers does."""
    match = isinstance(given, str) and re.fullmatch(r"(?s)question: (.*?) context: (.*)", given)
    return match.groups() if match else given


def _schema_of(source: ModelSource) -> Schema:
    """For a model that snugfit did not train."""
    schema, config = Schema("extractive-qa", ("question", "context"), (), ()), source.config
    if source.was_saved_as("QuestionAnswering"):
        return schema
    labels = tuple(str(config.id2label[place]) for place in range(config.num_labels))
    return replace(
        schema, task="tagging", text_columns=(), labels=labels, aliases={str(n): v for n, v in enumerate(labels)}
    )
