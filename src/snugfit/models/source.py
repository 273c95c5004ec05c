"""A model's config, tokenizer and weights, from a folder or the Hub."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from snugfit.data.schema.outline import Outline
from snugfit.errors import ModelError, SettingsError, SnugfitError, listing
from snugfit.models import hub, positions
from snugfit.models.hub import fetch, load_tokenizer, quietly
from snugfit.runtime.device import is_out_of_memory
from snugfit.tasks.registry import all_specs
from snugfit.utils import files
from snugfit.utils.deferred import nn, torch, transformers

if TYPE_CHECKING:
    from snugfit.models.saved_adapter import SavedAdapter
    from snugfit.tasks.spec import TaskSpec


log = logging.getLogger(__name__)
EXPORT, SCOPE = "export.json", "scope.npz"
_MOST_LISTED = 200
Model = Any
"""A transformers model. Its class, and so its attributes, depend on the checkpoint."""


class Head(Enum):
    """What a model outputs, with the class that loads it."""

    LABELS = "AutoModelForSequenceClassification"
    TAGS = "AutoModelForTokenClassification"
    ANSWERS = "AutoModelForQuestionAnswering"
    SEQ2SEQ = "AutoModelForSeq2SeqLM"
    CAUSAL = "AutoModelForCausalLM"
    MASKED = "AutoModelForMaskedLM"
    STATES = "AutoModel"
    IMAGE_LABELS = "AutoModelForImageClassification"
    AUDIO_LABELS = "AutoModelForAudioClassification"
    SPEECH = "AutoModelForSpeechSeq2Seq"
    CTC = "AutoModelForCTC"
    IMAGE_TEXT = "AutoModelForImageTextToText"

    @property
    def loader(self) -> Any:
        return getattr(transformers, self.value)

    @property
    def has_vocabulary(self) -> bool:
        return self in (Head.SEQ2SEQ, Head.CAUSAL, Head.MASKED, Head.SPEECH, Head.CTC, Head.IMAGE_TEXT)

    @property
    def reads_media(self) -> bool:
        return self in _MEDIA_NEEDS

    @property
    def noun(self) -> str:
        nouns = {Head.LABELS: "classifier", Head.TAGS: "tagger", Head.ANSWERS: "model for extractive-qa"}
        nouns |= {Head.IMAGE_LABELS: "image classifier", Head.AUDIO_LABELS: "audio classifier"}
        nouns |= dict.fromkeys([Head.SPEECH, Head.CTC], "model for speech recognition")
        return (nouns | {Head.STATES: "embedding model"}).get(self, "language model")

    @property
    def example(self) -> str:
        """A model that can have this head."""
        return _MEDIA_NEEDS.get(self) or _NEEDS.get(self, _NEEDS[Head.MASKED])[1]


_NEEDS = {
    Head.SEQ2SEQ: ("encoder-decoder", "google/flan-t5-small"),
    Head.CAUSAL: ("decoder", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    **dict.fromkeys([Head.MASKED, Head.TAGS, Head.ANSWERS], ("encoder", "distilbert/distilbert-base-uncased")),
}
_MEDIA_NEEDS = {
    Head.IMAGE_LABELS: "facebook/dinov2-small",
    **dict.fromkeys([Head.AUDIO_LABELS, Head.SPEECH, Head.CTC], "openai/whisper-tiny"),
    Head.IMAGE_TEXT: "HuggingFaceTB/SmolVLM-256M-Instruct",
}


@dataclass(frozen=True)
class ModelSource:
    """Opening one reads no weights. With an `adapter`, it is the base model with that merged in.

    `rules` is the `data_version` of the run that it is opened for. Only a model from the Hub has a `commit`.
    One for images or audio has no `tokenizer` until it is made a `MediaSource`.
    """

    name: str
    config: Any
    tokenizer: Any
    adapter: SavedAdapter | None = None
    rules: int = 2
    commit: str | None = None

    @classmethod
    def open(cls, name: str, above: tuple[Path, ...] = ()) -> ModelSource:
        """`above` are the adapters that have this model as their base."""
        from transformers import AutoConfig

        from snugfit.models.saved_adapter import SavedAdapter, is_adapter

        folder = Path(name).expanduser()
        if (folder / "run.json").is_file():
            folder /= "model"
        if is_adapter(folder):
            run = folder.resolve().parent
            if folder.resolve().name == "adapter" and (run / "run.json").is_file() and (run / "model").is_dir():
                return cls.open(str(run))  # Its model is this adapter, merged.
            adapter = SavedAdapter.open(folder, cls.open, above)
            return cls._padded(str(folder), adapter.config, adapter.tokenizer, adapter)
        if folder.exists() and not (folder / "config.json").is_file():
            raise ModelError(f"{folder} has no config.json. Give the folder that save_pretrained wrote, or a hub name.")
        name = str(folder) if folder.exists() else name
        commit = hub.latest_commit(name)
        if commit:
            _download_own_files(hub.at_commit(name, commit))
        config = fetch(pinned := hub.at_commit(name, commit), AutoConfig.from_pretrained)
        if (source := cls(name, config, None, commit=commit)).form in ("images", "audio"):
            return source
        return replace(cls._padded(name, config, fetch(pinned, load_tokenizer)), commit=commit)

    @classmethod
    def _padded(cls, name: str, config: Any, tokenizer: Any, adapter: SavedAdapter | None = None) -> ModelSource:
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        for part in (config, config.get_text_config()):
            if getattr(part, "pad_token_id", None) is None:
                part.pad_token_id = tokenizer.pad_token_id
        return cls(name, config, tokenizer, adapter)

    def under(self, rules: int) -> ModelSource:
        return replace(self, rules=rules)

    @property
    def pinned(self) -> str:
        """A name for these very files."""
        return hub.at_commit(self.name, self.commit)

    @property
    def folder(self) -> Path:
        return hub.folder_of(self.pinned)

    @property
    def is_export(self) -> bool:
        return (self.folder / EXPORT).is_file()

    @property
    def weight_bytes(self) -> int:
        if self.adapter:
            return self.adapter.base.weight_bytes
        paths = [*self.folder.glob("*.safetensors")] or self.folder.glob("pytorch_model*.bin")
        return sum(path.stat().st_size for path in paths)

    @property
    def stored_as(self) -> torch.dtype | None:
        """None where the config does not say."""
        return getattr(self.config, "dtype", None)

    @property
    def form(self) -> str:
        from transformers.models.auto import modeling_auto

        kind = self.config.model_type
        if medium := self._medium:
            return medium
        if self.config.is_encoder_decoder:
            return "encoder-decoder"
        reads_both_ways = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind == "xlnet"
        is_encoder = reads_both_ways and not getattr(self.config, "is_decoder", False)
        return "decoder" if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder else "encoder"

    @property
    def _medium(self) -> str | None:
        """None if transformers has a head for texts on it too."""
        from transformers.models.auto import modeling_auto as known

        kind = self.config.model_type
        if kind in known.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES or self.was_saved_as("ForCausalLM"):
            return None
        if kind in known.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
            return "images"
        return "audio" if kind in known.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES else None

    @property
    def is_only_for_image_chat(self) -> bool:
        from transformers.models.auto import modeling_auto as known

        kind = self.config.model_type
        reads_text = kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or self.config.is_encoder_decoder
        return kind in known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not reads_text

    def head_for(self, spec: TaskSpec) -> Head:
        return Head(spec.auto_class)

    def identifying_weight(self, model: Model, new: set[str]) -> torch.Tensor:
        """One that tells this checkpoint from others. `new` names those that it lacks."""
        # New rows are worked out from the others, and their last bits differ between machines.
        return model.get_input_embeddings().weight[: self.added_tokens.start or None]

    @property
    def outline(self) -> Outline:
        """T5's config holds the words that ask it for a summary."""
        known = getattr(self.config, "task_specific_params", None) or {}
        is_classifier = any(self.was_saved_as(f"For{kind}Classification") for kind in ("Sequence", "Image", "Audio"))
        named = self.config.id2label if is_classifier else {}
        labels = tuple(str(named[place]) for place in sorted(named)) * (self.config.problem_type != "regression")
        return Outline(self.form, known.get("summarization", {}).get("prefix", ""), labels)

    def was_saved_as(self, kind: str) -> bool:
        return any(kind in name for name in self.config.architectures or ())

    @property
    def is_t5(self) -> bool:
        return "t5" in self.config.model_type

    @property
    def positions(self) -> int | None:
        """The most tokens that it can read, if its config has a limit."""
        return positions.limit(self.config)

    @property
    def added_tokens(self) -> range:
        """The tokenizer's ids that the checkpoint has no embedding for. Before version 2, they got none."""
        from snugfit.models import tokens

        return tokens.beyond(self.config, self.tokenizer) if self.rules > 1 else range(0)

    def max_length(self, wanted: int | None, usual: int = 512, option: str = "--max-length") -> int:
        if wanted and self.rules == 1:  # The run has started with this length.
            return wanted
        limit = positions.limit(self.config, of_target=option != "--max-length") or self.tokenizer.model_max_length
        is_relative = self.is_t5 or not getattr(self.config, "position_biased_input", True)
        if wanted and wanted > limit and not is_relative:
            example = " such as answerdotai/ModernBERT-base" * (self.form == "encoder")
            raise SettingsError(
                f"{self.name} takes at most {limit} tokens, not {wanted}. Lower {option}, or use a long-context "
                f"model{example}."
            )
        return wanted or min(limit, usual)

    def require(self, head: Head, task: str) -> None:
        from transformers.models.auto import modeling_auto

        if self.is_export:
            raise ModelError(
                f"{self.name} is an exported model, which cannot be trained. Give the run that it was made from."
            )
        if head.reads_media:
            return
        if self.form in ("images", "audio"):
            raise ModelError(
                f"{task} needs a text model, and {self.name} reads {self.form}. Give another --model, such as "
                f"{head.example}, or another --task."
            )
        form, example = _NEEDS.get(head, (self.form, ""))
        if form != self.form:
            suited = [spec for spec in all_specs() if Head(spec.auto_class).has_vocabulary and not spec.medium]
            other = " or ".join(spec.name for spec in suited if _NEEDS[Head(spec.auto_class)][0] == self.form)
            start = f"{task} needs {'a' if form == 'decoder' else 'an'} {form} model, and {self.name} is not one"
            if self.form == "encoder" and self.config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
                raise ModelError(f"{start}. Give another --model, such as {example}.")
            raise ModelError(f"{start}: it suits {other}. Give another --model, such as {example}, or another --task.")

    def skeleton(self, head: Head, outputs: int = 0) -> Model:
        """The model with shapes but no weights."""
        from snugfit.models import tokens

        config = copy.deepcopy(self.config)
        if not head.has_vocabulary:
            config.problem_type, config.num_labels = None, 2 if head is Head.ANSWERS else max(1, outputs)
        if type(config) not in head.loader._model_mapping:
            raise ModelError(
                f"transformers has no {head.noun} for {self.name} (a {config.model_type} model). "
                f"Choose a text model, such as {head.example}."
            )
        with self.failing(head, "cannot be built"), torch.device("meta"), quietly():
            model = head.loader.from_config(config)
        with self.failing(head, "has no token embedding layer, which snugfit needs"):
            tokens.require_table(model)
        is_t5 = self.is_t5 and "gemma" not in config.model_type
        if head is Head.SEQ2SEQ and is_t5 and not getattr(config, "scale_decoder_outputs", False):
            # From T5 1.1 on, the config claims a tied output layer and the checkpoint has one of its own.
            model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
        with torch.device("meta"):
            tokens.resize(model, self.added_tokens.stop)
        return model

    def refusal(self, head: Head, cause: str) -> ModelError:
        return ModelError(
            f"{self.name} (a {self.config.model_type} model) {cause}. Choose another --model, such as {head.example}."
        )

    @contextmanager
    def failing(self, head: Head, what: str) -> Iterator[None]:
        """Inside, the model's own code runs, which may fail in any way."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SnugfitError | OSError) or is_out_of_memory(error):
                raise
            said = shorten(f"{type(error).__name__}: {error}", 300, placeholder=" ...").rstrip(".:")
            raise self.refusal(head, f"{what} ({said})") from error

    def load_trained(self, head: Head, precision: str = "fp32") -> Model:
        model, missing = self._load(head, self.config, precision)
        if missing:
            raise ModelError(
                f"{self.name} is not a trained {head.noun}: it has no "
                f"weights for {listing(sorted(missing), 3)}. "
                f"Train it first, with: snugfit train DATA --model {self.name}"
            )
        return model.eval()

    def load_as_it_is(self, head: Head, precision: str) -> tuple[Model, set[str]]:
        """Return the model, and the names of the weights that are new."""
        model, missing = self._load(head, self.config, precision)
        self._warn_of(missing)
        return model, missing

    def load_classifier(
        self, labels: Sequence[str], problem_type: str | None, precision: str, head: Head = Head.LABELS
    ) -> tuple[Model, set[str], bool]:
        """Also return whether its output layer was trained on these labels, or on some. If not, that is new."""
        config = copy.deepcopy(self.config)
        known = [config.id2label[place] for place in sorted(config.id2label)]
        same_labels = known == list(labels) or head is Head.ANSWERS
        is_alike = self.was_saved_as(head.value.removeprefix("AutoModel")) and problem_type != "regression"
        shared = set(known) & set(labels) - {"O"} if is_alike and config.problem_type in (None, problem_type) else ()
        if is_alike and not same_labels and (shared or (self.folder / "snugfit.json").is_file()):
            self._warn_of_lost([label for label in known if label not in labels], head)
        if shared and not same_labels:
            model, missing = self._load(head, config, precision)
            _relabel(model, known, labels, problem_type)
            log.info(
                f"Labels:  for {len(set(known) & set(labels))} of {len(labels)}, the output layer starts from the "
                f"trained weights of {self.name}"
            )
            return model, missing, True
        _name_labels(config, labels, problem_type)
        model, missing = self._load(head, config, precision)
        self._warn_of(
            {name for name in missing if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name}
        )
        layer = output_layer(model)
        is_new = any(weight is layer.weight for name, weight in model.named_parameters() if name in missing)
        if not (is_new or same_labels):
            nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        return model, missing, same_labels and not is_new

    def _warn_of_lost(self, lost: Sequence[str], head: Head) -> None:
        if lost and self.config.problem_type != "regression":
            log.warning(
                f"The new model loses {len(lost):,} of the labels of {self.name}, which the data lacks: "
                f"{listing(lost, _MOST_LISTED)}. To keep them, add rows with those labels"
                f"{', or give --keep-labels' * (head is Head.LABELS or head.reads_media)}."
            )

    def _warn_of(self, missing: set[str]) -> None:
        if missing:
            log.warning(
                f"{self.name} has no weights for {listing(sorted(missing), 3)}; they are initialized at random."
            )

    def _load(self, head: Head, config: Any, precision: str) -> tuple[Model, set[str]]:
        """`precision` is that of the layers' matrices. All else is in fp32."""
        from snugfit.models import quantized, tokens

        model, missing = self.read(head.loader, config, quantized.DTYPES[precision])
        if precision != "fp32":
            quantized.widen_the_rest(model)
        tokens.resize(model, self.added_tokens.stop)
        return model, {name for name in missing if not (head is Head.STATES and name.startswith("pooler."))}

    def read(self, loader: Any, config: Any, dtype: torch.dtype) -> tuple[Model, set[str]]:
        """The checkpoint as this auto class loads it, and the names of the weights that it lacks."""
        options = {"config": config, "dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
        options["use_kernels"] = False  # By default transformers runs code from the Hub in place of some layers.
        if self.adapter:
            model, report = self.adapter.load(loader, **options)
        else:
            model, report = fetch(self.pinned, loader.from_pretrained, **options)
        return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _download_own_files(name: str) -> None:
    """Those that snugfit adds to a model, and an export's weights."""
    hub.download(name, ["snugfit.json", EXPORT], if_there=True)
    with suppress(OSError, ValueError, KeyError, TypeError):
        if SCOPE in files.read_json(hub.folder_of(name) / "snugfit.json")["files"]:
            hub.download(name, [SCOPE])
    with suppress(OSError, ValueError, KeyError, TypeError):
        hub.download(name, [Path(file).name for file in files.read_json(hub.folder_of(name) / EXPORT)["files"]])


def _name_labels(config: Any, labels: Sequence[str], problem_type: str | None) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: place for place, label in enumerate(labels)}
    config.problem_type = problem_type


def _relabel(model: Model, known: Sequence[str], labels: Sequence[str], problem_type: str | None) -> None:
    """A label that the model knows keeps its output. A new one starts as the mean of the old ones."""
    layer, places = output_layer(model), {label: place for place, label in enumerate(known)}
    for name, old in [*layer.named_parameters()]:
        rows = [old[places[label]] if label in places else old.mean(0) for label in labels]
        setattr(layer, name, nn.Parameter(torch.stack(rows).detach()))
    layer.out_features = model.num_labels = len(labels)
    _name_labels(model.config, labels, problem_type)


def output_layer(model: Model) -> nn.Linear:
    return [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == model.config.num_labels][-1]
