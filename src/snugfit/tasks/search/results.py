"""What a model found for some rows, as scores beside BM25's and as the rows that a report shows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snugfit import metrics
from snugfit.batching import Rows
from snugfit.errors import shortened
from snugfit.metrics import Array, Scorer, ranking
from snugfit.metrics.assessment import Answers, Assessment, Case, worst_rows
from snugfit.metrics.slices import slice_key
from snugfit.tasks.search.judgments import Search
from snugfit.tasks.search.searching import Ranking, by_keywords
from snugfit.tasks.search.spec import CORRELATIONS

_SHOWN_CHARACTERS, _CHANGES = 300, 10
# A pair is wrong if its place among the model's scores is further than this share of the rows from its true place.
_MISPLACED = 0.25


class SearchResult(ABC):
    @abstractmethod
    def scores(self) -> dict[str, float]:
        """With the loss, and no intervals."""

    @abstractmethod
    def assess(self) -> Assessment: ...

    @abstractmethod
    def answers(self) -> Answers: ...


@dataclass(frozen=True)
class ScoredPairs(SearchResult):
    """`found` times `scale` are logits. `by_keywords` are BM25's scores."""

    truth: Array
    found: Array
    by_keywords: Array
    scale: float

    def _scorer(self, found: Array) -> Scorer:
        every = metrics.regression(self.truth[:, None], found[:, None], ["score"])
        return lambda weights: _only(every(weights), CORRELATIONS)

    def scores(self) -> dict[str, float]:
        """The loss is CoSENT, over all the rows."""
        order = np.argsort(self.truth)
        truth, logits = self.truth[order], self.scale * self.found[order].astype(float)
        above = np.append(np.logaddexp.accumulate(-logits[::-1])[::-1], -np.inf)[truth.searchsorted(truth, "right")]
        loss = float(np.logaddexp.reduce(np.append(logits + above, 0)))
        return self._scorer(self.found)(np.ones(len(truth))) | {"loss": loss}

    def assess(self) -> Assessment:
        found = Assessment.of(self._scorer(self.found), self._scorer(self.by_keywords), len(self.truth))
        found.scores |= self.scores()
        truth, own = np.sort(self.truth), self.found.argsort().argsort()
        gaps = np.maximum(truth.searchsorted(self.truth) - own, own - truth.searchsorted(self.truth, "right") + 1)
        faults = gaps / len(truth) - _MISPLACED
        found.wrong = int((faults > 0).sum())
        found.cases = [{"row": row, "found": f"{self.found[row]:.3g}"} for row in worst_rows(faults)]
        return found

    def answers(self) -> Answers:
        return Answers(self.truth, self.found)


def _only(scores: dict[str, float], names: Iterable[str]) -> dict[str, float]:
    return {name: scores[name] for name in names}


