"""An image as upright RGB, whatever its file's mode."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from snugfit.data.checks.findings import BadRow
from snugfit.data.media.files import MediaRow, data_uri, name_of, opened
from snugfit.errors import SnugfitError
from snugfit.utils import extras

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 64_000_000
BYTES_A_PIXEL = 16
"""Held at once while an image is decoded and resized."""
# Pillow hands some others, such as EPS, to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_PREVIEW_SIDE = 224
_LEAST_CROPPED_AREA, _MOST_STRETCH = 0.5, 4 / 3
# Processors scale an image by its shorter side, so a sliver would grow without limit.
_MOST_ASPECT = 200


def describe(location: str) -> MediaRow:
    """It decodes the whole file, so that one that is cut short shows now."""
    with _opened(location) as image:
        sizes = image.size
        image.draft(None, (1, 1))
        image.load()
    return MediaRow.of(location, sizes)


def read(location: str) -> Image:
    """What is transparent becomes white."""
    from PIL import Image, ImageOps

    with _opened(location) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to its lowest 8 bits.
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def augmented(image: Image, draws: Sequence[float], flips: bool) -> Image:
    """A random part, stretched to the whole's proportions. `draws` are five numbers from 0 to 1."""
    from PIL import Image, ImageOps

    area, stretch = 1 - (1 - _LEAST_CROPPED_AREA) * draws[0], _MOST_STRETCH ** (2 * draws[1] - 1)
    width, height = (min(1, math.sqrt(area * stretch**way)) for way in (1, -1))
    left, top = (1 - width) * draws[2], (1 - height) * draws[3]
    box = left * image.width, top * image.height, (left + width) * image.width, (top + height) * image.height
    part = image.resize(image.size, Image.Resampling.BICUBIC, box)
    return ImageOps.mirror(part) if flips and draws[4] < 0.5 else part


def preview(location: str) -> str:
    """A small copy, as a data URI."""
    (image := read(location)).thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    return as_uri(image, "jpeg")


def as_uri(image: Image, kind: str) -> str:
    image.save(content := io.BytesIO(), kind, exif=image.getexif())
    return data_uri(f"image/{kind}", content.getvalue())


@contextmanager
def _opened(location: str) -> Iterator[Image]:
    """Only the header has been read."""
    library, name = extras.require("PIL.Image", "image", "Reading images"), name_of(location)
    warnings.filterwarnings("ignore", category=library.DecompressionBombWarning)  # The limit here is lower.
    too_large = BadRow(f"{name} has more than the limit of {MOST_PIXELS:,} pixels. Scale it down.", "huge-file")
    try:
        with opened(location) as file, library.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            if max(image.size) > _MOST_ASPECT * min(image.size):
                raise BadRow(f"{name} is more than {_MOST_ASPECT} times as long as it is wide. Crop it.", "huge-file")
            yield image
    except library.DecompressionBombError:
        raise too_large from None
    except (SnugfitError, MemoryError):
        raise
    except Exception as error:  # Each decoder fails with errors of its own.
        cause = "no known format" if isinstance(error, library.UnidentifiedImageError) else str(error)
        raise BadRow(
            f"{name} cannot be read as an image ({cause}). Save it again as JPEG, PNG, WebP, GIF, BMP or TIFF, or "
            "remove it.",
            "corrupt-file",
        ) from None
