"""What training an embedding model and training a reranker share."""

import json
import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.corpus import Corpus, CorpusWriter
from snugfit.data.examples import Examples
from snugfit.data.scan import Scan
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Array, Arrays, StoreWriter
from snugfit.data.store.cache import cached
from snugfit.data.store.tokens import Tokens
from snugfit.data.table import in_chunks
from snugfit.engine.loop import Evaluation, Result
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import DataError, SettingsError
from snugfit.metrics import ranking
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.source import Model, ModelSource
from snugfit.planning.memory import ModelMemory
from snugfit.planning.planner import MemoryPlan
from snugfit.speedups.networks import Packed
from snugfit.speedups.slicing import SlicedEmbedding
from snugfit.tasks.preview import Preview, marked
from snugfit.tasks.search import seen
from snugfit.tasks.search.encoders import SequenceEncoder
from snugfit.tasks.search.groups import Pool, draw, lengths_of
from snugfit.tasks.search.judgments import Judgments, Search
from snugfit.tasks.search.losses import GroupLoss
from snugfit.tasks.search.models import Pair, SearchModel, report_truncated_texts
from snugfit.tasks.search.objective import GroupObjective
from snugfit.tasks.search.results import RankedQueries, SearchAssessment, SearchResult
from snugfit.tasks.search.schema import RETRIEVAL, SCORES
from snugfit.tasks.search.spec import CORRELATIONS
from snugfit.tasks.task import Scores, Task
from snugfit.utils.messages import Counting

log = logging.getLogger(__name__)
MOST_GIVEN = 7
"""The negatives of a row that one step takes."""
_SEARCH_BYTES, _BYTES_A_QUERY = 64 * 2**20, 6000


