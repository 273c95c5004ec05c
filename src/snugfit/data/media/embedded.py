"""An image or a clip that a table holds itself, as the text of a cell."""

import re
import sys
from typing import Any

_SIGNATURES = {
    "image/*": re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\0|MM\0\*", re.DOTALL),
    "audio/*": re.compile(rb"RIFF....WAVE|fLaC[\0\x80]|OggS\0|ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.DOTALL),
}
SUFFIXES = {
    "images": "jpe?g|png|gif|bmp|webp|tiff?|heic",
    "audio": "wav|mp3|flac|ogg|opus|m4a|aac|sph",
    "videos": "mp4|avi|mov|mkv|webm",
}
"""Some cannot be read. They are listed so that such a file is named as that, and not passed over."""


def medium_of(name: str) -> str | None:
    """By the suffix of a path or a URL, or the type of a data URI."""
    if name.startswith("data:"):
        return {"data:image": "images", "data:audio": "audio", "data:video": "videos"}.get(name[:10])
    return next((kind for kind, ends in SUFFIXES.items() if re.search(rf"(?i)\.({ends})([?#]\S*)?$", name)), None)


def is_stored_file(value: dict[Any, Any]) -> bool:
    """As `datasets` stores one."""
    return isinstance(value.get("bytes"), bytes) or {"array", "sampling_rate"} <= value.keys()


def location_of(value: Any) -> str | None:
    """For a file's bytes, a Pillow image, or a cell of an Image or Audio feature. None for anything else."""
    if isinstance(value, bytes):
        from snugfit.data.media.files import data_uri

        return next((data_uri(kind, value) for kind, start in _SIGNATURES.items() if start.match(value)), None)
    if isinstance(value, dict):
        return _of_feature(value)
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        from snugfit.data.media import images

        return images.as_uri(value, "tiff" if value.mode in ("CMYK", "YCbCr", "I", "F") else "png")
    return None


def _of_feature(value: dict[Any, Any]) -> str | None:
    if isinstance(content := value.get("bytes"), bytes):
        from snugfit.data.media.files import data_uri

        return location_of(content) or data_uri("application/octet-stream", content)
    if is_stored_file(value) and hasattr(value["array"], "__len__") and isinstance(value["sampling_rate"], int):
        from snugfit.data.media import audio

        return audio.as_uri(value["array"], value["sampling_rate"])
    return path if value.keys() <= {"bytes", "path"} and medium_of(path := str(value.get("path"))) else None
