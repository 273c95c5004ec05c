"""A run that trains an embedding model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Arrays
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import SettingsError, plural
from snugfit.metrics.ranking import TOP
from snugfit.models.sentence_model import SentenceModel
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.tasks.search.encoders import BiEncoder
from snugfit.tasks.search.groups import ABSENT, Pool
from snugfit.tasks.search.losses import CoSent, GroupLoss, InBatchNegatives
from snugfit.tasks.search.models import Embedder, Pair, SearchModel
from snugfit.tasks.search.objective import GroupObjective
from snugfit.tasks.search.schema import CLASSES, RETRIEVAL, SCORES
from snugfit.tasks.search.task import SearchTask

log = logging.getLogger(__name__)
# For each pair of a query and a document in a step: its logit, its mask and their copies.
_BYTES_A_LOGIT = 40


class EmbeddingTask(SearchTask):
    """With scores, the sequences are each row's two texts. Otherwise they are the queries, then the corpus."""

    couples_rows = True
    encoder: BiEncoder

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self.published, self.width = SentenceModel.of(source), source.config.get_text_config().hidden_size
        settings = self._settings()
        self.encoder = BiEncoder(source.tokenizer, self.literals, int(settings.max_length or 0), settings)
        self.recipe = replace(recipe, max_length=settings.max_length)
        if recipe.matryoshka and recipe.matryoshka[0] > self.width:
            raise SettingsError(
                f"--matryoshka has {recipe.matryoshka[0]}, and {source.name} has {self.width} dimensions. Give sizes "
                "up to that."
            )
        self.shorter = tuple(size for size in recipe.matryoshka or () if size < self.width)
        if recipe.batch_size == 1 and not (self.kind == RETRIEVAL and self._has_negatives):
            raise SettingsError("An embedding model learns by comparing the rows of a batch. Raise --batch-size.")
        (self._lay_out_pairs if self.kind == SCORES else self._lay_out_queries)()
        if settings.query_prompt or settings.document_prompt:
            log.info(f"Prompts: {settings.query_prompt!r} for queries, {settings.document_prompt!r} for documents")

    @property
    def _has_negatives(self) -> bool:
        return bool(self.recipe.hard_negatives or self.splits.data.training.counts["negatives"])

    def _settings(self) -> SentenceModel:
        """Training is by cosine, so the saved model says to compare that way."""
        recipe, own = self.recipe, self.published
        given = {
            name: text for name in ("query_prompt", "document_prompt") if (text := getattr(recipe, name)) is not None
        }
        own = replace(own, max_length=own.length_for(self.source, recipe.max_length), by_dot_product=False, **given)
        if self.kind != RETRIEVAL and recipe.document_prompt is not None:
            raise SettingsError(
                "These texts are compared with their like, so all take --query-prompt. Leave out --document-prompt."
            )
        return own if self.kind == RETRIEVAL else own.symmetric()

    def sequences_of(self, texts: Sequence[str]) -> list[Pair]:
        return [(self.encoder.settings.prompted(text, not place),) for place, text in enumerate(texts)]

    def _lay_out_pairs(self) -> None:
        scan, self.scores = self.splits.data.training, self.training_scores()
        sequences = (one for part in scan.examples() for texts in part.texts for one in self.sequences_of(texts))
        pools = [Pool.of(np.arange(2 * scan.size).reshape(-1, 2))]
        self.lay_out(asdict(self.encoder.settings), sequences, np.arange(scan.size), pools)

    def _lay_out_queries(self) -> None:
        judgments, settings = self.judgments(), self.encoder.settings
        documents, positives = len(judgments.queries) + judgments.documents, np.flatnonzero(judgments.grades)
        owners = judgments.rows[positives]
        pools = [Pool.of(judgments.query_of[owners])]
        if self.kind == CLASSES:
            pools.append(self._classmates(documents))
        else:
            pools += [Pool.of(documents[positives]), self.given_negatives(documents, owners)]
        if count := self.recipe.hard_negatives:  # Until they are mined, other rows' positives stand in for the plan.
            pools.append(Pool.of(np.stack([np.roll(documents[positives], n + 1) for n in range(count)], 1)))
        queries = ((settings.prompted(text, True),) for text in judgments.queries.texts())
        corpus = ((settings.prompted(text, False),) for text in self.splits.data.training.corpus.texts())
        self.lay_out(asdict(settings), chain(queries, corpus), owners, pools)

    def _classmates(self, documents: Rows) -> Pool:
        """The other training rows of each row's class. A row that is alone in its class has only itself."""
        judgments, rows = self.judgments(), self.splits.train_rows
        assert judgments.classes is not None
        classes = judgments.classes[judgments.query_of]
        rows = rows[np.argsort(classes[rows], kind="stable")]
        _, firsts, sizes = np.unique(classes[rows], return_index=True, return_counts=True)
        starts, counts = np.zeros(len(classes), np.int64), np.ones(len(classes), np.int64)
        # Each class is listed twice over, so that the rows after any one of its rows are all the others.
        starts[rows], counts[rows] = np.arange(len(rows)) + firsts.repeat(sizes) + 1, (sizes - 1).clip(1).repeat(sizes)
        twice = np.concatenate([np.tile(own, 2) for own in np.split(documents[rows], firsts[1:])])
        return Pool(twice, starts, counts, 1)

    def _scored_texts(self) -> Iterator[Pair]:
        settings = self.encoder.settings
        return (
            one
            for text in self.texts_of("eval")
            for one in {(settings.prompted(text, side),) for side in (True, False)}
        )

    def read_model(self) -> tuple[Model, set[str]]:
        return self.source.load_as_it_is(self.head, self.storage)

    def group_loss(self) -> GroupLoss:
        sizes = (self.width, *self.shorter)
        return CoSent(self.scores, sizes) if self.kind == SCORES else InBatchNegatives(self.judgments(), sizes)

    def model_of(self, *parts: Any) -> Embedder:
        return replace(Embedder(*parts), sizes=self.shorter)

    def scoring_bytes(self) -> int:
        """Or the loss of a large batch, which is never held at the same time."""
        rows = min(self.recipe.batch_size or 0, len(self.train_rows))
        logits = rows * rows * (self.lengths.shape[1] - 1) * (1 + len(self.shorter) / 4)
        return max(super().scoring_bytes(), int(_BYTES_A_LOGIT * logits))

    def _watches_some_documents(self, rows: Rows) -> bool:
        scan = self.splits.data.evaluation or self.splits.data.training
        return self.kind == RETRIEVAL and bool(self.recipe.eval_cap) and 2 * (TOP + 1) * len(rows) < len(scan.corpus)

    def quick_evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation | None:
        """Among the judged documents, and those that the starting model ranked first for the queries."""

        def evaluate(step_runner: StepRunner) -> Result:
            search = self.search("eval", rows)
            nearest = self._precomputed["nearest"][
                self.search("eval", self.eval_rows).queries.searchsorted(search.queries)
            ]
            documents = np.union1d(nearest[nearest >= 0], search.judgments.judged(search.queries)[1])
            found = self._model(step_runner).rank(replace(search, documents=documents), None)
            return Result(found.scores(), found)

        return evaluate if self._watches_some_documents(rows) else None

    def read_tokens(self, evaluations: int) -> float:
        """The corpus is embedded before training, and again for the final validation and for the test."""
        sizes, watched = self.tokens.lengths, self.splits.watched_rows(self.recipe)
        if self.kind == SCORES:
            return float(
                2 * sizes.mean() * (self.scored_rows(evaluations) + len(self.eval_rows) + self.splits.test_size)
            )
        corpus = float(sizes[len(self.judgments().queries) :].sum())
        is_quick = self._watches_some_documents(watched)
        validations = 1 + evaluations * TOP * len(watched) / len(self.corpus) if is_quick else evaluations
        is_scored = bool(len(self.eval_rows) or self.splits.test_size or self.recipe.hard_negatives)
        return corpus * (is_scored + validations * bool(len(watched)) + bool(self.splits.test_size))

    def _starting_model(self, step_runner: StepRunner, splits: list[str]) -> SearchModel:
        """It is scored as it was published, and embeds each document once for all the splits."""
        model = self._model(step_runner)
        settings = replace(self.encoder.settings, by_dot_product=self.published.by_dot_product)
        model = replace(model, encoder=replace(self.encoder, settings=settings))
        scans = [self.scans[split] or self.splits.data.training for split in splits]
        scans += [self.splits.data.training] * bool(self.recipe.hard_negatives)
        if not scans or any(scan.schema.kind != RETRIEVAL for scan in scans):
            return model
        documents = np.unique(np.concatenate([self.corpus.places_of(scan.corpus.keys) for scan in scans]))
        return model.indexed(self.corpus, documents)

    def _mined(self, model: SearchModel) -> Arrays:
        if not self.recipe.hard_negatives:
            return {}
        assert isinstance(model, Embedder)
        search = self.search("training", self.splits.train_rows)
        mined = np.full((len(search.judgments.queries), self.recipe.hard_negatives), ABSENT)
        mined[search.queries] = model.mine(search, self.recipe.hard_negatives)
        found = int((mined != ABSENT).sum())
        log.info(f"Mined:   {plural(found, 'hard negative')} for {len(search.queries):,} queries")
        return {"mined": mined}

    def use_precomputed(self, arrays: Arrays, objective: Objective) -> None:
        super().use_precomputed(arrays, objective)
        if "mined" in arrays:
            assert isinstance(objective, GroupObjective)
            judgments = self.judgments()
            mined = arrays["mined"][judgments.query_of[self.owners]]
            sequences = np.where(mined == ABSENT, ABSENT, len(judgments.queries) + mined)
            objective.use_pools([*self.pools[:-1], Pool.of(sequences)])

    def save_beside(self, folder: Path) -> None:
        super().save_beside(folder)
        self.encoder.settings.write(folder, self.width)
