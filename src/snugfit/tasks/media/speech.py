"""Speech recognition: Whisper, and wav2vec2 with CTC."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from snugfit.batching import ForwardOptions, Rows
from snugfit.config import Generation, Recipe
from snugfit.data.language import commonest_language
from snugfit.data.media import audio
from snugfit.data.splits import DatasetSplits
from snugfit.data.words import is_spaceless
from snugfit.errors import SettingsError, did_you_mean, listing
from snugfit.metrics import Array, Scorer, speech
from snugfit.metrics import text as text_metrics
from snugfit.metrics.assessment import Assessment, worst_rows
from snugfit.models.hub import fetch
from snugfit.models.media import MediaSource, ctc_tokenizer
from snugfit.models.source import Head, Model
from snugfit.optim.galore import default_lr
from snugfit.runtime.device import upload
from snugfit.speedups import media
from snugfit.tasks.language.generator import Watch
from snugfit.tasks.language.results import GenerationResults
from snugfit.tasks.media.inputs import AudioDecoder, Entry, Inputs
from snugfit.tasks.media.problem import MediaProblem, Prediction, generate_options, token_losses
from snugfit.utils.rng import RngKey

log = logging.getLogger(__name__)

_TARGETS = "labels"


@dataclass
class Transcripts(GenerationResults):
    """With no `language`, that of the references counts. `spellings` are British words with their American ones."""

    language: str | None = None
    spellings: dict[str, str] = field(default_factory=dict)

    def _edits(self) -> Array:
        """English gets Whisper's own normaliser, which also writes numbers and contractions one way."""
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        references = [texts[0] for texts in self.references]
        is_english = (self.language or commonest_language(references)) == "en"
        return speech.edits(
            self.outputs, references, EnglishTextNormalizer(self.spellings) if is_english else speech.plain
        )

    def assess(self, kind: str | None) -> Assessment:
        found, errors = super().assess(kind), self._edits()[:, 0]
        found.cases = [{"row": row, "found": self.outputs[row]} for row in worst_rows(errors)]
        found.wrong = int((errors > 0).sum())
        return found

    def _scorers(self, kind: str | None) -> Iterator[tuple[Scorer, int]]:
        yield speech.error_rates(self._edits()), len(self.outputs)
        of_tokens = text_metrics.tokens(*np.concatenate(self.tokens).T)
        yield (lambda weights: {"loss": of_tokens(weights)["loss"]}), len(self.outputs)


class _Speech(MediaProblem):
    """A clip that is longer than the window is transcribed in parts, and has no loss."""

    def __init__(self, source: MediaSource, language: str | None, smoothing: float = 0.0) -> None:
        self.source, self.language, self.smoothing = source, language, smoothing
        self.tokenizer, self._audio, self.usage = (
            source.tokenizer.tokenizer,
            AudioDecoder(source),
            {"language": language},
        )

    @abstractmethod
    def _ids(self, text: str) -> list[int]: ...

    @abstractmethod
    def _fits(self, ids: list[int], frames: int) -> bool: ...

    @abstractmethod
    def _transcribe(self, network: media.MediaNetwork, clips: list[Inputs], how: Generation) -> list[str]: ...

    def host_bytes(self, sizes: Array, rows: int) -> int:
        """A long clip is held whole, twice while its blocks are joined."""
        return self._audio.host_bytes(sizes, rows) + 8 * audio.RATE * int(sizes[:, 0].max()) // 1000

    def device_bytes(self, sizes: Array) -> int:
        return self._audio.device_bytes(sizes)

    def measure(self, entry: Entry) -> tuple[int, int]:
        milliseconds, ids = int(entry[0][2]), self._ids(entry[1][0]) if entry[1] is not None else []
        frames = int(self._audio.tokens(np.array([[milliseconds]]))[0])
        return frames, len(ids) * (milliseconds <= 1000 * audio.WINDOW_SECONDS and self._fits(ids, frames))

    def decode(self, entry: Entry, draws: Sequence[float] | None = None) -> Inputs:
        return self._audio.decode(entry) | {_TARGETS: np.array(self._ids(entry[1][0]), np.int64)}

    def write(
        self, network: media.MediaNetwork, entries: Sequence[Entry], how: Generation, watch: Watch | None
    ) -> list[Prediction]:
        parts: list[list[str]] = [[] for _ in entries]
        windows = (
            (place, one) for place, entry in enumerate(entries) for one in audio.windows(audio.read(entry[0][0]))
        )
        while batch := [*islice(windows, len(entries))]:
            texts = self._transcribe(network, [self._audio.features(samples) for _, samples in batch], how)
            for (place, _), text in zip(batch, texts, strict=True):
                parts[place].append(text.strip())
        return [{"text": ("" if is_spaceless("".join(own)) else " ").join(filter(None, own))} for own in parts]

    def show(self, entry: Entry) -> str:
        return f"{int(entry[0][2]) / 1000:.1f} s of audio ⟦{self._text(self._ids(entry[1][0]))}⟧"

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def results(self) -> GenerationResults:
        spellings = getattr(self.tokenizer, "english_spelling_normalizer", None) or {}
        return Transcripts(language=self.language, spellings=spellings)


