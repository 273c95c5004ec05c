"""A run that trains a reranker."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import StoreWriter
from snugfit.data.store.cache import cached
from snugfit.errors import DataError, SettingsError, plural
from snugfit.models.source import Model, ModelSource
from snugfit.tasks.labels.predictor import literals_for
from snugfit.tasks.search.encoders import PairEncoder
from snugfit.tasks.search.groups import ABSENT, Pool
from snugfit.tasks.search.losses import GroupLoss, Listwise, Pointwise
from snugfit.tasks.search.models import RERANKED, Pair, Reranker
from snugfit.tasks.search.schema import SCORES
from snugfit.tasks.search.searching import by_keywords
from snugfit.tasks.search.task import SearchTask

log = logging.getLogger(__name__)
_USUALLY_MINED = 4


class RerankingTask(SearchTask):
    """Its sequences are pairs: each row's own with scores, and otherwise the judged ones and then the mined ones."""

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self.literals = literals_for(source, self.rules)
        self.encoder = PairEncoder(source.tokenizer, self.literals, source.max_length(recipe.max_length))
        if self.kind == SCORES and recipe.loss == "listwise":
            raise SettingsError("--loss listwise needs queries with their positives, not scored pairs. Leave it out.")
        loss = recipe.loss or ("pointwise" if self.kind == SCORES else "listwise")
        self.recipe = replace(recipe, max_length=self.encoder.max_length, loss=loss)
        (self._lay_out_pairs if self.kind == SCORES else self._lay_out_queries)()

    def sequences_of(self, texts: Sequence[str]) -> list[Pair]:
        return [tuple(texts)]

    def _lay_out_pairs(self) -> None:
        scan, scores = self.splits.data.training, self.training_scores()
        low, high = min(0, scores.min()), max(1, scores.max())
        self.targets, rows = (scores - low) / (high - low), np.arange(scan.size)
        self.lay_out(None, (texts for part in scan.examples() for texts in part.texts), rows, [Pool.of(rows)])

    def _lay_out_queries(self) -> None:
        judgments, mined = self.judgments(), self._mine()
        positives, judged = np.flatnonzero(judgments.grades), np.arange(len(judgments.rows))
        owners, (askers, columns) = judgments.rows[positives], np.nonzero(mined != ABSENT)
        queries = np.append(judgments.query_of[judgments.rows], askers)
        documents = np.append(judgments.documents, mined[askers, columns])
        numbered = np.full(mined.shape, ABSENT)
        numbered[askers, columns] = len(judged) + np.arange(len(askers))
        pools = [Pool.of(positives), self.given_negatives(judged, owners)]
        pools += [Pool.of(numbered[judgments.query_of[owners]])] if len(askers) else []
        if not any(pool.width for pool in pools[1:]):
            raise DataError(
                "A reranker needs negatives, and there are none. Add a column of them, or give --hard-negatives 4 and "
                "rows with other documents."
            )
        if len(askers):
            log.info(f"Mined:   {plural(len(askers), 'hard negative')}, by BM25")
        self.targets = np.ones(len(owners))
        pairs = zip(judgments.queries.texts(queries), self.corpus.texts(documents), strict=True)
        self.lay_out(self.recipe.hard_negatives, pairs, owners, pools)

    def _mine(self) -> Rows:
        """A reranker cannot search, so its negatives are what the first stage that it is scored with would give it."""
        judgments, count = self.judgments(), self.recipe.hard_negatives
        mined = np.full((len(judgments.queries), _USUALLY_MINED if count is None else count), ABSENT)
        having = judgments.query_of[judgments.rows[judgments.grades == 0]] if count is None else []
        if not (mined.size and len(rows := np.flatnonzero(~np.isin(judgments.query_of, having)))):
            return mined
        search = self.search("training", rows)

        def make(writer: StoreWriter) -> dict[str, Any]:
            writer.append({"mined": by_keywords(search, search.barred(with_judged=True), mined.shape[1]).documents})
            return {}

        mined[search.queries] = cached(["BM25", self.splits.fingerprints, count], make)[0].arrays["mined"]
        return mined

    def _scored_texts(self) -> Iterator[Pair]:
        """Beside an empty text, each keeps at least the tokens that it keeps in any pair."""
        return ((text, "") for text in chain(self.texts_of("training"), self.texts_of("eval")))

    def read_model(self) -> tuple[Model, set[str]]:
        known = self.source.outline.labels
        return self.source.load_classifier(known if len(known) == 1 else ["score"], None, self.storage)[:2]

    def group_loss(self) -> GroupLoss:
        return Listwise() if self.recipe.loss == "listwise" else Pointwise(self.targets)

    def model_of(self, *parts: Any) -> Reranker:
        return Reranker(*parts)

    def read_tokens(self, evaluations: int) -> float:
        rows = self.scored_rows(evaluations) + len(self.eval_rows) + self.splits.test_size
        if self.kind == SCORES:
            return float(rows * self.tokens.lengths.mean())
        judgments = self.judgments()
        is_listed = not (judgments.has_own_corpus or judgments.grades.all())
        pairs = len(judgments.rows) / len(judgments.query_of) if is_listed else min(RERANKED, len(self.corpus))
        return float(rows * pairs * self.tokens.lengths.mean())