class SearchTask(Task):
    """Its objective's rows are the positives, or the scored pairs.

    `corpus` has the documents of every file, with the training file's first.
    """

    has_programs = False
    encoder: SequenceEncoder
    pools: list[Pool]
    _precomputed: Arrays

    def __init__(self, splits: DatasetSplits, source: ModelSource, recipe: Recipe) -> None:
        super().__init__(splits, source, recipe)
        self.kind, self.literals, data = splits.schema.kind, self.rules.literals(source.tokenizer), splits.data
        self.metric_names = (*(CORRELATIONS if self.kind == SCORES else ranking.NAMES), "loss")
        self.scans = {"training": data.training, "eval": data.evaluation, "test": data.test}
        if recipe.hard_negatives and self.kind != RETRIEVAL:
            raise SettingsError("--hard-negatives needs queries with their positives, not labels. Leave it out.")
        if data.evaluation and data.evaluation.schema.kind != self.kind:
            raise DataError(
                f"{data.evaluation.origin.name} does not have the form of the training data. Give it the same columns, "
                "or give it as --test."
            )
        self._judgments: dict[str, Judgments] = {}

    # The data.

    @cached_property
    def corpus(self) -> Corpus:
        def write(writer: StoreWriter) -> dict[str, Any]:
            documents = CorpusWriter(writer)
            for scan in self._searched():
                documents.add(scan.corpus.texts())
            return {}

        scans = [*self._searched()]
        return scans[0].corpus if len(scans) == 1 else Corpus(cached(None, write)[0].arrays)

    def _searched(self) -> Iterator[Scan]:
        return (scan for scan in self.scans.values() if scan and scan.schema.kind != SCORES)

    def judgments(self, split: str = "training") -> Judgments:
        if split not in self._judgments:
            scan = self.scans[split]
            assert scan
            self._judgments[split] = Judgments.read(
                scan.schema, scan.examples(), self.corpus, "corpus" in scan.fingerprint
            )
        return self._judgments[split]

    def search(self, split: str, rows: Rows | None = None) -> Search:
        """Validation rows that were held out search the training file's corpus."""
        if split == "eval" and rows is not None:
            size = self.splits.data.training.size
            split, rows = ("eval", rows - size) if rows[0] >= size else ("training", rows)
        scan = self.scans[split]
        assert scan
        return self.judgments(split).search(rows, np.sort(self.corpus.places_of(scan.corpus.keys)))

    def given_negatives(self, sequences: Rows, owners: Rows) -> Pool:
        """`sequences` has one for each judgment. A negative that another row gives as a positive is not taken."""
        judgments = self.judgments()
        kept = np.flatnonzero(judgments.grades_of(judgments.query_of[judgments.rows], judgments.documents) == 0)
        starts, ends = (judgments.rows[kept].searchsorted(owners, side) for side in ("left", "right"))
        if (most := int((ends - starts).max())) > MOST_GIVEN:
            log.info(f"Note: a row has up to {most:,} negatives. Each step takes {MOST_GIVEN} of them at random.")
        return Pool(sequences[kept], starts, ends - starts, min(most, MOST_GIVEN))

    def training_scores(self) -> Array:
        scores = np.concatenate([part.targets.astype(float) for part in self.splits.data.training.examples()])
        if not np.ptp(scores[self.splits.train_rows]):
            raise DataError(
                f"Every training pair has the score {scores[0]:g}, so none is better than another. Add pairs with "
                "other scores. If all are matches, remove the column."
            )
        return scores

    def lay_out(self, settings: object, sequences: Iterable[Pair], owners: Rows, pools: list[Pool]) -> None:
        """Tokenize the training file's `sequences`, which the `pools` number. They depend on `settings` alone."""

        def make(writer: StoreWriter) -> dict[str, Any]:
            counting, truncated, census = Counting("Tokenized"), 0, np.zeros(len(self.source.tokenizer), np.int64)
            for is_trained, rows in ((True, sequences), (False, self._scored_texts())):
                for chunk in in_chunks(rows, lambda row: sum(map(len, row))):
                    tokens, cut = self.encoder.tokenize(chunk)
                    census += np.bincount(tokens.ids, minlength=len(census))
                    if is_trained:
                        writer.append(tokens.to_arrays())
                        truncated += cut
                    counting.add(len(chunk))
            writer.append({"census": census})
            return {"truncated": truncated}

        stored = self._cached([self.encoder.max_length, settings], make)
        self.tokens, self._census = Tokens.from_arrays(stored.arrays), np.trim_zeros(stored.arrays["census"], "b")
        self.owners, self.pools = owners, pools
        self.lengths = lengths_of(draw(pools, np.arange(len(owners))), self.tokens.lengths)
        self.train_rows = np.flatnonzero(self._owned_by(self.splits.train_rows))
        cut_rows = len(np.unique(owners[self.lengths.max(1) == self.encoder.max_length]))
        report_truncated_texts(stored.facts["truncated"], len(self.tokens.lengths), self.encoder.max_length, cut_rows)

    @abstractmethod
    def _scored_texts(self) -> Iterator[Pair]:
        """Sequences that have every token which validation can meet, and which training's own may not."""

    def texts_of(self, split: str) -> Iterator[str]:
        """Those of its rows, and its documents."""
        if scan := self.scans[split]:
            yield from (text for part in scan.examples() for row in part.texts for text in row)
            yield from self.corpus.texts(self.corpus.places_of(scan.corpus.keys)) if self.kind != SCORES else ()

    def census(self) -> Array:
        return self._census

    def preview(self) -> Preview:
        return _SearchPreview(self)

    @abstractmethod
    def sequences_of(self, texts: Sequence[str]) -> list[Pair]:
        """For a query and a document, or for a text alone."""

    # Training.

    @abstractmethod
    def group_loss(self) -> GroupLoss: ...

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        network = self._network(model, memory)
        objective = GroupObjective(
            model, network, memory.cost, self.encoder, self.tokens, self.pools, self.group_loss()
        )
        return objective, ["packing"] * isinstance(network, Packed)

    def trial(self, objective: GroupObjective, rows: Rows, limits: Rows) -> Objective:
        tokens = self.tokens.take(objective.members[rows, 0], limits)
        return GroupObjective(objective.module, objective.network, objective.cost, self.encoder, tokens)

    # Scoring.

    @abstractmethod
    def model_of(self, *parts: Any) -> SearchModel:
        """From the fields that every `SearchModel` has."""

    def _model(self, step_runner: StepRunner) -> SearchModel:
        objective = step_runner.objective
        assert isinstance(objective, GroupObjective)
        running = lambda *_: nullcontext(step_runner)  # noqa: E731
        return self.model_of(self.encoder, objective.module, objective.network, objective.cost, running)

    @cached_property
    def _seen(self) -> Array | None:
        """Those of any run that this one starts from count too."""
        if self.kind != RETRIEVAL:
            return seen.read(self.source)
        judgments = self.judgments()
        trained = judgments.documents[(judgments.grades > 0) & np.isin(judgments.rows, self.splits.train_rows)]
        earlier = seen.read(self.source)
        return np.union1d(self.corpus.keys[trained], np.empty(0, np.int64) if earlier is None else earlier)

    def _result(self, model: SearchModel, split: str, rows: Rows | None) -> SearchResult:
        scan = self.scans[split] or self.splits.data.training
        model = model if scan.schema.kind == RETRIEVAL else model.symmetric()
        if scan.schema.kind == SCORES:
            return model.score_pairs(scan.examples() if rows is None else self.splits.examples(rows))
        return model.rank(self.search(split, rows), self._seen)

    def scoring_bytes(self) -> int:
        """The starting model reads the test file with its whole embedding table."""
        table = 4 * len(self.source.tokenizer) * self.source.config.get_text_config().hidden_size
        queries = max(len(self.eval_rows), self.splits.test_size)
        return _SEARCH_BYTES + _BYTES_A_QUERY * queries + table * bool(self.splits.test_size)

    def evaluation(self, memory: ModelMemory, memory_plan: MemoryPlan, rows: Rows) -> Evaluation:
        def evaluate(step_runner: StepRunner) -> Result:
            found = self._result(self._model(step_runner), "eval", rows)
            return Result(found.scores(), found)

        return evaluate

    def precompute(self, step_runner: StepRunner) -> Arrays:
        """A resume may bring another test file, so the embedding rows that are trained cannot depend on its tokens."""
        module: Any = step_runner.objective.module
        table = module.get_input_embeddings()
        with table.untrained() if isinstance(table, SlicedEmbedding) and self.splits.data.test else nullcontext():
            return self._before_training(step_runner)

    def _before_training(self, step_runner: StepRunner) -> Arrays:
        scored = {"eval": self.eval_rows} if len(self.eval_rows) else dict[str, Rows | None]()
        scored |= {"test": None} if self.splits.data.test else {}
        if scored:
            log.info("Scoring the model before training ...")
        model, arrays, before = self._starting_model(step_runner, [*scored]), dict[str, Array](), {}
        for split, rows in scored.items():
            found, key = self._result(model, split, rows), self.splits.scored[split]
            before[key] = found.scores()
            shown = ", ".join(f"{name} {value:.4f}" for name, value in before[key].items())
            log.info(f"{'Validation' if split == 'eval' else 'Test'} before training: {shown}")
            if isinstance(found, RankedQueries):
                before[key] |= found.slice_scores(intervals=False)
                arrays[key] = np.stack([found.values["ndcg@10"], found.ranks], 1)
                arrays |= {"nearest": found.found.documents[:, : ranking.TOP]} if split == "eval" else {}
        return arrays | self._mined(model) | {"scores": np.array(json.dumps(before))}

    def _starting_model(self, step_runner: StepRunner, splits: list[str]) -> SearchModel:
        return self._model(step_runner)

    def _mined(self, model: SearchModel) -> Arrays:
        return {}

    def use_precomputed(self, arrays: Arrays, objective: Objective) -> None:
        self._precomputed = arrays

    def scores_before(self, step_runner: StepRunner, memory: ModelMemory, memory_plan: MemoryPlan) -> dict[str, Scores]:
        return json.loads(self._precomputed["scores"].item())

    def assess(self, result: Result) -> Assessment:
        return result.outputs.assess()

    def compare_with_start(self, assessment: Assessment, split: str, precomputed: Arrays) -> None:
        before = precomputed.get(self.splits.scored[split])
        if isinstance(assessment, SearchAssessment) and before is not None:
            assessment.charts["changes"] = assessment.result.changes(before)

    def answers(self, result: Result, rows: Rows) -> Answers:
        return result.outputs.answers()

    # Saving.

    def save_beside(self, folder: Path) -> None:
        seen.write(folder, self._seen)

    def finish(self, model: Model) -> dict[str, Any]:
        model.float()
        self.source.tokenizer.model_max_length = self.encoder.max_length
        return {"max_length": self.encoder.max_length, "sizes": self.recipe.matryoshka} | asdict(self.rules)


@dataclass(frozen=True)
class _SearchPreview(Preview):
    task: SearchTask

    def show(self, row: Examples) -> str:
        task, texts, target = self.task, row.texts[0], row.targets[0]
        texts, note = ((*texts, target[0][0]), "positive") if task.kind == RETRIEVAL else (texts, target)
        rows = task.encoder.tokenize(task.sequences_of(texts))[0].rows()
        return " ".join([*(marked(task.source.tokenizer, ids, [None] * len(ids)) for ids in rows), f"⟦{note}⟧"])
