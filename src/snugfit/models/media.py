"""A model that reads images or audio, with its processor."""

from __future__ import annotations

import copy
import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugfit.errors import ModelError, listing
from snugfit.models.hub import fetch, load_tokenizer, quietly
from snugfit.models.source import Head, Model, ModelSource
from snugfit.utils import extras
from snugfit.utils.deferred import torch, transformers

if TYPE_CHECKING:
    from snugfit.tasks.spec import TaskSpec

WAV2VEC2 = ("wav2vec2", "hubert", "wavlm")
FRAMES_A_SECOND = 50
"""That Whisper's and wav2vec2's layers read. A frame counts as a token."""
# LayerDrop and SpecAugment draw for a whole micro-batch, so the result would depend on the split.
_UNKEYED = ("layerdrop", "encoder_layerdrop", "decoder_layerdrop", "mask_time_prob", "mask_feature_prob")


@dataclass(frozen=True)
class MediaSource(ModelSource):
    """Its `tokenizer` is its processor: for a classifier, only the part for images or for audio."""

    head: Head = Head.IMAGE_LABELS
    known_outputs: int | None = None
    """Those of a CTC checkpoint whose vocabulary has grown."""

    @classmethod
    def of(cls, source: ModelSource, spec: TaskSpec) -> MediaSource:
        head, config = Head(spec.auto_class), copy.deepcopy(source.config)
        head = Head.CTC if head is Head.SPEECH and config.model_type in WAV2VEC2 else head
        if spec.medium == "audio" and config.model_type not in ("whisper", *WAV2VEC2):
            raise source.refusal(head, f"is none of those that {spec.name} takes: {listing(['whisper', *WAV2VEC2])}")
        if type(config) not in head.loader._model_mapping or (head is Head.IMAGE_TEXT and config.is_encoder_decoder):
            raise source.refusal(head, f"does not suit {spec.name}")
        if source.adapter:
            raise ModelError(f"{spec.name} loads an adapter only merged. Give the run that {source.name} is from.")
        if spec.medium == "images":
            extras.require("PIL.Image", "image", "A model for images")
        for name in _UNKEYED if spec.medium == "audio" else ():
            if hasattr(config, name):
                setattr(config, name, 0.0)
        return cls(source.name, config, _processor(source, head), None, source.rules, source.commit, head)

    @property
    def is_whisper(self) -> bool:
        return self.config.model_type == "whisper"

    @property
    def added_tokens(self) -> range:
        return range(0)

    def head_for(self, spec: TaskSpec) -> Head:
        return self.head

    def identifying_weight(self, model: Model, new: set[str]) -> torch.Tensor:
        """The first of the last layer's, since a run may leave the lower ones as they are."""
        from snugfit.models.layers import main_stack

        return next(weight for weight in main_stack(model)[-1].parameters() if weight.dim() > 1)

    def with_window(self, seconds: int) -> MediaSource:
        """Whisper pads every clip to its window. A classifier's can be shorter, and it stays a stock model."""
        config = copy.deepcopy(self.config)
        config.max_source_positions = seconds * FRAMES_A_SECOND
        settings = self.tokenizer.to_dict() | {"chunk_length": seconds}
        kept = {name: value for name, value in settings.items() if name not in ("n_samples", "nb_max_frames")}
        return replace(self, config=config, tokenizer=type(self.tokenizer).from_dict(kept))

    def skeleton(self, head: Head, outputs: int = 0) -> Model:
        config = copy.deepcopy(self.config)
        if not head.has_vocabulary:
            config.problem_type, config.num_labels = None, max(1, outputs)
        with self.failing(head, "cannot be built"), torch.device("meta"), quietly():
            return head.loader.from_config(config)

    def read(self, loader: Any, config: Any, dtype: torch.dtype) -> tuple[Model, set[str]]:
        if self.known_outputs:
            return self._with_further_outputs(loader, copy.deepcopy(config), dtype)
        model, missing = super().read(loader, config, dtype)
        if self.is_whisper and self.head is Head.AUDIO_LABELS:
            from transformers.models.whisper.modeling_whisper import sinusoids

            if "encoder.embed_positions.weight" in missing:  # They are fixed, and the same for any window.
                table = model.encoder.embed_positions.weight
                table.data = sinusoids(*table.shape).to(dtype)
            if "projector.weight" in missing:  # So that a fitted output layer reads the encoder's own states.
                torch.nn.init.eye_(model.projector.weight)
        return model, missing - {"encoder.embed_positions.weight"}

    def _with_further_outputs(self, loader: Any, config: Any, dtype: torch.dtype) -> tuple[Model, set[str]]:
        """A new character starts as the mean of the old ones."""
        size, config.vocab_size = config.vocab_size, self.known_outputs
        model, missing = super().read(loader, config, dtype)
        for name, old in [*model.lm_head.named_parameters()]:
            grown = torch.cat([old, old.mean(0, keepdim=True).expand(size - len(old), *old.shape[1:])])
            setattr(model.lm_head, name, torch.nn.Parameter(grown.detach()))
        model.lm_head.out_features = model.config.vocab_size = size
        return model, missing

    def _warn_of(self, missing: set[str]) -> None:
        super()._warn_of({name for name in missing if self.head is not Head.CTC or not name.startswith("lm_head.")})


def _processor(source: ModelSource, head: Head) -> Any:
    if head is not Head.CTC:
        kinds = {Head.IMAGE_LABELS: "AutoImageProcessor", Head.AUDIO_LABELS: "AutoFeatureExtractor"}
        return fetch(source.pinned, getattr(transformers, kinds.get(head, "AutoProcessor")).from_pretrained)
    extractor = fetch(source.pinned, transformers.AutoFeatureExtractor.from_pretrained)
    tokenizer = fetch(source.pinned, load_tokenizer) if source.was_saved_as("ForCTC") else ctc_tokenizer({})
    return transformers.Wav2Vec2Processor(extractor, tokenizer)


def ctc_tokenizer(vocabulary: dict[str, int], **options: Any) -> Any:
    """It can be made only from a file."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "vocab.json")).write_text(
            json.dumps(vocabulary or {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4}), encoding="utf-8"
        )
        return transformers.Wav2Vec2CTCTokenizer(str(path), **options)
