"""A run that learns labels for images or audio."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.config import Recipe
from snugfit.data.checks.findings import Finding
from snugfit.data.examples import Examples
from snugfit.data.media import audio
from snugfit.data.splits import DatasetSplits
from snugfit.data.store import Array
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import StepRunner
from snugfit.models.layers import main_stack
from snugfit.models.media import FRAMES_A_SECOND, MediaSource
from snugfit.models.shape import is_in_stages
from snugfit.models.source import Model, ModelSource, output_layer
from snugfit.optim.galore import default_lr
from snugfit.planning.memory import CHANNELS_LAST, ModelMemory
from snugfit.runs import manifest
from snugfit.speedups import media
from snugfit.tasks.labels.task import LabelTask
from snugfit.tasks.media.inputs import AudioDecoder, DecodedRows, sizes_of
from snugfit.tasks.media.label_objective import MediaLabelObjective
from snugfit.tasks.media.network import network_for
from snugfit.tasks.media.predictor import decoder_for, report_cut_clips
from snugfit.tasks.preview import DescribedRow, Preview

_HEAD_LR, _HEAD_EPOCHS, _HEAD_FACTOR = 1e-3, 20, 10.0
# At the usual rate, Whisper's first steps undo what its fitted output layer relies on.
_VISION_TRANSFORMER_LR, _WHISPER_LR, _LR = 3e-5, 2e-5, 1e-4


class MediaLabelTask(LabelTask):
    source: MediaSource
    has_programs = False

    @classmethod
    def configure(cls, source: ModelSource, splits: DatasetSplits, recipe: Recipe) -> tuple[ModelSource, Recipe]:
        spec, labels, own = splits.schema.spec, splits.schema.labels, MediaSource.of(source, splits.schema.spec)
        knows_labels = source.outline.labels == labels
        if not (knows_labels or recipe.keep_labels or manifest.read(source.folder)):
            own.config.architectures = None  # ImageNet's classes are not labels that the new model loses.
        if spec.medium == "audio":
            own, recipe = _for_clips(own, splits, recipe, source.was_saved_as("Classification"))
        layers = len(main_stack(own.skeleton(own.head, len(labels))))
        if recipe.preset == "fast" and recipe.freeze is None and not recipe.lora:
            recipe = replace(recipe, freeze=layers)
        is_vit = spec.medium == "images" and not is_in_stages(getattr(own.config, "vision_config", own.config))
        if is_vit and recipe.preset == "balanced" and recipe.freeze is None and not recipe.lora:
            recipe = replace(recipe, freeze=layers // 2)
        usual_lr = _VISION_TRANSFORMER_LR if is_vit else _WHISPER_LR if own.is_whisper else _LR
        has_head = knows_labels or recipe.keep_labels
        return own, _with_defaults(recipe, splits, usual_lr, recipe.freeze == layers, has_head)

    def _encode_rows(self) -> None:
        scans = [scan for scan in (self.splits.data.training, self.splits.data.evaluation) if scan]
        self._sizes, self.targets = sizes_of(self.splits), np.concatenate([scan.arrays["classes"] for scan in scans])
        self._decoder = decoder_for(self.source, self.recipe.max_length, self.recipe.augment)
        self.lengths = self._decoder.tokens(self._sizes)[:, None]
        skeleton = self.source.skeleton(self.head, len(self.problem.labels))
        self._has_batch_norm = bool(media.batch_norms(skeleton))
        is_frozen = self.recipe.freeze == len(main_stack(skeleton)) and self.recipe.augment in (None, "none")
        self._features: dict[int, Array] | None = {} if is_frozen else None
        self._feature_bytes = 4 * output_layer(skeleton).in_features * len(self.lengths) * is_frozen
        if isinstance(self._decoder, AudioDecoder):
            report_cut_clips(int((self._sizes[:, 0] > 1000 * self._decoder.seconds).sum()), self._decoder.seconds)

    def _names(self) -> list[str]:
        return []

    def census(self) -> Array:
        return np.empty(0, np.int64)

    def findings(self) -> Iterator[Finding]:
        if self._has_batch_norm:
            text = "The batch-norm statistics are frozen, so that the result does not depend on the micro-batch size."
            yield Finding("batch-norm", "note", text)

    def input_bytes(self, memory: ModelMemory) -> int:
        is_cpu = memory.device.is_cpu
        return self._decoder.budgeted_bytes(self._sizes, is_cpu) + self._feature_bytes * is_cpu

    def embeddings(self, step_runner: StepRunner, rows: Rows) -> Array:
        objective = step_runner.objective
        assert isinstance(objective, MediaLabelObjective)
        return np.array(
            step_runner.each(self.lengths[rows], objective.cost, lambda part, _: objective.features_of(rows[part]))
        )

    def preview(self) -> Preview:
        def describe(row: Examples) -> str:
            [(name, array)] = self._decoder.decode((row.texts[0], None)).items()
            shown = self.splits.schema.spec.show_row(self.splits.schema, row.texts[0], row.targets[0].tolist())
            return f"{''.join(shown['texts'])} as {name} of shape {array.shape} ⟦{shown['expected']}⟧".strip()

        return DescribedRow(describe)

    def objective(self, model: Model, memory: ModelMemory) -> tuple[Objective, list[str]]:
        media.key_drop_paths(model)
        network = network_for(model, self.head, memory, training=True)
        features = self._features if memory.speedups else None
        rows = DecodedRows.of_splits(self._decoder, self.splits, memory.device.is_cpu)
        given = self.problem, rows, self.lengths, self.targets, self._factors(), features
        speedups = (
            network.speedups + [CHANNELS_LAST] * memory.convolves + [media.CACHED_FEATURES] * (features is not None)
        )
        return MediaLabelObjective(network, memory.cost, *given), speedups

    def trial(self, objective: Any, rows: Rows, limits: Rows) -> Objective:
        given = self.problem, objective.rows.at(rows), self.lengths[rows], self.targets[rows]
        return MediaLabelObjective(
            objective.network, objective.cost, *given, None, None if objective.features is None else {}
        )

    def finish(self, model: Model) -> dict[str, Any]:
        model.float()
        return {"max_length": self.recipe.max_length, "fitted": self.problem.fitted}


def _for_clips(
    source: MediaSource, splits: DatasetSplits, recipe: Recipe, is_classifier: bool
) -> tuple[MediaSource, Recipe]:
    """Whisper's window is whole seconds, and by default just holds the longest clip."""
    most = recipe.max_length or FRAMES_A_SECOND * audio.WINDOW_SECONDS
    if not source.is_whisper:
        return source, replace(recipe, max_length=most)
    seconds = math.ceil(most / FRAMES_A_SECOND)
    if not recipe.max_length:
        seconds = min(seconds, math.ceil(sizes_of(splits)[:, 0].max() / 1000))
    if not is_classifier:
        source.config.classifier_proj_size = source.config.d_model
    return source.with_window(seconds), replace(recipe, max_length=seconds * FRAMES_A_SECOND)


def _with_defaults(recipe: Recipe, splits: DatasetSplits, lr: float, trains_head_alone: bool, has_head: bool) -> Recipe:
    """A random output layer's first gradients would undo what the other layers know, so a classifier's is fitted."""
    spec = splits.schema.spec
    if "augment" in spec.settings and recipe.augment is None:
        crops = spec.label_form == "class" and not trains_head_alone
        recipe = replace(recipe, augment="crop" if crops else "none")
    if recipe.fit_head is None:
        recipe = replace(recipe, fit_head="fit_head" in spec.settings and not has_head)
    if recipe.lr or recipe.lora:
        return recipe
    if trains_head_alone and not recipe.fit_head:
        epochs = recipe.epochs or (None if recipe.max_steps or recipe.time else _HEAD_EPOCHS)
        return replace(recipe, lr=_HEAD_LR, epochs=epochs)
    factor = recipe.head_factor or (None if recipe.fit_head or recipe.optimizer != "adamw" else _HEAD_FACTOR)
    return replace(recipe, lr=default_lr(lr, recipe.optimizer), head_factor=factor)
