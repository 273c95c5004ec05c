"""An embedding model or a reranker, run over texts. Training's evaluations, `evaluate` and `predict` all use this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.batching import Cost, Rows
from snugfit.data.checks.findings import warn
from snugfit.data.corpus import Corpus
from snugfit.data.examples import Examples
from snugfit.data.store import StoreWriter
from snugfit.data.store.cache import cached
from snugfit.data.table import in_chunks
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.errors import is_or_are, plural
from snugfit.inference.loading import Running
from snugfit.inference.runtimes import OnnxModel
from snugfit.metrics import Array
from snugfit.metrics.ranking import DEPTH, unit
from snugfit.models.source import Model
from snugfit.tasks.search.encoders import BiEncoder, SequenceEncoder
from snugfit.tasks.search.judgments import Search
from snugfit.tasks.search.objective import GroupObjective
from snugfit.tasks.search.results import RankedQueries, ScoredPairs
from snugfit.tasks.search.searching import Index, Ranking, by_keywords, keyword_scores
from snugfit.utils.messages import Counting

if TYPE_CHECKING:
    from snugfit.speedups.networks import Network

SCALE = 20.0
"""From a cosine to a logit, as in sentence-transformers."""
RERANKED = 20
"""How many of BM25's documents a reranker puts in order."""
# A document that comes this near to a positive's score, as a share of it, may well be relevant too.
_MARGIN = 0.05
Pair = tuple[str, ...]


@dataclass(frozen=True)
class SearchModel(ABC):
    """`read` counts the sequences that it has run, as `all` and `truncated`."""

    encoder: SequenceEncoder
    model: Model
    network: Network
    cost: Cost
    running: Running
    read: Counter[str] = field(default_factory=Counter, kw_only=True)
    scale: ClassVar[float]

    def outputs(self, rows: Iterable[Pair]) -> Iterator[Array]:
        """A block at a time."""
        counting = Counting("Read")
        for chunk in in_chunks(rows, lambda row: sum(map(len, row))):
            tokens, truncated = self.encoder.tokenize(chunk)
            self.read.update(all=len(chunk), truncated=truncated)
            yield self._run(GroupObjective(self.model, self.network, self.cost, self.encoder, tokens))
            counting.add(len(chunk))

    def _run(self, objective: GroupObjective) -> Array:
        def work(rows: Rows, microbatch: MicrobatchConfig) -> Array:
            tokens = objective.tokens.take(rows)
            if isinstance(self.model, OnnxModel):
                return self.encoder.exported_outputs(self.model, tokens)
            return self.encoder.outputs(self.network, tokens, None, False).cpu().numpy()

        with self.running(objective, self.cost.of_longest(objective.lengths), False) as step_runner:
            return np.array(step_runner.each(objective.lengths, self.cost, work))

    @abstractmethod
    def scores(self, pairs: Iterable[Pair]) -> Iterator[Array]:
        """Of a query and a document each: a similarity, or a logit."""

    @abstractmethod
    def rank(self, search: Search, seen: Array | None) -> RankedQueries: ...

    def indexed(self, corpus: Corpus, documents: Rows) -> SearchModel:
        """One that is ready for several searches among these documents."""
        return self

    def symmetric(self) -> SearchModel:
        """One for texts that are compared with their like."""
        return self

    def score_pairs(self, parts: Iterable[Examples]) -> ScoredPairs:
        truth: list[float] = []
        found: list[Array] = []

        def pairs() -> Iterator[Pair]:
            for part in parts:
                truth.extend(part.targets)
                found.extend(self.scores(part.texts))
                yield from part.texts

        baseline = keyword_scores(pairs())
        return ScoredPairs(np.array(truth, float), np.concatenate(found).astype(float), baseline, self.scale)


