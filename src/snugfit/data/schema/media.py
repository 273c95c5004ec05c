"""Columns of images, audio or videos. Their paths are never read as texts unasked."""

import re
from collections.abc import Iterator, Mapping

from snugfit.config import Recipe
from snugfit.data.checks.findings import Finding
from snugfit.data.media.embedded import medium_of
from snugfit.data.schema import values
from snugfit.data.schema.values import Cells
from snugfit.data.table import Table, as_text
from snugfit.errors import DataError, listing
from snugfit.tasks.registry import all_specs

_FILE_NAMES = re.compile(r"(?i)(image|img|photo|audio|wav|file)s?[_ ]?(file)?[_ ]?(name|path)?|path")
_UNREADABLE = {"images": re.compile(r"<PIL\."), "audio": re.compile(r'.*(AudioDecoder|"sampling_rate":)')}


def media_columns(cells: Cells) -> dict[str, str]:
    """Those that hold images, audio or videos, or paths to them; each with which."""
    found = {}
    for name, column in cells.items():
        some = [
            as_text(cell[:1] if isinstance(cell, list) else cell).strip()[:1000] for cell in values.spread(column, 10)
        ]
        kinds = [_medium(text, bool(_FILE_NAMES.fullmatch(name))) for text in some]
        if kind := next((kind for kind in kinds if kind and kinds.count(kind) > 0.8 * len(kinds)), None):
            found[name] = kind
    return found


def _medium(text: str, is_named_as_file: bool) -> str | None:
    if kind := next((kind for kind, pattern in _UNREADABLE.items() if pattern.match(text)), None):
        return kind
    # A text may end in a link to a picture.
    return medium_of(text) if "\n" not in text and (is_named_as_file or text.count(" ") < 4) else None


def refuse_media(table: Table, media: Mapping[str, str], task: str | None) -> None:
    """For a table that no task can read them from."""
    needs = {
        "images": "Name a column of labels with --label, or for image-chat give conversations with image parts.",
        "audio": "Name a column of labels or transcripts with --label.",
    }
    for name, kind in media.items():
        fix = needs.get(kind, "snugfit trains on text, images and audio.")
        if task and (suited := [spec.name for spec in all_specs() if spec.medium == kind]):
            fix = f"{task} reads text, so leave out --task, or give one of {listing(suited)}."
        raise DataError(
            f"Column {name!r} of {table.name} holds {kind}, or paths to such files. {fix} If other columns hold a "
            "text and its target, name them with --text and --label."
        )


def unused_media(table: Table, media: Mapping[str, str], recipe: Recipe) -> Iterator[Finding]:
    for name, kind in {}.items() if recipe.text else media.items():
        text = f"{table.name}: column {name!r} holds {kind}, which the model does not see."
        advice = " To train on that column, name it with --text and give a --task for it." * (kind != "videos")
        yield Finding("unused-media", "warning", text + advice, table.name)
