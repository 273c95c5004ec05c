"""A saved embedding model or reranker."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from snugfit.config import Execution, Generation, values
from snugfit.config.settings import parsed
from snugfit.data.examples import Examples, chunks, texts_of
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns, plain_texts
from snugfit.data.store.literals import TokenRules
from snugfit.data.table import Row, Table
from snugfit.distributed.process_group import ProcessGroup
from snugfit.errors import SettingsError
from snugfit.inference.loading import InferenceBudget, load, refuse_writing, tuned_network
from snugfit.inference.predictor import Predictor
from snugfit.metrics import Array
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.sentence_model import SentenceModel
from snugfit.models.source import Head, ModelSource
from snugfit.tasks.labels.predictor import LabelPredictor, literals_for
from snugfit.tasks.search import seen
from snugfit.tasks.search.encoders import BiEncoder, PairEncoder
from snugfit.tasks.search.judgments import Judgments
from snugfit.tasks.search.models import Embedder, Pair, Reranker, SearchModel, report_truncated_texts
from snugfit.tasks.search.reader import documents_in
from snugfit.tasks.search.results import SearchResult
from snugfit.tasks.search.schema import (
    CLASSES,
    EMBEDDING,
    RERANKING,
    RETRIEVAL,
    SCORES,
    columns_to_embed,
    columns_to_rank,
)

Prediction = dict[str, Any]
_PAIR = ("query", "document")


@dataclass(frozen=True)
class SearchPredictor(Predictor):
    """`schema` names what it predicts from, and `trained` the columns of its training data."""

    source: ModelSource
    schema: Schema
    trained: Schema
    search_model: SearchModel
    room: InferenceBudget
    counts_tokens: bool = False

    @abstractmethod
    def _sequences(self, texts: Pair) -> list[Pair]:
        """What the model reads of one input."""

    @abstractmethod
    def _predictions(self, model: Any, rows: Iterable[Pair]) -> Iterator[Prediction]: ...

    def match(self, table: Table, text: Columns, label: Columns) -> Schema:
        return self.schema.spec.match(table, self.trained, text, label, self.source.outline)

    def for_own_rows(self, table: Table) -> tuple[Predictor, Table, tuple[str, ...] | None]:
        """The score of a row's pair, or of its query with its first positive. With classes, a text's embedding."""
        columns = (*self.trained.text_columns, *self.trained.label_columns)[:2]
        if self.trained.kind == CLASSES:
            return self, table, columns[:1]

        def scan() -> Iterator[Row]:
            return ((n, cells | {columns[1]: documents_in(cells[columns[1]])[0]}) for n, cells in table.scan())

        return self.ranking(), replace(table, scan=scan) if self.trained.kind == RETRIEVAL else table, columns

    def serving(self, top_k: int | None = None) -> Self:
        return replace(self, counts_tokens=True)

    def _pairs(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        names = columns_to_rank(table, text)
        return self.schema, (Examples(texts_of(rows, names), np.empty(0)) for rows in chunks(table))

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        sequences = [one for texts in plain_texts(inputs, self.schema) for one in self._sequences(texts)]
        return self.search_model.encoder.tokenize(sequences)[1]

    def predict_texts(self, inputs: Sequence[Any], how: Generation | None, watch: Any = None) -> Iterator[Prediction]:
        rows = plain_texts(inputs, self.schema)
        for texts, prediction in zip(rows, self._predict(rows, how), strict=True):
            if self.counts_tokens:
                prediction["tokens"] = len(self.search_model.encoder.tokenize(self._sequences(texts))[0].ids)
            yield prediction

    def predict_examples(
        self, schema: Schema, parts: Iterable[Examples], how: Generation | None = None
    ) -> Iterator[Prediction]:
        return self._predict(chain.from_iterable(part.texts for part in parts), how)

    def _predict(self, rows: Iterable[Pair], how: Generation | None) -> Iterator[Prediction]:
        refuse_writing(self.schema.task, how)
        model = replace(self.search_model, read=Counter())
        yield from self._predictions(model, rows)
        report_truncated_texts(model.read["truncated"], model.read["all"], model.encoder.max_length)

    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        refuse_writing(self.schema.task, how)
        model = replace(
            self.search_model if schema.kind == RETRIEVAL else self.search_model.symmetric(), read=Counter()
        )
        found: SearchResult
        if schema.kind == SCORES:
            found = model.score_pairs(parts)
        else:
            found = model.rank(Judgments.read(schema, parts).search(), seen.read(self.source))
        report_truncated_texts(model.read["truncated"], model.read["all"], model.encoder.max_length)
        return found.assess(), found.answers() if keeps else None

    def files_beside(self) -> Callable[[Path], None]:
        keys = seen.read(self.source)
        return lambda folder: seen.write(folder, keys)


@dataclass(frozen=True)
class EmbeddingPredictor(SearchPredictor):
    """If it `ranks`, its inputs are pairs."""

    search_model: Embedder
    as_query: bool = False
    dimensions: int | None = None
    ranks: bool = False

    @classmethod
    def load(
        cls, source: ModelSource, stored: dict[str, Any], rules: TokenRules, execution: Execution,
        base: int | None, process_group: ProcessGroup,
    ) -> "EmbeddingPredictor":  # fmt: skip
        trained = Schema.from_json(stored["schema"]) if stored else Schema(EMBEDDING, (), (), ())
        settings = SentenceModel.of(source)
        settings = replace(settings, max_length=(length := settings.length_for(source)))
        model, room = load(source, Head.STATES, stored, execution, base, process_group)
        network, room = tuned_network(source, model, Head.STATES, room, length)
        encoder = BiEncoder(source.tokenizer, rules.literals(source.tokenizer), length, settings)
        width = source.config.get_text_config().hidden_size
        sizes = tuple(size for size in stored.get("sizes") or () if size < width)
        embedder = Embedder(encoder, model, network, room.memory.cost, room.running, sizes)
        return cls(source, replace(trained, text_columns=("text",)), trained, embedder, room)

    @property
    def _width(self) -> int:
        return self.source.config.get_text_config().hidden_size

    def embedding(self, as_query: bool = False, dimensions: int | None = None) -> Predictor:
        dimensions = parsed("dimensions", values.whole(1), dimensions)
        if dimensions and dimensions > self._width:
            raise SettingsError(f"The model has {self._width} dimensions, not {dimensions:,}. Lower --dimensions.")
        return replace(self, as_query=as_query, dimensions=dimensions)

    def ranking(self) -> Predictor:
        return replace(self, schema=replace(self.schema, text_columns=_PAIR), ranks=True)

    def requests(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        if self.ranks:
            return self._pairs(table, text)
        names = columns_to_embed(table, text)
        joined = ([(" ".join(filter(None, texts)),) for texts in texts_of(rows, names)] for rows in chunks(table))
        return self.schema, (Examples([*texts], np.empty(0)) for texts in joined)

    def _sequences(self, texts: Pair) -> list[Pair]:
        sides = (True, False) if self.ranks else (self.as_query,)
        return [(self.search_model.encoder.settings.prompted(*one),) for one in zip(texts, sides, strict=True)]

    def _predictions(self, model: Embedder, rows: Iterable[Pair]) -> Iterator[Prediction]:
        if self.ranks:
            return _scores(model.scores(rows))
        blocks = model.embeddings((texts[0] for texts in rows), self.as_query, self.dimensions)
        return ({"embedding": vector.tolist()} for block in blocks for vector in block)

    def files_beside(self) -> Callable[[Path], None]:
        others, settings, width = super().files_beside(), self.search_model.encoder.settings, self._width

        def write(folder: Path) -> None:
            others(folder)
            settings.write(folder, width)

        return write


@dataclass(frozen=True)
class RerankingPredictor(SearchPredictor):
    @classmethod
    def load(
        cls, source: ModelSource, stored: dict[str, Any], rules: TokenRules, execution: Execution,
        base: int | None, process_group: ProcessGroup,
    ) -> "RerankingPredictor":  # fmt: skip
        trained, length = Schema.from_json(stored["schema"]), stored["max_length"]
        model, room = load(source, Head.LABELS, stored, execution, base, process_group)
        network, room = tuned_network(source, model, Head.LABELS, room, length)
        encoder = PairEncoder(source.tokenizer, literals_for(source, rules), length)
        reranker = Reranker(encoder, model, network, room.memory.cost, room.running)
        return cls(source, replace(trained, text_columns=_PAIR), trained, reranker, room)

    @classmethod
    def of(cls, other: LabelPredictor) -> "RerankingPredictor":
        """For a cross-encoder that snugfit did not train, which opens as a regressor."""
        encoder, trained = (
            PairEncoder(other.source.tokenizer, other.literals, other.max_length),
            Schema(RERANKING, (), (), ()),
        )
        reranker = Reranker(encoder, other.model, other.network, other.room.memory.cost, other.room.running)
        return cls(other.source, replace(trained, text_columns=_PAIR), trained, reranker, other.room)

    def ranking(self) -> Predictor:
        return self

    def requests(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        return self._pairs(table, text)

    def _sequences(self, texts: Pair) -> list[Pair]:
        return [texts]

    def _predictions(self, model: Reranker, rows: Iterable[Pair]) -> Iterator[Prediction]:
        """As in CrossEncoder, a score is the sigmoid of the logit, unless the config names no activation."""
        config = self.source.config
        named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        is_logit = str(named or getattr(config, "sbert_ce_default_activation_function", "")).endswith("Identity")
        return _scores(block if is_logit else np.exp(-np.logaddexp(0, -block)) for block in model.scores(rows))


def _scores(blocks: Iterable[Array]) -> Iterator[Prediction]:
    return ({"score": score} for block in blocks for score in block.tolist())
