"""Knowledge distillation for a decoder: the teacher's likeliest tokens at each target, scored once and cached."""

import hashlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from snugfit.batching import Rows
from snugfit.config import Execution
from snugfit.data.store import Array, StoreWriter, blocks, gather
from snugfit.data.store.cache import cached
from snugfit.data.store.sequences import Sequences
from snugfit.engine.fallback import MicrobatchConfig
from snugfit.errors import SettingsError
from snugfit.inference.predictor import Predictor
from snugfit.inference.running import open_predictor
from snugfit.metrics import text as text_metrics
from snugfit.models.saved_source import open_source
from snugfit.models.source import ModelSource
from snugfit.models.weight_files import weight_bytes, weight_digest
from snugfit.runtime.device import upload
from snugfit.speedups.logits import SoftTargets
from snugfit.tasks.language.objective import LanguageObjective
from snugfit.tasks.language.predictor import LanguagePredictor
from snugfit.tasks.language.problem import LanguageProblem

log = logging.getLogger(__name__)
TOP = 32
# Of a target's loss, the part that is the teacher's.
TEACHERS_SHARE = 0.5
_ROWS_A_BLOCK, _TIMED_ROWS = 256, 8


def check_teacher(name: str, student: ModelSource, longest: int) -> None:
    """This reads no weights."""
    teacher = open_source(name)
    if teacher.outline.form != "decoder" or teacher.is_export or teacher.was_saved_as("Classification"):
        raise SettingsError(f"--teacher {name} is not a decoder with weights that torch can run. Give such a model.")
    if teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise SettingsError(
            f"--teacher {name} has another tokenizer than {student.name}, so its logits are for other tokens. Give a "
            "teacher of the same family. Or have it write the answers with snugfit predict, and train on those."
        )
    if teacher.positions and teacher.positions < longest:
        raise SettingsError(
            f"--teacher {name} reads up to {teacher.positions:,} tokens. Give --max-length {teacher.positions}."
        )


@dataclass(frozen=True)
class Tutor:
    """A model that reads the student's own tokens, whatever its own chat template."""

    predictor: LanguagePredictor
    problem: LanguageProblem

    @classmethod
    def of(cls, predictor: Predictor, problem: LanguageProblem) -> "Tutor":
        assert isinstance(predictor, LanguagePredictor)
        return cls(predictor, problem)

    def read(self, sequences: Sequences) -> list[Array]:
        """For each row, at each target: the `TOP` ids, their probabilities among themselves, the loss and the hit."""
        room = self.predictor.room
        objective = LanguageObjective(self.predictor.vocabulary, room.memory.cost, self.problem, sequences)

        def work(rows: Rows, microbatch: MicrobatchConfig) -> list[Array]:
            batch = sequences.take(rows)
            return np.split(np.concatenate([*self._by_chunk(batch, microbatch.chunk)]), batch.counts.cumsum()[:-1])

        with room.running(objective, objective.cost.of_longest(objective.lengths)) as step_runner:
            return step_runner.each(objective.lengths, objective.cost, work)

    def _by_chunk(self, batch: Sequences, chunk: int) -> Iterator[Array]:
        """Models of one family may pad their vocabulary to different sizes."""
        way, known = self.predictor.vocabulary, self.problem.source.config.get_text_config().vocab_size
        whole = way.network.predictors(batch) if way.chunked else way.logits(batch)
        targets = upload(batch.targets.ids[batch.places], whole.device).long()[:, None]
        for part, wanted in zip(whole.split(chunk), targets.split(chunk), strict=True):
            logits = (way.logits_of(part) if way.chunked else part.float())[:, :known]
            best, ids = logits.topk(TOP)
            losses = logits.logsumexp(1, keepdim=True) - logits.gather(1, wanted)
            yield torch.cat([ids.float(), best.softmax(1), losses, (ids[:, :1] == wanted).float()], 1).cpu().numpy()

    def measure(self, sequences: Sequences) -> dict[str, Any]:
        """Its size, and its speed at reading a few rows."""
        some = sequences.take(np.arange(min(_TIMED_ROWS, len(sequences.lengths))))
        started = time.perf_counter()
        speed = len(self.read(some)) / (time.perf_counter() - started)
        return {"rows_a_second": speed, "bytes": weight_bytes(self.predictor.source.folder)}


def ask_teacher(
    name: str, problem: LanguageProblem, sequences: Sequences, validated: Array, execution: Execution, base: int
) -> tuple[Array, dict[str, Any]]:
    """Its top tokens at every target; and its `checksum`, `scores` on the `validated` rows, size and speed."""
    checksum, rows = weight_digest(open_source(name).folder), hashlib.sha256(validated.tobytes())
    for array in (sequences.inputs.ids, sequences.targets.ids, sequences.inputs.lengths):
        for block in blocks(array):
            rows.update(block.tobytes())

    def make(writer: StoreWriter) -> dict[str, Any]:
        log.info(f"Scoring the rows with the teacher, {name} ...")
        tutor, sums = Tutor.of(open_predictor(name, execution, base), problem), list[Array]()
        for start in range(0, len(validated), _ROWS_A_BLOCK):
            found = tutor.read(sequences.take(np.arange(start, min(start + _ROWS_A_BLOCK, len(validated)))))
            writer.append({"top": np.concatenate(found)[:, : 2 * TOP]})
            sums += [row[:, 2 * TOP :].sum(0) for row in found]
        losses, hits = np.transpose(sums)
        scores = text_metrics.tokens(losses, hits, sequences.counts)(validated.astype(float))
        return {"checksum": checksum, "scores": {"eval": scores} if validated.any() else {}} | tutor.measure(sequences)

    stored, found = cached([checksum, rows.hexdigest(), TOP, execution.device], make)
    if found:
        log.info("Teacher: outputs loaded from the cache")
    return stored.arrays["top"], stored.facts


@dataclass(frozen=True)
class TopTokens:
    """`top` is what `ask_teacher` gave, and `counts` has each row's targets."""

    top: Array
    counts: Rows

    @cached_property
    def _starts(self) -> Rows:
        return self.counts.cumsum() - self.counts

    def __call__(self, rows: Rows, device: torch.device) -> SoftTargets:
        places = np.concatenate(
            [start + np.arange(n) for start, n in zip(self._starts[rows], self.counts[rows], strict=True)]
        )
        ids, chances = upload(gather(self.top, places), device).split(TOP, 1)
        return SoftTargets(ids.long(), TEACHERS_SHARE * chances)