class Whisper(_Speech):
    """With no language, it detects each clip's, and the loss is that of English."""

    def __init__(self, source: MediaSource, language: str | None, smoothing: float = 0.0) -> None:
        super().__init__(source, language, smoothing)
        known = _generation_config(source)
        self._is_multilingual = getattr(known, "is_multilingual", False)
        self._prefix = [known.decoder_start_token_id, known.no_timestamps_token_id]
        if self._is_multilingual:
            self._prefix[1:1] = known.lang_to_id[f"<|{language or 'en'}|>"], known.task_to_id["transcribe"]
        self._most = source.config.max_target_positions - len(self._prefix)

    def ready(self, model: Model) -> None:
        config = model.generation_config
        config.forced_decoder_ids, config.num_beams, config.return_timestamps = None, 1, False
        if self._is_multilingual:
            config.language, config.task = self.language, "transcribe"

    def _ids(self, text: str) -> list[int]:
        ids = self.tokenizer(f" {text}", add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]
        return [*ids, self.tokenizer.eos_token_id]

    def _fits(self, ids: list[int], frames: int) -> bool:
        return len(ids) <= self._most

    def measure(self, entry: Entry) -> tuple[int, int]:
        frames, targets = super().measure(entry)
        return frames + 2 * targets, targets

    def losses(
        self, network: media.MediaNetwork, rows: list[Inputs], rng_key: RngKey | None, options: ForwardOptions
    ) -> Tensor:
        """Padding comes after a row's tokens, so none of them attends to it."""
        longest, start = max(len(row[_TARGETS]) for row in rows), len(self._prefix) - 1
        given = [
            {
                "input_features": row["input_features"],
                "decoder_input_ids": np.pad([*self._prefix, *row[_TARGETS][:-1]], (0, longest - len(row[_TARGETS]))),
            }
            for row in rows
        ]
        base = replace(network, model=network.model.model, options={"use_cache": False})
        targets = [upload(row[_TARGETS], network.device) for row in rows]
        pairs = zip(base(given, rng_key, options.recompute), targets, strict=True)
        states = [own[start : start + len(wanted)] for own, wanted in pairs]
        return token_losses(network, states, targets, self.smoothing * bool(rng_key), options)

    def writing_tokens(self, lengths: Rows, how: Generation) -> Rows:
        """Each decoder layer keeps keys and values for every frame: an eighth of what a layer holds as it runs."""
        return lengths * how.beams * (1 + self.source.config.decoder_layers // 8)

    def _transcribe(self, network: media.MediaNetwork, clips: list[Inputs], how: Generation) -> list[str]:
        features = upload(np.stack([clip["input_features"] for clip in clips]), network.device)
        options = generate_options(how) | {"max_new_tokens": min(how.max_new_tokens or self._most, self._most)}
        return self.tokenizer.batch_decode(network.model.generate(features, **options), skip_special_tokens=True)


class Ctc(_Speech):
    """It learns its transcripts without punctuation, in the case of its vocabulary."""

    def __init__(self, source: MediaSource, language: str | None, smoothing: float = 0.0) -> None:
        super().__init__(source, language)
        if smoothing:
            raise SettingsError("The CTC loss has no label smoothing. Leave out --label-smoothing.")
        self._vocabulary = self.tokenizer.get_vocab()

    def characters(self, text: str) -> str:
        is_upper = "E" in self._vocabulary and "e" not in self._vocabulary
        return (speech.plain(text).upper() if is_upper else speech.plain(text)).replace(
            " ", self.tokenizer.word_delimiter_token
        )

    def _ids(self, text: str) -> list[int]:
        return [self._vocabulary.get(sign, self.tokenizer.unk_token_id) for sign in self.characters(text)]

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, group_tokens=False)

    def _fits(self, ids: list[int], frames: int) -> bool:
        """A character that repeats needs a blank frame between. The convolutions lose up to two frames."""
        return len(ids) + int((np.diff(ids) == 0).sum()) <= frames - 2

    def _logits(self, network: media.MediaNetwork, rows: list[Inputs], *how: Any) -> list[Tensor]:
        clips = [{"input_values": row["input_values"]} for row in rows]
        frames = network.model._get_feat_extract_output_lengths(
            torch.tensor([len(row["input_values"]) for row in rows])
        )
        return [logits[:count].float() for logits, count in zip(network(clips, *how), frames.tolist(), strict=True)]

    def losses(
        self, network: media.MediaNetwork, rows: list[Inputs], rng_key: RngKey | None, options: ForwardOptions
    ) -> Tensor:
        """The loss is taken on the host, where it is deterministic and every device has it."""
        logs = [logits.log_softmax(1) for logits in self._logits(network, rows, rng_key, options.recompute)]
        targets, blank = [torch.from_numpy(row[_TARGETS]) for row in rows], self.tokenizer.pad_token_id
        padded = torch.nn.utils.rnn.pad_sequence(logs).cpu()
        frames, lengths = (torch.tensor([*map(len, rows)]) for rows in (logs, targets))
        losses = functional.ctc_loss(padded, torch.cat(targets), frames, lengths, blank, "none", zero_infinity=True)
        return torch.stack([losses, torch.zeros_like(losses)], 1).to(network.device)

    def _transcribe(self, network: media.MediaNetwork, clips: list[Inputs], how: Generation) -> list[str]:
        if replace(how, seed=Generation().seed) != Generation():
            raise SettingsError(
                "A CTC model takes each frame's most likely character. Leave out the generation options."
            )
        return [self.tokenizer.decode(logits.argmax(1).tolist()) for logits in self._logits(network, clips)]

    def extended(self, texts: Iterator[str]) -> MediaSource:
        """With an output for each of their characters."""
        if not (new := sorted({sign for text in texts for sign in self.characters(text)} - self._vocabulary.keys())):
            return self.source
        log.info(f"Added:   outputs for the characters {listing(new, 30)}")
        own, config = self.tokenizer, copy.deepcopy(self.source.config)
        vocabulary = self._vocabulary | {
            sign: place for place, sign in enumerate(new, 1 + max(self._vocabulary.values()))
        }
        named = {
            f"{name}_token": getattr(own, f"{name}_token") for name in ("bos", "eos", "unk", "pad", "word_delimiter")
        }
        tokenizer = ctc_tokenizer(vocabulary, **named)
        processor = transformers.Wav2Vec2Processor(self.source.tokenizer.feature_extractor, tokenizer)
        known = config.vocab_size if self.source.was_saved_as("ForCTC") else None
        config.vocab_size, config.pad_token_id = 1 + max(vocabulary.values()), tokenizer.pad_token_id
        return replace(self.source, config=config, tokenizer=processor, known_outputs=known)


