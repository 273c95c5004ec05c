"""A saved model for images or audio."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Execution, Generation
from snugfit.data.checks.findings import warn
from snugfit.data.examples import Examples, Texts, chunks
from snugfit.data.media import audio
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns
from snugfit.data.store.literals import TokenRules
from snugfit.data.table import Table, in_chunks
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.errors import SettingsError, is_or_are, plural
from snugfit.inference.loading import InferenceBudget, load
from snugfit.inference.predictor import Predictor
from snugfit.metrics import Array
from snugfit.metrics.assessment import Answers, Assessment
from snugfit.models.media import FRAMES_A_SECOND, MediaSource
from snugfit.models.source import Head, ModelSource
from snugfit.tasks.labels.predictor import LogitsPredictor, schema_of
from snugfit.tasks.labels.spec import problem_of
from snugfit.tasks.labels.validation import row_blocks
from snugfit.tasks.media.inputs import AudioDecoder, DecodedRows, ImageDecoder, RowDecoder
from snugfit.tasks.media.reader import placed
from snugfit.tasks.media.schema import LABEL_TASKS
from snugfit.tasks.media.spec import MediaSpec
from snugfit.utils.messages import Counting

if TYPE_CHECKING:
    from snugfit.speedups.media import MediaNetwork
    from snugfit.tasks.language.generator import Extras
    from snugfit.tasks.media.problem import Writer

# In a micro-batch on a CPU.
_WAITING = 8


def decoder_for(source: MediaSource, max_length: int | None, augment: str | None = None) -> ImageDecoder | AudioDecoder:
    """For a classifier."""
    if source.head is Head.IMAGE_LABELS:
        return ImageDecoder(source, augment or "none")
    frames = source.config.max_source_positions if source.is_whisper else max_length
    return AudioDecoder(source, frames / FRAMES_A_SECOND if frames else audio.WINDOW_SECONDS)


def report_cut_clips(count: int, seconds: float) -> None:
    if count:
        text = (
            f"{plural(count, 'clip')} {is_or_are(count)} longer than {seconds:g} s, and the rest is not read. To read "
            f"more, train with a higher --max-length, which counts {FRAMES_A_SECOND} for a second."
        )
        warn("truncated", count, text)


class _ReadsFiles(Predictor):
    @property
    def _spec(self) -> MediaSpec:
        return cast(MediaSpec, self.schema.spec)

    def requests(self, table: Table, text: Columns) -> tuple[Schema, Iterator[Examples]]:
        read = self._spec.input_reader(table, self.schema, text)
        return self.schema, (Examples([*map(read, rows)], np.empty(0)) for rows in chunks(table))

    def _read(self, inputs: Sequence[Any]) -> Iterator[Texts]:
        def read(number: int, given: Any) -> tuple[str, ...]:
            with placed(f"Input {number}"):
                return self._spec.read_input(given)

        return in_chunks(map(read, range(1, len(inputs) + 1), inputs), lambda row: len(row[0]))


def _loaded(
    source: MediaSource, stored: dict[str, Any], execution: Execution, base: int | None, process_group: ProcessGroup
) -> tuple[MediaNetwork, InferenceBudget]:
    from snugfit.tasks.media.network import network_for

    model, room = load(source, source.head, stored, execution, base, process_group)
    network = network_for(model, source.head, room.memory, training=False)
    return network, replace(room, memory=room.memory.running(network))


def _running(
    room: InferenceBudget, decoder: RowDecoder, objective: Objective, sizes: Array
) -> AbstractContextManager[StepRunner]:
    memory = replace(room.memory, inputs=decoder.budgeted_bytes(sizes, room.memory.device.is_cpu, _WAITING))
    return replace(room, memory=memory).running(objective, objective.cost.of_longest(objective.lengths))


@dataclass(frozen=True)
class MediaLabelPredictor(_ReadsFiles, LogitsPredictor):
    decoder: ImageDecoder | AudioDecoder
    media_network: MediaNetwork

    @classmethod
    def load(
        cls, source: ModelSource, stored: dict[str, Any], rules: TokenRules, execution: Execution, base: int | None,
        process_group: ProcessGroup,
    ) -> MediaLabelPredictor:  # fmt: skip
        schema = Schema.from_json(stored["schema"]) if stored else schema_of(source.config)
        if not stored:
            schema = replace(schema, task=LABEL_TASKS.get((source.form, schema.task), "audio-classification"))
        own = MediaSource.of(source, schema.spec)
        network, room = _loaded(own, stored, execution, base, process_group)
        problem, decoder = problem_of(schema, stored.get("fitted")), decoder_for(own, stored.get("max_length"))
        return cls(own, schema, problem, network.model, room, None, decoder, network)

    def predict_texts(
        self, inputs: Sequence[Any], how: Generation | None, watch: Any = None
    ) -> Iterator[dict[str, Any]]:
        return self._predict(self._read(inputs), how)

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        return sum(map(self._cut_short, self._read(inputs))) if isinstance(self.decoder, AudioDecoder) else 0

    def _cut_short(self, rows: Texts) -> int:
        return (
            sum(int(row[2]) > 1000 * self.decoder.seconds for row in rows)
            if isinstance(self.decoder, AudioDecoder)
            else 0
        )

    def _outputs(self, parts: Iterable[Texts]) -> Iterator[Sequence[Array]]:
        from snugfit.tasks.media.label_objective import MediaLabelObjective

        counting, cut, memory = Counting("Read"), 0, self.room.memory
        for texts in parts:
            sizes, rows = self._spec.sizes(texts, ()), DecodedRows.of(self.decoder, [(row, None) for row in texts])
            objective = MediaLabelObjective(
                self.media_network, memory.cost, self.problem, rows, self.decoder.tokens(sizes)[:, None]
            )
            for block in row_blocks(np.arange(len(texts)), len(self.problem.labels)):
                with _running(self.room, self.decoder, objective, sizes) as step_runner:
                    logits = (
                        self._exported(step_runner, rows, block)
                        if self.source.is_export
                        else step_runner.outputs(block)[1]
                    )
                yield [logits]
            counting.add(len(texts))
            cut += self._cut_short(texts)
        if isinstance(self.decoder, AudioDecoder):
            report_cut_clips(cut, self.decoder.seconds)

    def _exported(self, step_runner: StepRunner, rows: DecodedRows, block: Rows) -> Array:
        def work(places: Rows, _: object) -> Iterator[Array]:
            return map(self.model.logits_of_one, rows.take(block[places]))

        return np.array(step_runner.each(step_runner.objective.lengths[block], step_runner.objective.cost, work))


@dataclass(frozen=True)
class MediaTextPredictor(_ReadsFiles):
    source: MediaSource
    schema: Schema
    room: InferenceBudget
    writer: Writer

    @classmethod
    def load(
        cls, source: ModelSource, stored: dict[str, Any], rules: TokenRules, execution: Execution, base: int | None,
        process_group: ProcessGroup,
    ) -> MediaTextPredictor:  # fmt: skip
        from snugfit.tasks.media.problem import Writer

        usual = (
            Schema("speech-recognition", (), (), ())
            if source.form == "audio"
            else Schema("image-chat", (), (), (), kind="answers")
        )
        schema = Schema.from_json(stored["schema"]) if stored else usual
        own = MediaSource.of(source, schema.spec)
        problem = resolve_name(schema.spec.problem).stored(own, stored)  # type: ignore[attr-defined]
        network, room = _loaded(own, stored, execution, base, process_group)
        problem.ready(network.model)
        return cls(own, schema, room, Writer(problem, network, room.memory.cost, partial(_running, room, problem)))

    @property
    def language(self) -> str | None:
        return self.writer.problem.usage.get("language")

    def with_prompt(self, prompt: str | None) -> Predictor:
        if prompt:
            raise SettingsError(f"A {self.schema.task} model takes no --prompt. Leave it out.")
        return self

    def with_extras(self, extras: Extras) -> Predictor:
        if extras != type(extras)():
            raise SettingsError(
                "An image-chat model takes no penalties and gives no log probabilities. Leave them out."
            )
        return self

    def predict_texts(
        self, inputs: Sequence[Any], how: Generation | None, watch: Any = None
    ) -> Iterator[dict[str, Any]]:
        examples = Examples([row for rows in self._read(inputs) for row in rows], np.empty(0))
        return iter(self.writer.predict(examples, how or Generation(), watch))

    def predict_examples(
        self, schema: Schema, parts: Iterable[Examples], how: Generation | None = None
    ) -> Iterator[dict[str, Any]]:
        counting = Counting("Answered")
        for examples in parts:
            yield from self.writer.predict(examples, how or Generation(), None, counting.rows)
            counting.add(len(examples.texts))

    def assess(
        self, schema: Schema, parts: Iterable[Examples], what: str, how: Generation | None, *, keeps: bool = False
    ) -> tuple[Assessment, Answers | None]:
        """A transcript is always generated, and an answer to a conversation only if it is asked for."""
        found = self.writer.examine(parts, how or (Generation() if keeps or not schema.kind else None))
        return found.assess(schema.kind), found.spelt() if keeps else None
