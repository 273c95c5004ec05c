"""The tasks that read images or audio."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.config import Recipe
from snugfit.data.checks.faults import finding_at
from snugfit.data.checks.findings import Finding, Notes
from snugfit.data.conversations import Conversation, Turn
from snugfit.data.examples import Examples, Texts
from snugfit.data.media import audio, images
from snugfit.data.media.files import MediaRow, is_inline
from snugfit.data.scan import Scan
from snugfit.data.schema import Schema
from snugfit.data.schema.matching import Columns, first_cells, present
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.reading import Evidence, Reading
from snugfit.data.schema.sample import Sample
from snugfit.data.table import Row, Table
from snugfit.errors import DataError, SettingsError
from snugfit.metrics import Array
from snugfit.metrics import text as text_metrics
from snugfit.tasks.labels.reader import LabelReader
from snugfit.tasks.labels.schema import match_schema
from snugfit.tasks.labels.spec import ClassificationSpec, LabelSpec, MultiLabelSpec, RegressionSpec
from snugfit.tasks.media import reader
from snugfit.tasks.media import schema as columns
from snugfit.tasks.registry import MAXIMISE, MINIMISE
from snugfit.tasks.spec import Reader, TaskSpec

if TYPE_CHECKING:
    from snugfit.inference.predictor import Predictor
    from snugfit.models.source import ModelSource
    from snugfit.tasks.task import Task

_LABEL_SETTINGS = frozenset(["class_weights", "label_names", "head_factor", "weight", "loss"])
_CLASS_SETTINGS = _LABEL_SETTINGS | {"keep_labels", "few_shot", "fit_head"}
_WHISPER = ("openai/whisper-tiny", "openai/whisper-small")
_PORTABLE_ROWS, _STAND_INS = 64, 8


class MediaSpec(TaskSpec):
    """A row is one file, in the column that the schema has for its text."""

    view = "snugfit.tasks.media:view.js"
    multilingual_models = ()
    earlier_models: ClassVar[tuple[str, str] | None] = None
    fast_model = None
    batch_size = 16

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.special_tokens is not None:
            raise SettingsError(f"--special-tokens is for tasks on text, not {self.name}. Leave it out.")
        if recipe.max_length and "max_length" not in self.settings:
            raise SettingsError(f"{self.name} truncates nothing, so it takes no --max-length. Leave it out.")

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:
        columns.matched_column(table, schema, text)

    def input_reader(self, table: Table, schema: Schema, text: Columns) -> Callable[[Row], MediaRow]:
        """For rows that need no target."""
        return partial(reader.read_file, table, columns.matched_column(table, schema, text), self.medium)

    def read_input(self, given: Any) -> MediaRow:
        """For one that is given in code, or by the server."""
        return reader.MEDIA[self.medium].describe(reader.location_of_input(given))

    def contents(self, rows: Texts) -> Texts:
        return [row[1:] for row in rows]

    def sizes(self, rows: Texts, plain: Sequence[str]) -> Array:
        return np.array([[*map(int, row[2:])] for row in rows], np.int32)

    def faults_between(self, first: Scan, second: Scan, use: str) -> Iterator[Finding]:
        _, here, there = np.intersect1d(first.arrays["texts"], second.arrays["texts"], return_indices=True)
        differs = first.arrays["targets"][here] != second.arrays["targets"][there]
        if differs.any():
            others = first.origin.listing(first.arrays["numbers"][here[differs]].tolist(), int(differs.sum()))
            text = f"files that have another label in the {use} data, where they are {others}"
            yield finding_at(second, "conflicting-labels", "warning", text, there[differs])

    def shown_media(self, texts: Sequence[str]) -> list[str]:
        with suppress(DataError):  # A file that has gone since must not cost the run its model.
            return [reader.MEDIA[self.medium].preview(texts[0])]
        return []

    def served_input(self, given: Any) -> str:
        if not (isinstance(given, str) and (is_inline(given) or re.fullmatch(r"[A-Za-z0-9+/\s]+=*\s*", given))):
            raise DataError("This server opens no path or URL. Upload the file, or give its content in base64.")
        return given if is_inline(given) else f"data:;base64,{given}"

    def portable(self, examples: Examples) -> Examples:
        """Small copies of a few."""
        copies = {place: self.shown_media(row) for place, row in enumerate(examples.texts[:_PORTABLE_ROWS])}
        kept = [place for place in copies if copies[place]]
        return Examples([self.read_input(copies[place][0]) for place in kept], examples.targets[kept])


class _Images(MediaSpec):
    medium = "images"
    size_units = ("width", "height")

    def stand_ins(self, schema: Schema, lines: Sequence[str]) -> Examples:
        from PIL import Image

        blots = np.random.default_rng(0).integers(0, 256, (_STAND_INS, 8, 8, 3), np.uint8)
        return Examples.of([(self.read_input(Image.fromarray(blot)), ()) for blot in blots])


class _Audio(MediaSpec):
    medium = "audio"
    size_units = ("milliseconds", "sampling rate")
    models = _WHISPER

    def group_column(self, schema: Schema, sample: Sample) -> str | None:
        return columns.speaker_column(schema, sample)

    def stand_ins(self, schema: Schema, lines: Sequence[str]) -> Examples:
        tones = np.sin(np.arange(audio.RATE) * np.linspace(0.05, 0.5, _STAND_INS)[:, None])
        return Examples.of([(self.read_input(audio.as_uri(tone, audio.RATE)), ()) for tone in tones])


class _Labelled(MediaSpec, LabelSpec):
    held_out = 0.1

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.media.label_task:MediaLabelTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.media.predictor:MediaLabelPredictor")

    def is_few_shot(self, scan: Scan, recipe: Recipe) -> bool | None:
        """On cached features, cross-validation costs nearly nothing."""
        return recipe.preset == "fast" and recipe.freeze is None and recipe.augment is None

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        """For each of these tasks."""
        for medium in [str(self.medium)] if recipe.task else ["images", "audio"]:
            if column := columns.media_column(table, sample, recipe, medium, self.name):
                yield from columns.readings_of_labels(table, sample, recipe, column, medium)

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        labels, read = (
            LabelReader(table, replace(schema, text_columns=()), notes),
            self.input_reader(table, schema, None),
        )

        def read_row(row: Row) -> tuple[MediaRow, Any]:
            target = labels.read(row)[1]
            return read(row), target

        return read_row

    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        return match_schema(table, schema, [columns.matched_column(table, schema, text)], label)

    def assumptions(self, scan: Scan, recipe: Recipe) -> Iterator[Finding]:
        """They name the tasks for these files."""
        for finding in super().assumptions(scan, recipe):
            if self.medium == "images":
                yield replace(finding, message=finding.message.replace("--task ", "--task image-"))

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        return super().show_row(schema, reader.file_names(texts), target)

    def opens(self, source: "ModelSource") -> bool:
        return source.form == self.medium and source.was_saved_as("Classification")


class _ImageLabels(_Images, _Labelled):
    auto_class = "AutoModelForImageClassification"
    pipeline = "image-classification"
    models = ("facebook/dinov2-small", "facebook/dinov2-base")


class ImageClassificationSpec(_ImageLabels, ClassificationSpec):
    name = "image-classification"
    settings = _CLASS_SETTINGS | {"augment"}


class ImageMultiLabelSpec(_ImageLabels, MultiLabelSpec):
    name = "image-multi-label"
    settings = _LABEL_SETTINGS | {"keep_labels", "augment"}


class ImageRegressionSpec(_ImageLabels, RegressionSpec):
    name = "image-regression"
    settings = _LABEL_SETTINGS | {"augment"}


class AudioClassificationSpec(_Audio, _Labelled, ClassificationSpec):
    name = "audio-classification"
    auto_class = "AutoModelForAudioClassification"
    pipeline = "audio-classification"
    settings = _CLASS_SETTINGS | {"max_length"}


class _Writing(MediaSpec):
    """The model gives a text."""

    has_new_head = False
    needs_targets = True
    parameters: ClassVar[frozenset[str]] = frozenset()
    problem: ClassVar[str]
    """The MODULE:CLASS that makes its `MediaProblem`, with `configure`, `for_training` and `stored`."""

    @property
    def takes_generation_options(self) -> bool:
        return True

    def task_class(self) -> "type[Task]":
        return resolve_name("snugfit.tasks.media.text_task:MediaTextTask")

    def predictor_class(self) -> "type[Predictor]":
        return resolve_name("snugfit.tasks.media.predictor:MediaTextPredictor")

    def portable(self, examples: Examples) -> Examples:
        """It has no export."""
        return examples.first(0)


class SpeechRecognitionSpec(_Audio, _Writing):
    name = "speech-recognition"
    auto_class = "AutoModelForSpeechSeq2Seq"
    pipeline = "automatic-speech-recognition"
    problem = "snugfit.tasks.media.speech:Speech"
    target_noun = "transcripts"
    metrics: ClassVar = {"wer": MINIMISE, "cer": MINIMISE}
    settings = frozenset(["source_language"])

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        if column := columns.media_column(table, sample, recipe, "audio", self.name):
            yield from columns.readings_of_transcripts(table, sample, recipe, column)

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        read, column = self.input_reader(table, schema, None), table.require(schema.label_columns[0], "--label")
        return lambda row: (read(row), reader.read_transcript(table, column, row))

    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        return columns.match_transcripts(table, schema, text, label)

    def assumptions(self, scan: Scan, recipe: Recipe) -> Iterator[Finding]:
        if scan.size and len(rows := np.flatnonzero(scan.arrays["sizes"][:, 0] > 1000 * audio.WINDOW_SECONDS)):
            text = (
                f"clips longer than {audio.WINDOW_SECONDS} seconds, which are not trained on: {len(rows):,}. To use "
                "them, split each with its transcript"
            )
            yield finding_at(scan, "long-clips", "warning", text, rows)

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        return {"texts": reader.file_names(texts), "expected": target[0]}

    def opens(self, source: "ModelSource") -> bool:
        return source.form == "audio" and not source.was_saved_as("Classification")


class ImageChatSpec(_Images, _Writing):
    name = "image-chat"
    auto_class = "AutoModelForImageTextToText"
    pipeline = "image-text-to-text"
    problem = "snugfit.tasks.media.image_chat:ImageChat"
    models = ("HuggingFaceTB/SmolVLM-256M-Instruct",) * 2
    metrics: ClassVar = {"loss": MINIMISE, "perplexity": MINIMISE, "token_accuracy": MAXIMISE} | dict.fromkeys(
        text_metrics.NAMES["answers"], MAXIMISE
    )
    settings = frozenset(["image_size"])
    size_units = ("longest image side", "turns")
    extra_columns = columns.IMAGE_COLUMNS
    generates = takes_conversations = needs_lora = True

    def readings(
        self, table: Table, sample: Sample, recipe: Recipe, outline: Callable[[], Outline]
    ) -> Iterator[Reading]:
        if column := columns.conversation_column(table, sample.cells, recipe.text, is_needed=bool(recipe.task)):
            yield Reading.of(Schema(self.name, (column,), (), (), kind="answers"), Evidence.SETTING)

    def reader(self, table: Table, schema: Schema, notes: Notes) -> Reader:
        return partial(reader.read_chat, table, table.require(schema.text_columns[0], "--text"))

    def match(self, table: Table, schema: Schema, text: Columns, label: Columns, outline: Outline) -> Schema:
        named = text or present(table, schema.text_columns)
        return replace(
            schema, text_columns=(str(columns.conversation_column(table, first_cells(table), named, is_needed=True)),)
        )

    def check_inputs(self, table: Table, schema: Schema, text: Columns, outline: Outline) -> None:
        self.match(table, schema, text, None, outline)

    def input_reader(self, table: Table, schema: Schema, text: Columns) -> Callable[[Row], MediaRow]:
        column = self.match(table, schema, text, None, Outline()).text_columns[0]

        def read(row: Row) -> MediaRow:
            turns = reader.read_conversation(table, column, row)
            with reader.placed(table.where(row[0])):
                return reader.conversation_row(turns)

        return read

    def read_input(self, given: Any) -> MediaRow:
        return reader.conversation_row(reader.conversation_of_input(given))

    def show_row(self, schema: Schema, texts: Sequence[str], target: Any) -> dict[str, Any]:
        turns = Conversation.from_text(texts[0]).turns[:-1]
        return {"texts": [f"{turn['role']}: {reader.text_of(turn)}" for turn in turns], "expected": target[0]}

    def shown_media(self, texts: Sequence[str]) -> list[str]:
        with suppress(DataError):
            return [
                images.preview(part["image"]) for part in reader.image_parts(Conversation.from_text(texts[0]).turns)
            ]
        return []

    def chat_input(self, schema: Schema, messages: list[Turn]) -> Any:
        if not all(is_inline(part["image"]) for part in reader.image_parts(messages)):
            raise DataError("This server opens no path or URL. Send each image as a data URI, in base64.")
        return tuple(messages)

    def served_input(self, given: Any) -> str:
        raise DataError("An image-chat model takes conversations. Use POST /v1/chat/completions.")

    def opens(self, source: "ModelSource") -> bool:
        return not source.is_export and source.is_only_for_image_chat
