"""A row of images or audio: its files, checked, and its target."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from snugfit.data.checks.findings import BadRow
from snugfit.data.conversations import Conversation, Turn, is_trained, read_history, read_turns
from snugfit.data.media import audio, images
from snugfit.data.media.embedded import location_of
from snugfit.data.media.files import MediaRow, is_inline, locate
from snugfit.data.table import Cell, Origin, Row, Table, as_list, as_text, to_text
from snugfit.tasks.media.schema import IMAGE_COLUMNS, PLACEHOLDER

MEDIA: dict[str | None, Any] = {"images": images, "audio": audio}
"""Each has `describe`, `read` and `preview`."""


@contextmanager
def placed(where: str) -> Iterator[None]:
    """Inside, a bad file's error gets its row's place."""
    try:
        yield
    except BadRow as error:
        text = str(error)
        raise BadRow(f"{where}: {text}" if where else text[0].upper() + text[1:], error.kind) from None


def read_file(table: Table, column: str, medium: str | None, row: Row) -> MediaRow:
    number, cell = row[0], row[1][column]
    with placed("" if table.unit == "file" else table.where(number)):
        if isinstance(cell, list) and len(cell) > 1:
            raise BadRow("the cell lists several files. Give each a row of its own.")
        return MEDIA[medium].describe(locate(as_text(cell), _folder(table, number)))


def read_transcript(table: Table, column: str, row: Row) -> list[str]:
    if not (text := " ".join(as_text(row[1][column]).split())):
        raise BadRow(
            f"{table.where(row[0])}: the transcript in column {column!r} is empty. Fill it in, or remove the row.",
            "missing-label",
        )
    return [text]


def read_conversation(table: Table, column: str, row: Row) -> list[Turn]:
    """An image part that names no file takes the next one of the row's images column, and so does LLaVA's <image>."""
    number, cells = row
    cell: Cell = next((cells[name] for name in IMAGE_COLUMNS if cells.get(name)), [])
    given = [name for name in as_list(cell) or [as_text(cell)] if name.strip()]
    turns = read_turns(cells[column], where := table.where(number), with_images=True)
    for turn in turns if given else ():
        if turn["role"] == "user" and isinstance(turn["content"], str) and PLACEHOLDER in turn["content"]:
            turn["content"] = _parts(turn["content"])
    parts = [*image_parts(turns)]
    unnamed = [part for part in parts if not part["image"]]
    with placed(where):
        if len(unnamed) != len(given):
            raise BadRow(
                f"the turns have places for {len(unnamed)} images, and the row gives {len(given)}. Give one part "
                '{"type": "image"} for each.'
            )
        for part, name in zip(unnamed, given, strict=True):
            part["image"] = name
        for part in parts:
            part["image"] = locate(part["image"], _folder(table, number))
    return turns


def conversation_row(turns: list[Turn]) -> MediaRow:
    """Its location is the conversation, and its sizes are its turns and the longest side of its images."""
    digests, longest = [], 0
    for part in image_parts(turns):
        found = images.describe(part["image"])
        part["size"] = int(found.first_size), int(found.second_size)
        digests.append(found.digest)
        longest = max(longest, *part["size"])
    content = json.dumps([digests, [[turn["role"], text_of(turn), turn.get("weight")] for turn in turns]])
    digest = hashlib.sha256(content.encode()).hexdigest()
    return MediaRow(Conversation(turns).to_text(), digest, str(longest), str(len(turns)))


def read_chat(table: Table, column: str, row: Row) -> tuple[MediaRow, list[str]]:
    turns = read_conversation(table, column, row)
    with placed(table.where(row[0])):
        if len(turns) < 2 or not is_trained(turns[-1]):
            raise BadRow("the conversation does not end with an answer to learn. Add the assistant's turn.")
        if is_trained(turns[0]) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            raise BadRow("image-chat takes no tool calls, and no answer as a first turn. Remove the row.")
        return conversation_row(turns), [turns[-1]["content"]]


def location_of_input(given: Any) -> str:
    """Of a path, a file's bytes, a Pillow image, or samples with their rate."""
    if not (location := str(given) if isinstance(given, str | PathLike) else location_of(given)):
        raise BadRow(
            f"cannot read a {type(given).__name__}. Give a path, a file's bytes, a Pillow image, or audio as "
            '{"array": samples, "sampling_rate": rate}.'
        )
    return locate(location, None)


def conversation_of_input(given: Any) -> list[Turn]:
    """A text is a question with no image."""
    turns = read_history(
        [{"role": "user", "content": given}] if isinstance(given, str) else [*given], "The input", True
    )
    for part in image_parts(turns):
        part["image"] = locate(part["image"], None)
    return turns


def file_names(row: Sequence[str]) -> list[str]:
    """For a report, which holds no absolute path."""
    return [] if is_inline(row[0]) else ["/".join(Path(to_text(row[0])).parts[-2:])]


def image_parts(turns: list[Turn]) -> Iterator[dict[str, Any]]:
    contents = (turn["content"] for turn in turns if isinstance(turn["content"], list))
    return (part for content in contents for part in content if part["type"] == "image")


def text_of(turn: Turn) -> str:
    content = turn["content"]
    return content if isinstance(content, str) else " ".join(part.get("text", "[image]") for part in content)


def _parts(text: str) -> list[dict[str, str]]:
    parts = []
    for place, piece in enumerate(text.split(PLACEHOLDER)):
        parts += [{"type": "image", "image": ""}] * bool(place)
        parts += [{"type": "text", "text": piece.strip("\n")}] * bool(piece.strip())
    return parts


def _folder(origin: Origin, number: int) -> Path:
    """Rows that are given in code have no file, so their paths start from the working folder."""
    return Path(origin.place(number)[0]).parent
