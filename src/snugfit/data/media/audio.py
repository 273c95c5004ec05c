"""A clip as mono samples at 16 kHz, whatever its file's rate and channels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.data.checks.findings import BadRow
from snugfit.data.media.files import MediaRow, data_uri, name_of, opened
from snugfit.utils import extras

Samples = NDArray[np.float32]
RATE = 16_000
WINDOW_SECONDS = 30
"""The most that a model reads at once."""
MOST_SECONDS = 3600
_MOST_RATE, _SAMPLES_A_BLOCK = 384_000, 2**18
_PREVIEW_SECONDS = 10
# A long clip is cut where so many samples in a row are quietest, among a window's last ones.
_PAUSE, _SEARCHED = RATE // 5, 10 * RATE


def describe(location: str) -> MediaRow:
    """It decodes the whole file, so that a damaged one shows now."""
    with _opened(location) as file:
        frames, rate = sum(map(len, _blocks(file, location))), file.samplerate
    if not frames:
        raise BadRow(f"{name_of(location)} holds no sound. Remove it.", "corrupt-file")
    return MediaRow.of(location, (-(-1000 * frames // rate), rate))


def read(location: str, most_seconds: float = MOST_SECONDS) -> Samples:
    """The mean of its channels."""
    soxr, parts, most = extras.require("soxr", "audio", "Reading audio"), [], round(most_seconds * RATE)
    with _opened(location) as file:
        stream, count = soxr.ResampleStream(file.samplerate, RATE, 1), 0
        for block in _blocks(file, location):
            parts.append(block if file.samplerate == RATE else stream.resample_chunk(block))
            if (count := count + len(parts[-1])) >= most:
                break
    return np.concatenate([*parts, stream.resample_chunk(np.empty(0, np.float32), last=True)])[:most]


def windows(samples: Samples) -> Iterator[Samples]:
    """Parts that a model can read, which end in pauses so that no word is cut."""
    most = WINDOW_SECONDS * RATE
    while len(samples) > most:
        energy = np.square(samples[most - _SEARCHED : most], dtype=np.float64).cumsum()
        end = most - _SEARCHED + int((energy[_PAUSE:] - energy[:-_PAUSE]).argmin()) + _PAUSE // 2
        yield samples[:end]
        samples = samples[end:]
    yield samples


def preview(location: str) -> str:
    """Its start, as a data URI."""
    return as_uri(read(location, _PREVIEW_SECONDS), RATE, "ogg", "VORBIS")


def as_uri(samples: ArrayLike, rate: int, kind: str = "wav", encoding: str = "FLOAT") -> str:
    """Of samples with two axes, the shorter is the channels."""
    array, content = np.asarray(samples, np.float32), io.BytesIO()
    array = array.T if array.ndim == 2 and len(array) < array.shape[1] else array
    _library().write(content, array, rate, encoding, format=kind)
    return data_uri(f"audio/{kind}", content.getvalue())


def _library() -> Any:
    return extras.require("soundfile", "audio", "Reading audio")


def _blocks(file: Any, location: str) -> Iterator[Samples]:
    """A header may understate the length, so that is checked here too."""
    size, frames = max(1, min(_SAMPLES_A_BLOCK // file.channels, 16 * file.samplerate)), 0
    while len(block := file.read(size, "float32", always_2d=True)):
        _check_length(location, (frames := frames + len(block)) / file.samplerate)
        if not np.isfinite(block).all():
            raise BadRow(f"{name_of(location)} has samples that are NaN or infinite. Remove it.", "corrupt-file")
        yield block.mean(1)


def _check_length(location: str, seconds: float) -> None:
    if seconds > MOST_SECONDS:
        raise BadRow(
            f"{name_of(location)} is longer than the limit of {MOST_SECONDS // 60} minutes. Split it.", "huge-file"
        )


@contextmanager
def _opened(location: str) -> Iterator[Any]:
    library = _library()
    try:
        with opened(location) as raw, library.SoundFile(raw) as file:
            if file.samplerate > _MOST_RATE:
                raise BadRow(f"{name_of(location)} has a rate above {_MOST_RATE:,} Hz. Resample it.", "huge-file")
            _check_length(location, file.frames / file.samplerate * (file.frames < 2**62))  # Past that, it is unknown.
            yield file
    except library.LibsndfileError as error:
        raise BadRow(
            f"{name_of(location)} cannot be read as audio ({error.error_string.strip(' .')}). Save it again as WAV, "
            "FLAC, MP3 or Ogg, or remove it.",
            "corrupt-file",
        ) from None
