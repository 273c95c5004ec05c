"""A folder of tensors and one JSON document: written aside, checksummed, synced, then renamed."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from snugfit.engine import parts
from snugfit.utils import files

Tensors = Iterable[tuple[str, Tensor]]
# Only one shard is in memory at a time, beyond the tensors that were there already.
SHARD_BYTES = 16 * 2**20
_SMALL_BYTES = 4096
_CHECKSUMS = "checksums.json"
_PARTS = "parts"


class Damaged(Exception):
    """A folder's files are not those that were written."""


@dataclass(frozen=True)
class Parts:
    """A folder that several processes have written, and its files' checksums by name."""

    folder: Path
    checksums: dict[str, str]


def write(
    folder: Path, tensors: Tensors, document: dict[str, Any], include: Path | None = None, cut: Parts | None = None
) -> None:
    """`include` is another such folder, linked in as `best/`; `cut` is moved in. OSError leaves nothing behind."""
    aside = files.aside_of(folder)
    files.remove(aside)
    try:
        aside.mkdir(parents=True)
        for number, shard in enumerate(_shards(tensors)):
            save_file(shard, aside / f"tensors-{number:04}.safetensors")
            shard.clear()
        (aside / "state.json").write_text(json.dumps(document), encoding="utf-8")
        checksums = {path.name: checksum(path) for path in sorted(aside.iterdir())}
        if cut:
            cut.folder.rename(aside / _PARTS)
            checksums |= {f"{_PARTS}/{name}": value for name, value in cut.checksums.items()}
        if include:
            files.copy(include, aside / "best", link=True)
            checksums |= {f"best/{name}": value for name, value in files.read_json(include / _CHECKSUMS).items()}
            checksums[f"best/{_CHECKSUMS}"] = checksum(include / _CHECKSUMS)
        (aside / _CHECKSUMS).write_text(json.dumps(checksums, indent=2), encoding="utf-8")
        files.remove(folder)
        files.publish(aside, folder)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    finally:
        files.remove(aside)


def verify(folder: Path) -> dict[str, Any]:
    """Return the folder's document, or raise Damaged."""
    try:
        for name, expected in files.read_json(folder / _CHECKSUMS).items():
            if checksum(folder / name) != expected:
                raise Damaged(f"{name} does not match its checksum")
        return files.read_json(folder / "state.json")
    except (OSError, ValueError, AttributeError) as error:
        raise Damaged(str(error)) from None


def read(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("tensors-*.safetensors")):
        yield from load_file(path).items()
    if (folder / _PARTS).is_dir():
        yield from parts.read(folder / _PARTS)


def _shards(tensors: Tensors) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        shard[name] = tensor.detach().cpu().contiguous()
        if shard[name].untyped_storage().nbytes() != tensor.nbytes or tensor.nbytes <= _SMALL_BYTES:
            shard[name] = shard[name].clone()  # safetensors refuses views of one buffer, and a table that is shared.
        size += tensor.nbytes
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
