"""Which documents answer which queries, by their places in a corpus."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.corpus import Corpus, CorpusWriter, document_keys
from snugfit.data.examples import Examples
from snugfit.data.schema import Schema
from snugfit.data.store import Array, StoreWriter
from snugfit.data.store.cache import cached
from snugfit.metrics.ranking import TOP
from snugfit.tasks.search.schema import CLASSES


@dataclass(frozen=True)
class Judgments:
    """`query_of` has each row's query. `rows`, `documents` and `grades` have an entry for each judgment, in the order
    of the rows. A negative's grade is 0. With classes, a row judges its own text, and `classes` has each query's.

    `has_own_corpus` says that the table gives a corpus beside its rows.
    """

    queries: Corpus
    corpus: Corpus
    query_of: Rows
    rows: Rows
    documents: Rows
    grades: Array
    classes: Rows | None
    has_own_corpus: bool

    @classmethod
    def read(
        cls, schema: Schema, parts: Iterable[Examples], corpus: Corpus | None = None, has_own_corpus: bool = False
    ) -> "Judgments":
        """Without a `corpus`, one is made of the documents in these parts."""

        def write(writer: StoreWriter) -> dict[str, Any]:
            queries, documents, count, is_given = CorpusWriter(writer, "queries"), CorpusWriter(writer), 0, False
            for part in parts:
                if is_given := part.are_documents:
                    documents.add(text for (text,) in part.texts)
                    continue
                texts, judged = [text for (text,) in part.texts], [*schema.spec.documents(schema, part)]
                queries.add(texts)
                documents.add(judged if corpus is None else ())
                writer.append({"asked": document_keys(texts), "judged": document_keys(judged)})
                writer.append(_grades(schema, part, count))
                count += len(texts)
            return {"is_given": is_given}

        stored = cached(None, write)[0]
        arrays, queries = stored.arrays, Corpus(stored.arrays, "queries")
        corpus, query_of, classes = corpus or Corpus(arrays), queries.places_of(arrays["asked"]), None
        if schema.kind == CLASSES:
            classes = np.empty(len(queries), np.int64)
            classes[query_of] = np.unique(arrays["classes"], return_inverse=True)[1]
        judged = arrays["rows"], corpus.places_of(arrays["judged"]), arrays["grades"]
        return cls(queries, corpus, query_of, *judged, classes, has_own_corpus or stored.facts["is_given"])

    def _topics(self, queries: Rows) -> Rows:
        """Queries of one topic have the same positives."""
        return queries if self.classes is None else self.classes[queries]

    @cached_property
    def _positives(self) -> tuple[Array, Array]:
        """Each pair of a topic and a document as one number, in order, and its highest grade."""
        order = np.argsort(-self.grades, kind="stable")[: np.count_nonzero(self.grades)]
        pairs = self._topics(self.query_of[self.rows[order]]) * len(self.corpus) + self.documents[order]
        pairs, firsts = np.unique(pairs, return_index=True)
        return pairs, self.grades[order[firsts]]

    def grades_of(self, queries: Rows, documents: Rows) -> Array:
        """The two are broadcast. The document -1 has the grade 0."""
        pairs, grades = self._positives
        wanted = self._topics(queries) * len(self.corpus) + documents
        places = pairs.searchsorted(wanted) % len(pairs)
        return np.where((pairs[places] == wanted) & (documents >= 0), grades[places], 0)

    def ideal(self, queries: Rows) -> tuple[Array, Array]:
        """Each query's `TOP` highest grades, and how many documents are relevant to it, not counting itself."""
        pairs, grades = self._positives
        topics = pairs // len(self.corpus)
        starts, ends = (topics.searchsorted(self._topics(queries), side) for side in ("left", "right"))
        counts, ranked = ends - starts - (self.classes is not None), grades[np.lexsort((-grades, topics))]
        return ranked[(starts[:, None] + np.arange(TOP)) % len(ranked)] * (np.arange(TOP) < counts[:, None]), counts

    @cached_property
    def selves(self) -> Rows:
        """Each query's own text in the corpus, which is no answer to it unless a row says so; or else -1."""
        places = self.corpus.places_of(self.queries.keys)
        is_judged = self.grades_of(np.arange(len(places)), places) > 0
        return np.where(is_judged & (self.classes is None), -1, places)

    def judged(self, queries: Rows) -> tuple[Rows, Rows, Array]:
        """For each judgment of these queries: its query's place among them, its document and its grade."""
        places = np.full(len(self.queries), -1)
        places[queries] = np.arange(len(queries))
        found = places[self.query_of[self.rows]]
        kept = np.flatnonzero(found >= 0)
        kept = kept[np.argsort(found[kept], kind="stable")]
        return found[kept], self.documents[kept], self.grades[kept]

    def search(self, rows: Rows | None = None, documents: Rows | None = None) -> "Search":
        """For these rows' queries, among these documents. By default, all."""
        asked = self.query_of if rows is None else self.query_of[rows]
        queries, firsts, places = np.unique(asked, return_index=True, return_inverse=True)
        return Search(self, queries, firsts, places, np.arange(len(self.corpus)) if documents is None else documents)


@dataclass(frozen=True)
class Search:
    """Each query counts once, however many rows it has. `firsts` has its first row, and `query_of` each row's query.

    `documents` are in order.
    """

    judgments: Judgments
    queries: Rows
    firsts: Rows
    query_of: Rows
    documents: Rows

    def texts(self) -> Iterator[str]:
        return self.judgments.queries.texts(self.queries)

    def barred(self, *, with_judged: bool = False) -> tuple[Rows, Rows]:
        """The pairs of a query's place and a document that it must not find."""
        places, selves = np.arange(len(self.queries)), self.judgments.selves[self.queries]
        judged = self.judgments.judged(self.queries) if with_judged else (places[:0], selves[:0])
        return np.append(places[selves >= 0], judged[0]), np.append(selves[selves >= 0], judged[1])


def _grades(schema: Schema, part: Examples, first: int) -> dict[str, Array]:
    rows = first + np.arange(len(part.texts))
    if schema.kind == CLASSES:
        return {"rows": rows, "grades": np.ones(len(rows)), "classes": document_keys(part.targets)}
    grades = [[*own, *[0.0] * len(negatives)] for _, negatives, own in part.targets]
    return {"rows": rows.repeat([*map(len, grades)]), "grades": np.concatenate(grades, dtype=float)}
