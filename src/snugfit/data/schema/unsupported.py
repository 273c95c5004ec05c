"""Data for tasks that snugfit does not have. It is named as such, and never read as some other task unasked."""

import re
from collections.abc import Iterator, Mapping

from snugfit.config import Recipe
from snugfit.data.checks.findings import Finding
from snugfit.data.schema import values
from snugfit.data.schema.values import Cells
from snugfit.data.table import Table, as_text
from snugfit.errors import DataError

_PATH = r"^[^\n]{{0,500}}\.({})([?#]\S*)?$"
_MEDIA = {
    "images": _PATH.format("jpe?g|png|gif|bmp|webp|tiff?|heic") + r"|^data:image/|^<PIL\.|^\\x89PNG|^\\xff\\xd8\\xff",
    "audio": _PATH.format("wav|mp3|flac|ogg|opus|m4a|aac|sph") + r'|^data:audio/|AudioDecoder|"sampling_rate":|^RIFF',
    "videos": _PATH.format("mp4|avi|mov|mkv|webm") + "|VideoDecoder",
}
_STORED_FILE = re.compile(r'\{"(bytes|path|array)": ')


def media_columns(cells: Cells) -> dict[str, str]:
    """Those that hold images, audio or videos, or paths to them; each with which."""
    found = {}
    for name, column in cells.items():
        some = [as_text(cell[:1] if isinstance(cell, list) else cell).strip() for cell in values.spread(column, 10)]
        # A text may end in a link to a picture.
        some = [text[:1000] if text.count(" ") < 4 or text[0] in "{<\\" else "" for text in some]
        for kind, pattern in _MEDIA.items():
            if sum(bool(re.search(pattern, text, re.IGNORECASE)) for text in some) > 0.8 * len(some):
                found[name] = kind
        if some and all(map(_STORED_FILE.match, some)) and any('"bytes": ' in text for text in some):
            found.setdefault(name, "images or audio")
    return found


def refuse_media(table: Table, media: Mapping[str, str]) -> None:
    for name, kind in media.items():
        raise DataError(
            f"Column {name!r} of {table.name} holds {kind}, or paths to such files. snugfit trains on text alone. "
            "If other columns hold a text and its target, name them with --text and --label."
        )


def unused_media(table: Table, media: Mapping[str, str], recipe: Recipe) -> Iterator[Finding]:
    for name, kind in {}.items() if recipe.text else media.items():
        text = f"{table.name}: the {kind} in column {name!r} cannot be used, so the model sees only the text."
        yield Finding("unused-media", "warning", text, table.name)
