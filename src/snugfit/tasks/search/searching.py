"""The best documents for each query, by embeddings or by BM25. A block of the corpus is in memory at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.hashes import normalised
from snugfit.data.store import Array, gather, release
from snugfit.data.words import KEYWORD
from snugfit.metrics.ranking import DEPTH, unit
from snugfit.tasks.search.judgments import Search

_QUERIES, _DOCUMENTS, _SCORES = 512, 2048, 2**20
# BM25 counts words within a shard, as search engines do. A shard has from this many characters to twice as many.
_SHARD_CHARACTERS = 2**23
# The pairs of a shard are each scored against all its documents.
_SHARD_PAIRS = 4096


@dataclass(frozen=True)
class Ranking:
    """Each query's documents and their scores, best first. Where there are no more, the document is -1.

    `shortened` has the same for embeddings of fewer dimensions.
    """

    documents: Rows
    scores: Array
    shortened: dict[int, "Ranking"] = field(default_factory=dict)


class _Best:
    """A tie goes by the documents' hashes, since the corpus has the judged ones first."""

    def __init__(self, search: Search, depth: int, barred: tuple[Rows, Rows]) -> None:
        self.keys, order = search.judgments.corpus.keys, np.argsort(barred[0], kind="stable")
        self.barred = barred[0][order], barred[1][order]
        self.documents = np.full((len(search.queries), depth), -1)
        self.scores = np.full(self.documents.shape, -np.inf)

    def add(self, first: int, documents: Rows, scores: Array) -> None:
        """`scores` has a row for each query from the `first`, and a column for each document. Those are in order."""
        own, scores = slice(first, first + len(scores)), scores + self.keys[documents] * (1e-9 / 2**63)
        queries, barred = (part[slice(*self.barred[0].searchsorted([own.start, own.stop]))] for part in self.barred)
        columns = documents.searchsorted(barred) % len(documents)
        is_here = documents[columns] == barred
        scores[queries[is_here] - first, columns[is_here]] = -np.inf
        scores, depth = np.hstack([self.scores[own], scores]), self.scores.shape[1]
        best = np.argpartition(-scores, depth - 1, axis=1)[:, :depth]
        known = np.take_along_axis(self.documents[own], best % depth, 1)
        self.documents[own] = np.where(best < depth, known, documents[(best - depth).clip(0)])
        self.scores[own] = np.take_along_axis(scores, best, 1)

    def ranking(self) -> Ranking:
        order = np.argsort(-self.scores, axis=1, kind="stable")
        documents, scores = (np.take_along_axis(part, order, 1) for part in (self.documents, self.scores))
        return Ranking(np.where(np.isfinite(scores), documents, -1), scores)


@dataclass(frozen=True)
class Index:
    """The `embeddings` of these `documents`, which are in order."""

    documents: Rows
    embeddings: Array
    by_cosine: bool

    def of(self, documents: Rows, dimensions: int | None = None) -> Array:
        return self.compared(gather(self.embeddings, self.documents.searchsorted(documents)), dimensions)

    def compared(self, embeddings: Array, dimensions: int | None = None) -> Array:
        """In the form whose dot product is the similarity."""
        return unit(embeddings[:, :dimensions]) if self.by_cosine else embeddings[:, :dimensions]

    def nearest(
        self, search: Search, queries: Array, barred: tuple[Rows, Rows], depth: int = DEPTH,
        dimensions: int | None = None, ceilings: Array | None = None,
    ) -> Ranking:  # fmt: skip
        """`queries` are embeddings. A query finds no document that scores above its ceiling."""
        best = _Best(search, depth, barred)
        for start in range(0, len(search.documents), _DOCUMENTS):
            documents = search.documents[start : start + _DOCUMENTS]
            block = self.of(documents, dimensions)
            for first in range(0, len(queries), _QUERIES):
                scores = self.compared(queries[first : first + _QUERIES], dimensions) @ block.T
                if ceilings is not None:
                    scores[scores > ceilings[first : first + _QUERIES, None]] = -np.inf
                best.add(first, documents, scores)
                release(queries)
        return best.ranking()


def by_keywords(
    search: Search, barred: tuple[Rows, Rows], depth: int = DEPTH, candidates: dict[int, Rows] | None = None
) -> Ranking:
    """BM25. A query that has `candidates`, by its place, ranks only those."""
    best, start = _Best(search, depth, barred), 0
    for texts in _shards(search.judgments.corpus.texts(search.documents), _SHARD_CHARACTERS, len):
        index, documents = _Bm25(texts), search.documents[start : start + len(texts)]
        block, start = [], start + len(texts)
        for place, query in enumerate(search.texts()):
            block.append(index.scores(query))
            if candidates and place in candidates:
                block[-1] = np.where(np.isin(documents, candidates[place]), block[-1], -np.inf)
            if len(block) * len(texts) >= _SCORES or place + 1 == len(search.queries):
                best.add(place + 1 - len(block), documents, np.array(block))
                block = []
    return best.ranking()


def keyword_scores(pairs: Iterable[Sequence[str]]) -> Array:
    """BM25 of each first text as a query for the second."""
    found = []
    for shard in _shards(pairs, _SHARD_PAIRS, lambda pair: 1):
        index = _Bm25([second for _, second in shard])
        found += [index.scores(first)[place] for place, (first, _) in enumerate(shard)]
    return np.array(found, float)


def _shards(items: Iterable[Any], size: int, size_of: Callable[[Any], int]) -> Iterator[list[Any]]:
    """The last is never small, unless it is the only one."""
    full: list[Any] = []
    filling, filled = [], 0
    for item in items:
        filling.append(item)
        if (filled := filled + size_of(item)) >= size:
            yield from filter(None, [full])
            full, filling, filled = filling, [], 0
    yield from filter(None, [full + filling])


class _Bm25:
    """With bm25s's own parameters and English stop words, and no stemming."""

    def __init__(self, texts: Sequence[str]) -> None:
        import bm25s

        self.size, self.index = len(texts), bm25s.BM25()
        words = bm25s.tokenize([*map(normalised, texts)], token_pattern=KEYWORD.pattern, show_progress=False)
        self.known = set(words.vocab) - {""}
        if self.known:
            self.index.index(words, show_progress=False)

    def scores(self, query: str) -> Array:
        words = [word for word in KEYWORD.findall(normalised(query)) if word in self.known]
        return self.index.get_scores(words) if words else np.zeros(self.size, np.float32)
