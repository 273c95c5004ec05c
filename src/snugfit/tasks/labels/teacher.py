"""Knowledge distillation: a teacher's outputs and scores, and the objective that learns from them."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Execution
from snugfit.data.examples import Examples, Texts
from snugfit.data.schema import Schema
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Array, StoreWriter, gather
from snugfit.data.store.cache import cached
from snugfit.errors import SettingsError, listing
from snugfit.inference.running import open_predictor
from snugfit.models.saved_source import open_source
from snugfit.models.source import ModelSource
from snugfit.models.weight_files import weight_bytes, weight_digest
from snugfit.runs import manifest
from snugfit.runtime.device import upload
from snugfit.tasks.labels.objective import LabelObjective
from snugfit.tasks.labels.predictor import LabelPredictor, schema_of

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)
# Of a labelled row's loss, the part that is the teacher's.
_TEACHERS_SHARE = 0.5
_TIMED_ROWS = 128


def teachers_places(name: str, source: ModelSource, schema: Schema) -> Rows:
    """Where each of the student's labels is among the teacher's outputs. This reads no weights."""
    stored = manifest.read(source.folder) or {}
    if not (stored or source.was_saved_as("ForSequenceClassification")):
        raise SettingsError(f"--teacher {name} is not a trained classifier. Give a run that snugfit train wrote.")
    own = Schema.from_json(stored["schema"]) if stored else schema_of(source.config)
    if own.task != schema.task or len(own.text_columns) not in (0, len(schema.text_columns)):
        raise SettingsError(
            f"--teacher {name} does {own.task} on {listing(own.text_columns) or 'text'}, and this run {schema.task} on "
            f"{listing(schema.text_columns)}. Give a teacher that was trained on such data."
        )
    if schema.spec.label_form == "numbers" and len(own.labels) == len(schema.labels) == 1:
        return np.zeros(1, np.int64)
    names = [own.aliases.get(label, label) for label in schema.labels]
    if differing := sorted({*names} ^ {*own.labels}):
        raise SettingsError(
            f"--teacher {name} must have the data's labels, and only one of the two has {listing(differing)}. "
            "Train the teacher on this data."
        )
    return np.array([own.labels.index(label) for label in names])


def measure(predictor: LabelPredictor, splits: DatasetSplits) -> dict[str, Any]:
    """Its size, and its speed on some training rows."""
    texts = next(splits.examples(splits.train_rows[:: 1 + len(splits.train_rows) // _TIMED_ROWS])).texts
    list(predictor.logits([texts[:8]]))
    started = time.perf_counter()
    list(predictor.logits([texts]))
    return {
        "rows_a_second": len(texts) / (time.perf_counter() - started),
        "bytes": weight_bytes(predictor.source.folder),
    }


def ask_teacher(name: str, splits: DatasetSplits, execution: Execution, base: int) -> tuple[Array, dict[str, Any]]:
    """Its logits for the labelled and then the unlabelled rows; and its `checksum`, `scores`, size and speed."""
    source = open_source(name)
    places, digest, test = teachers_places(name, source, splits.schema), weight_digest(source.folder), splits.data.test

    def make(writer: StoreWriter) -> dict[str, Any]:
        log.info(f"Scoring the rows with the teacher, {name} ...")
        predictor = open_predictor(name, execution, base)
        assert isinstance(predictor, LabelPredictor)
        parts = (part.texts for parts in (splits.examples(), splits.unlabelled_examples()) for part in parts)
        for logits in predictor.logits(parts):
            writer.append({"logits": logits[:, places].astype(np.float32)})
        scored = {"eval": splits.examples(splits.eval_rows)} if len(splits.eval_rows) else {}
        scored |= {"test": test.examples()} if test else {}
        scores = {split: _scores(predictor, parts, places) for split, parts in scored.items()}
        return {"checksum": digest, "scores": scores, **measure(predictor, splits)}

    rows = hashlib.sha256(splits.eval_rows.tobytes()).hexdigest()
    key = [digest, splits.fingerprints, splits.scored, rows, places.tolist(), execution.device]
    stored, found = cached(key, make)
    if found:
        log.info("Teacher: outputs loaded from the cache")
    return stored.arrays["logits"], stored.facts


def _scores(predictor: LabelPredictor, parts: Iterable[Examples], places: Rows) -> dict[str, float]:
    targets: list[Array] = []

    def texts() -> Iterator[Texts]:
        for part in parts:
            targets.append(places[part.targets] if part.targets.ndim == 1 else part.targets[:, places.argsort()])
            yield part.texts

    logits, problem = np.concatenate([*predictor.logits(texts())]), predictor.problem
    return problem.quick_scores(*problem.reduce(logits, np.concatenate(targets)))


@dataclass(frozen=True)
class Lesson:
    """For each of an objective's rows: the row of the teacher's `logits` that is for it, and the teacher's share."""

    logits: Array
    places: Rows
    shares: Array

    @classmethod
    def of(cls, logits: Array, splits: DatasetSplits, owners: Rows | None) -> Lesson:
        """A validation row's loss is by its label alone."""
        shares = np.ones(len(logits), np.float32)
        shares[: splits.size] = _TEACHERS_SHARE
        shares[splits.eval_rows] = 0
        lesson = cls(logits, np.arange(len(logits)), shares)
        return lesson if owners is None else replace(lesson, places=owners, shares=shares[owners])


class DistilledObjective(LabelObjective):
    def __init__(self, plain: LabelObjective, lesson: Lesson) -> None:
        vars(self).update(vars(plain))
        self.lesson = lesson
        self.factors = np.ones(len(self.lengths)) if plain.factors is None else plain.factors
        # An unlabelled row's target is only a placeholder, so its class weight does not count.
        self.weights = np.where(lesson.shares == 1, self.factors, plain.weights)

    def _given(self, rows: Rows) -> Array:
        """The teacher's logits, their weight, and then what the labels' loss takes."""
        shares, labelled = self.lesson.shares[rows], super()._given(rows)
        labelled[:, -1] *= 1 - shares
        taught = gather(self.lesson.logits, self.lesson.places[rows])
        return np.column_stack([taught, shares * self.weights[rows], labelled]).astype(np.float32)

    def _reduce(self, logits: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        given, size = upload(given, logits.device), logits.shape[1]
        imitation = self.problem.imitation(logits, given[:, :size]) * given[:, size]
        return super()._reduce(logits, given[:, size + 1 :])[0] + imitation, logits