@dataclass(frozen=True)
class Embedder(SearchModel):
    """It is also scored with its embeddings cut to each of the `sizes`."""

    encoder: BiEncoder
    sizes: tuple[int, ...] = ()
    index: Index | None = None
    scale = SCALE

    @property
    def _by_cosine(self) -> bool:
        return self.encoder.settings.normalises or not self.encoder.settings.by_dot_product

    def embeddings(self, texts: Iterable[str], as_query: bool, dimensions: int | None = None) -> Iterator[Array]:
        settings = self.encoder.settings
        for block in self.outputs((settings.prompted(text, as_query),) for text in texts):
            yield unit(block[:, :dimensions]) if settings.normalises else block[:, :dimensions]

    def _stored(self, texts: Iterable[str], as_query: bool) -> Array:
        """On disk, if they are many."""

        def write(writer: StoreWriter) -> dict[str, Any]:
            for block in self.embeddings(texts, as_query):
                writer.append({"embeddings": block})
            return {}

        return cached(None, write)[0].arrays["embeddings"]

    def scores(self, pairs: Iterable[Pair]) -> Iterator[Array]:
        for chunk in in_chunks(pairs, lambda pair: sum(map(len, pair))):
            places = {query: place for place, query in enumerate(dict.fromkeys(query for query, _ in chunk))}
            queries = self._stored(places, True)[[places[query] for query, _ in chunk]]
            documents = self._stored((document for _, document in chunk), False)
            yield (unit(queries) * unit(documents) if self._by_cosine else queries * documents).sum(1)

    def indexed(self, corpus: Corpus, documents: Rows) -> Embedder:
        return replace(self, index=Index(documents, self._stored(corpus.texts(documents), False), self._by_cosine))

    def symmetric(self) -> Embedder:
        return replace(self, encoder=replace(self.encoder, settings=self.encoder.settings.symmetric()))

    def _index(self, search: Search) -> Index:
        index = self.index or self.indexed(search.judgments.corpus, search.documents).index
        assert index
        return index

    def rank(self, search: Search, seen: Array | None) -> RankedQueries:
        index, queries, barred = self._index(search), self._stored(search.texts(), True), search.barred()
        shortened = {size: index.nearest(search, queries, barred, dimensions=size) for size in self.sizes}
        found = replace(index.nearest(search, queries, barred), shortened=shortened)
        return RankedQueries(search, found, self.scale if self._by_cosine else 1, seen)

    def mine(self, search: Search, count: int) -> Rows:
        """Each query's nearest documents that it has no judgment of, and that stay a margin under its best positive."""
        index, queries = self._index(search), self._stored(search.texts(), True)
        places, documents, grades = search.judgments.judged(search.queries)
        best = np.full(len(queries), -np.inf)
        for part in np.array_split(np.flatnonzero(grades), 1 + len(grades) // 4096):
            scores = (index.compared(queries[places[part]]) * index.of(documents[part])).sum(1)
            np.maximum.at(best, places[part], scores)
        barred = search.barred(with_judged=True)
        return index.nearest(search, queries, barred, count, ceilings=best - _MARGIN * np.abs(best)).documents


@dataclass(frozen=True)
class Reranker(SearchModel):
    scale = 1.0

    def scores(self, pairs: Iterable[Pair]) -> Iterator[Array]:
        return (block[:, 0] for block in self.outputs(pairs))

    def rank(self, search: Search, seen: Array | None) -> RankedQueries:
        """A query that is given negatives ranks its own documents, unless there is a corpus. Any other takes BM25's."""
        candidates = own_candidates(search)
        first = by_keywords(search, search.barred(), candidates=candidates)
        depths = [DEPTH if place in candidates else RERANKED for place in range(len(search.queries))]
        is_scored = (first.documents >= 0) & (np.arange(DEPTH) < np.array(depths)[:, None])
        pairs = (
            (query, document)
            for query, documents, marked in zip(search.texts(), first.documents, is_scored, strict=True)
            for document in search.judgments.corpus.texts(documents[marked])
        )
        scores = np.full(is_scored.shape, -np.inf)
        scores[is_scored] = np.concatenate([np.empty(0), *self.scores(pairs)])
        order = np.argsort(-scores, axis=1, kind="stable")
        found = Ranking(np.take_along_axis(first.documents, order, 1), np.take_along_axis(scores, order, 1))
        return RankedQueries(search, found, self.scale, seen, first)


def own_candidates(search: Search) -> dict[int, Rows]:
    if search.judgments.has_own_corpus:
        return {}
    places, documents, grades = search.judgments.judged(search.queries)
    own = np.split(documents, places.searchsorted(np.arange(1, len(search.queries))))
    return {place: own[place] for place in np.unique(places[grades == 0]).tolist()}


def report_truncated_texts(truncated: int, texts: int, max_length: int, rows: int | None = None) -> None:
    """The finding counts so many `rows`."""
    if truncated:
        warn(
            "truncated",
            truncated if rows is None else rows,
            f"{truncated:,} of {plural(texts, 'text')} {is_or_are(truncated)} longer than {max_length} tokens and "
            f"{is_or_are(truncated)} truncated. To keep more, train with a higher --max-length or a long-context "
            "model, or split the documents.",
        )