@dataclass(frozen=True)
class RankedQueries(SearchResult):
    """`seen` has the keys of the documents that were positives in training, if they are known.

    `baseline` is BM25's ranking, if that is at hand.
    """

    search: Search
    found: Ranking
    scale: float
    seen: Array | None = None
    baseline: Ranking | None = None

    def _grades(self, found: Ranking) -> Array:
        return self.search.judgments.grades_of(self.search.queries[:, None], found.documents)

    @cached_property
    def _ideal(self) -> tuple[Array, Array]:
        return self.search.judgments.ideal(self.search.queries)

    def _values(self, found: Ranking) -> dict[str, Array]:
        return ranking.by_query(self._grades(found), *self._ideal)

    @cached_property
    def values(self) -> dict[str, Array]:
        return self._values(self.found)

    @cached_property
    def _baseline_values(self) -> dict[str, Array]:
        return self._values(self.baseline or by_keywords(self.search, self.search.barred()))

    @cached_property
    def ranks(self) -> Array:
        return ranking.first_ranks(self._grades(self.found))

    @cached_property
    def _scored(self) -> Rows:
        """A text that is alone in its class has nothing to find."""
        answerable = np.flatnonzero(self._ideal[1])
        return answerable if len(answerable) else np.arange(len(self.ranks))

    def _slices(self) -> dict[str, tuple[Rows, dict[str, Array]]]:
        found = {f"dimensions={size}": (self._scored, self._values(own)) for size, own in self.found.shortened.items()}
        if self.seen is not None and self.search.judgments.classes is None:
            queries, documents, grades = self.search.judgments.judged(self.search.queries)
            is_seen = np.isin(self.search.judgments.corpus.keys[documents], self.seen) & (grades > 0)
            has_seen = np.bincount(queries, is_seen, len(self.ranks)) > 0
            for name, marked in (("seen", has_seen), ("unseen", ~has_seen)):
                found |= {f"documents={name}": (np.flatnonzero(marked), self.values)} if marked.any() else {}
        return found

    def _loss(self) -> float:
        """Cross-entropy among the documents that were scored. A positive that is not one takes the lowest score."""
        logits, is_scored = self.scale * self.found.scores, np.isfinite(self.found.scores)
        logits, grades = logits[is_scored[:, 0]], self._grades(self.found)[is_scored[:, 0]]
        lowest = np.where(np.isfinite(logits), logits, np.inf).min(1)
        relevant = np.logaddexp.reduce(np.where(grades > 0, logits, -np.inf), 1)
        return float((np.logaddexp.reduce(logits, 1) - np.maximum(relevant, lowest)).sum() / max(1, len(logits)))

    def scores(self) -> dict[str, float]:
        return _means(self.values, self._scored)(np.ones(len(self._scored))) | {"loss": self._loss()}

    def slice_scores(self, *, intervals: bool) -> dict[str, float]:
        found: dict[str, float] = {}
        for name, (queries, values) in self._slices().items():
            own = self.summary(queries, values) if intervals else _means(values, queries)(np.ones(len(queries)))
            found |= {slice_key(name, key): value for key, value in own.items()}
        return found

    def summary(self, queries: Rows, values: dict[str, Array] | None = None) -> dict[str, float]:
        scorers = _means(values or self.values, queries), _means(self._baseline_values, queries)
        return {"rows": len(queries)} | metrics.summary(*scorers, len(queries))

    def assess(self) -> Assessment:
        scored = self._scored
        found = SearchAssessment.of(_means(self.values, scored), _means(self._baseline_values, scored), len(scored))
        assert isinstance(found, SearchAssessment)
        found.scores |= {"loss": self._loss()} | self.slice_scores(intervals=True)
        faults = (self.ranks > 1) * (self._ideal[1] > 0) * (self.ranks - self.values["ndcg@10"])
        found.wrong, found.result = int((faults > 0).sum()), self
        found.cases = [
            {"row": int(self.search.firsts[query]), "found": self._first_found(query)} for query in worst_rows(faults)
        ]
        return found

    def _first_found(self, query: int) -> str:
        documents = self.found.documents[query, :1]
        return shortened("".join(self.search.judgments.corpus.texts(documents[documents >= 0])), _SHOWN_CHARACTERS)

    def changes(self, before: Array) -> dict[str, Any]:
        """`before` has each query's nDCG and rank before training."""
        gains = self.values["ndcg@10"] - before[:, 0]

        def case(query: int) -> Case:
            text = next(self.search.judgments.queries.texts(self.search.queries[[query]]))
            ranks = {"before": int(before[query, 1]), "after": int(self.ranks[query]), "gain": float(gains[query])}
            return {"query": shortened(text, _SHOWN_CHARACTERS), "found": self._first_found(query), **ranks}

        sides = {"gained": gains.round(6), "lost": -gains.round(6)}
        return {
            name: {"count": int((own > 0).sum()), "cases": [*map(case, worst_rows(own, _CHANGES))]}
            for name, own in sides.items()
        }

    def answers(self) -> Answers:
        """Each query's positives, and its first documents. With classes, its class and theirs."""
        judgments, first = self.search.judgments, self.found.documents[:, : ranking.TOP]
        if judgments.classes is not None:
            of_documents = np.full(len(judgments.corpus), -1)
            of_documents[judgments.documents] = judgments.classes[judgments.query_of]
            return Answers(judgments.classes[self.search.queries], [of_documents[own[own >= 0]] for own in first])
        queries, documents, grades = judgments.judged(self.search.queries)
        positives = np.split(documents[grades > 0], queries[grades > 0].searchsorted(np.arange(1, len(first))))
        expected, found = ([[*judgments.corpus.texts(own[own >= 0])] for own in side] for side in (positives, first))
        return Answers(expected, found)


class SearchAssessment(Assessment):
    result: RankedQueries

    def scores_of(self, rows: Sequence[int]) -> dict[str, float]:
        """Their queries still search the whole corpus."""
        return self.result.summary(np.unique(self.result.search.query_of[list(rows)]))


def _means(values: dict[str, Array], queries: Rows) -> Scorer:
    return ranking.means({name: own[queries] for name, own in values.items()})