class Speech:
    """What a spec's `problem` names."""

    @staticmethod
    def configure(source: MediaSource, splits: DatasetSplits, recipe: Recipe) -> tuple[MediaSource, Recipe]:
        def transcripts() -> Iterator[str]:
            return (target[0] for part in splits.examples(splits.train_rows) for target in part.targets)

        language = (recipe.source_language or commonest_language(transcripts()) or "").lower()
        if not language:
            raise SettingsError(
                "Cannot tell the language of the transcripts. Give it with --source-language, such as en."
            )
        if source.head is Head.CTC:
            source = Ctc(source, language).extended(transcripts())
        else:
            language = _whisper_code(source, language)
        log.info(f"Speech:  in the language {language!r}{'' if recipe.source_language else ', as the transcripts are'}")
        usual = None if recipe.lora else default_lr(1e-4 if source.head is Head.CTC else 1e-5, recipe.optimizer)
        return source, replace(recipe, source_language=language, lr=recipe.lr or usual)

    @staticmethod
    def for_training(source: MediaSource, recipe: Recipe) -> MediaProblem:
        return (Whisper if source.is_whisper else Ctc)(source, recipe.source_language, recipe.label_smoothing)

    @staticmethod
    def stored(source: MediaSource, usage: dict[str, Any]) -> MediaProblem:
        return (Whisper if source.is_whisper else Ctc)(source, usage.get("language"))


def _generation_config(source: MediaSource) -> Any:
    return fetch(source.pinned, transformers.GenerationConfig.from_pretrained)


def _whisper_code(source: MediaSource, language: str) -> str:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    config, code = _generation_config(source), TO_LANGUAGE_CODE.get(language, language)
    known = [token.strip("<|>") for token in config.lang_to_id] if getattr(config, "is_multilingual", False) else ["en"]
    if code not in known:
        raise SettingsError(
            f"{source.name} does not know the language {language!r}.{did_you_mean(code, known)} Give --source-language "
            f"one of {listing(sorted(known), 100)}, or choose another --model."
        )
    return code
