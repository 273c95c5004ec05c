"""Rows decoded into a model's inputs, in threads and ahead of their step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from snugfit.batching import Rows
from snugfit.data.examples import Examples
from snugfit.data.media import audio, images
from snugfit.data.splits import DatasetSplits
from snugfit.metrics import Array
from snugfit.models.media import FRAMES_A_SECOND, MediaSource
from snugfit.models.shape import is_in_stages
from snugfit.models.source import Head
from snugfit.runtime import threads
from snugfit.utils import rng as keys

Inputs = dict[str, Array]
"""One row's, with no axis for the batch."""
Entry = tuple[Sequence[str], Any]
"""A `MediaRow` and its target."""
_MOST_THREADS = 8
# Of each of two steps.
_AHEAD_ON_A_CPU, _AHEAD = 32, 512
# wav2vec2's convolutions need so many samples for one frame, and hold so many copies of their first output.
_FEWEST_SAMPLES, _CONVOLUTION_COPIES = 400, 3


class RowDecoder(ABC):
    """How one kind of model reads a row. `sizes` are those of a scan."""

    source: MediaSource

    @abstractmethod
    def decode(self, entry: Entry, draws: Sequence[float] | None = None) -> Inputs:
        """`draws` are a training row's random numbers."""

    @abstractmethod
    def host_bytes(self, sizes: Array, rows: int) -> int:
        """While rows are decoded, and so many wait."""

    def device_bytes(self, sizes: Array) -> int:
        """What the largest row takes on its way to the layers."""
        return 0

    def budgeted_bytes(self, sizes: Array, is_cpu: bool, waiting: int = 2 * _AHEAD_ON_A_CPU) -> int:
        return self.device_bytes(sizes) + (self.host_bytes(sizes, waiting) if is_cpu else 0)


