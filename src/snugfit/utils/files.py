"""Writes that a crash or a power cut leaves either whole or absent."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    is_folder = path.is_dir()
    # Windows and some network drives cannot sync a folder.
    with suppress(*([OSError] if is_folder else [])):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(aside: Path, path: Path) -> None:
    """Give a finished file or folder its real name."""
    for part in [*(aside.rglob("*") if aside.is_dir() else []), aside]:
        sync(part)
    aside.replace(path)
    sync(path.parent)


def aside_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    aside = aside_of(path)
    try:
        aside.write_text(text, encoding="utf-8")
        publish(aside, path)
    finally:
        remove(aside)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def copy(source: Path, target: Path, *, link: bool = False) -> None:
    """Copy a file or a folder without its permissions, so that a copy of a read-only one can be changed."""
    if source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            copy(child, target / child.name, link=link)
        return
    if link:
        with suppress(OSError):
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)