@dataclass
class ImageDecoder(RowDecoder):
    source: MediaSource
    augment: str = "none"

    def __post_init__(self) -> None:
        from PIL import Image

        self._shape = self._pixels(Image.new("RGB", (64, 64))).shape

    def tokens(self, sizes: Array) -> Rows:
        config = getattr(self.source.config, "vision_config", self.source.config)
        patch = 16 if is_in_stages(config) else int(np.max(getattr(config, "patch_size", 16)))
        return np.full(len(sizes), 1 + math.prod(side // patch for side in self._shape[1:]))

    def decode(self, entry: Entry, draws: Sequence[float] | None = None) -> Inputs:
        image = images.read(entry[0][0])
        if draws is not None and self.augment != "none":
            image = images.augmented(image, draws, flips=self.augment == "crop-flip")
        return {"pixel_values": self._pixels(image)}

    def host_bytes(self, sizes: Array, rows: int) -> int:
        # A long image is scaled by its shorter side before it is cropped.
        scaled = sizes.max(1) / sizes.min(1) * 1.5 * math.prod(self._shape[1:])
        largest = int(np.maximum(sizes.prod(1, np.int64), scaled).max())
        return decoding_threads() * images.BYTES_A_PIXEL * largest + 4 * rows * math.prod(self._shape)

    def _pixels(self, image: Any) -> Array:
        return np.asarray(self.source.tokenizer(image, return_tensors="np")["pixel_values"][0], np.float32)


@dataclass
class AudioDecoder(RowDecoder):
    """It reads the first `seconds` of a clip."""

    source: MediaSource
    seconds: float = audio.WINDOW_SECONDS

    def tokens(self, sizes: Array) -> Rows:
        if self.source.is_whisper:
            return np.full(len(sizes), self.source.config.max_source_positions)
        return np.ceil(np.minimum(sizes[:, 0] / 1000, self.seconds) * FRAMES_A_SECOND).astype(np.int64).clip(2)

    def decode(self, entry: Entry, draws: Sequence[float] | None = None) -> Inputs:
        return self.features(audio.read(entry[0][0], self.seconds))

    def features(self, samples: audio.Samples) -> Inputs:
        processor, samples = self.source.tokenizer, np.pad(samples, (0, max(0, _FEWEST_SAMPLES - len(samples))))
        extractor = processor if self.source.head is Head.AUDIO_LABELS else processor.feature_extractor
        name = extractor.model_input_names[0]
        return {name: np.asarray(extractor(samples, sampling_rate=audio.RATE)[name][0], np.float32)}

    def host_bytes(self, sizes: Array, rows: int) -> int:
        """Whisper's spectrogram is half the size of its samples, and takes several times that to compute."""
        samples = 4 * int(self.tokens(sizes).max()) * audio.RATE // FRAMES_A_SECOND
        return (rows + 10 * decoding_threads()) * samples

    def device_bytes(self, sizes: Array) -> int:
        if self.source.is_whisper:
            return 0
        config, samples = self.source.config, int(self.tokens(sizes).max()) * audio.RATE // FRAMES_A_SECOND
        return 4 * _CONVOLUTION_COPIES * config.conv_dim[0] * samples // config.conv_stride[0]


@dataclass
class DecodedRows:
    """`entries` gives those of rows that are in ascending order."""

    decoder: RowDecoder
    entries: Callable[[Rows], Iterable[Entry]]
    is_cpu: bool = True
    _ahead: dict[tuple[int, int], dict[int, Future[Inputs]]] = field(default_factory=dict)

    @classmethod
    def of_splits(cls, decoder: RowDecoder, splits: DatasetSplits, is_cpu: bool) -> "DecodedRows":
        return cls(decoder, lambda rows: (one for part in splits.examples(rows) for one in entries_of(part)), is_cpu)

    @classmethod
    def of(cls, decoder: RowDecoder, entries: Sequence[Entry]) -> "DecodedRows":
        return cls(decoder, lambda rows: (entries[row] for row in rows))

    def at(self, rows: Rows) -> "DecodedRows":
        """With only these, numbered from 0."""
        known = dict(zip(np.unique(rows).tolist(), self.entries(np.unique(rows)), strict=True))
        return DecodedRows.of(self.decoder, [known[row] for row in rows.tolist()])

    def read_ahead(self, rows: Rows, rng_key: keys.RngKey) -> None:
        self._ahead = {key: own for key, own in self._ahead.items() if key[1] >= rng_key.step - 1}
        if (key := (rng_key.seed, rng_key.step)) not in self._ahead:
            self._ahead[key] = self._start(rows[: _AHEAD_ON_A_CPU if self.is_cpu else _AHEAD], rng_key)

    def take(self, rows: Rows, rng_key: keys.RngKey | None = None) -> list[Inputs]:
        ahead = self._ahead.get((rng_key.seed, rng_key.step), {}) if rng_key else {}
        started = {row: ahead.pop(row) for row in {*rows.tolist()} & ahead.keys()}
        started |= self._start(rows[~np.isin(rows, [*started])], rng_key)
        return [started[row].result() for row in rows.tolist()]

    def _start(self, rows: Rows, rng_key: keys.RngKey | None) -> dict[int, Future[Inputs]]:
        def draws(row: int) -> list[float] | None:
            return keys.uniform(rng_key.seed, keys.CROP, rng_key.step, row, np.arange(5)).tolist() if rng_key else None

        rows = np.unique(rows)
        given = zip(rows.tolist(), self.entries(rows), strict=True)
        return {row: _pool().submit(self.decoder.decode, entry, draws(row)) for row, entry in given}


def entries_of(examples: Examples) -> list[Entry]:
    """Rows that are only predicted have no target."""
    return [
        *zip(examples.texts, examples.targets if len(examples.targets) else [None] * len(examples.texts), strict=True)
    ]


def sizes_of(splits: DatasetSplits) -> Array:
    return np.concatenate([scan.arrays["sizes"] for scan in (splits.data.training, splits.data.evaluation) if scan])


def decoding_threads() -> int:
    return min(_MOST_THREADS, threads.count())


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(decoding_threads(), "snugfit decoding")
