"""A run's folder. It changes only files that snugfit wrote, and a kill at any moment leaves it usable."""

import json
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout

from snugfit.config.values import show_size
from snugfit.data.store import Arrays
from snugfit.errors import FolderError, listing
from snugfit.runs import manifest, steps
from snugfit.runs.record import Record
from snugfit.utils import files

log = logging.getLogger(__name__)
DETAILS, LABEL_ERRORS = _DETAILS = "details.json", "label-errors.csv"
# run.json is last: a folder that is being filled becomes a run, or a finished one, only once the rest is there.
_ENTRIES = ("model", "adapter", "metrics.json", *_DETAILS, steps.NAME, "log.jsonl", "checkpoints", "run.json")
_PRECOMPUTED = "precomputed.npz"
_LOCK, _READY = ".snugfit.lock", ".snugfit-ready"


class RunFolder:
    """`inputs` are the files that the run reads, which may lie inside it."""

    def __init__(self, path: str | os.PathLike[str], inputs: Collection[Path] = ()) -> None:
        self.inputs = inputs
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self._log = self.path / "log.jsonl"

    def current(self, entry: str) -> Path:
        """Where an entry is now. A kill during `staging` can leave the newest one waiting to move in."""
        waiting = self.path / _READY / entry
        return waiting if waiting.exists() else self.path / entry

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for one run. The system frees the lock if the process dies."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise FolderError(f"Another run is using {self.path}. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise FolderError(
                f"Cannot write in {self.path}: {error}. Choose another --out; to resume a run from a read-only "
                "folder, name that folder with --resume-from."
            ) from None
        try:
            self._move_in()
            yield
        finally:
            lock.release()
            with suppress(OSError):
                if made and not self.entries():
                    files.remove(self.path / _LOCK)
                    for folder in made:
                        folder.rmdir()

    def entries(self) -> list[str]:
        """Hidden files do not count: file managers and notebooks leave them everywhere."""
        return sorted(path.name for path in self.path.iterdir() if not path.name.startswith("."))

    def record(self) -> Record | None:
        """None if run.json is absent, or is not one that snugfit can have written."""
        try:
            return Record.from_json(files.read_json(self.current("run.json")), self.path)
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def require_record(self, advice: str) -> Record:
        if record := self.record():
            return record
        self.refuse_damaged_record()
        raise FolderError(f"{self.path} holds no run.json. {advice}")

    def refuse_damaged_record(self) -> None:
        """For a folder with no `record`, if its other files show that it is a run's."""
        has_checkpoint = any(self.checkpoints.glob("step-*/checksums.json"))
        if has_checkpoint or (self._log.exists() and self.checkpoints.is_dir()):
            way = "train it again with --resume, which continues from a checkpoint"
            raise FolderError(
                f"{self.path / 'run.json'} is {'damaged' if self.current('run.json').exists() else 'missing'}. Copy "
                f"the whole run folder again, or {way if has_checkpoint else 'train it again under another --out'}."
            )

    def damage(self) -> str | None:
        """What is wrong with a finished run's model or adapter."""
        folders = [self.current("model"), *filter(Path.is_dir, [self.current("adapter")])]
        return next(filter(None, map(manifest.damage, folders)), None)

    def metrics(self) -> dict[str, dict[str, float]]:
        path, record = self.current("metrics.json"), self.record()
        with suppress(OSError, ValueError):
            return files.read_json(path)
        if path.exists() or (record and record.status == "finished"):
            fault = "damaged" if path.exists() else "missing"
            log.warning(f"{path} is {fault}, so its scores are lost. To score the model again, use snugfit evaluate.")
        return {}

    def details(self) -> dict[str, Any]:
        """Empty for a run of an older format."""
        with suppress(OSError, ValueError):
            return files.read_json(self.current(DETAILS))
        return {}

    def precomputed(self) -> Arrays:
        """What the task worked out with the starting weights. Empty if that is lost."""
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(self.checkpoints / _PRECOMPUTED) as arrays:
            return dict(arrays)
        return {}

    def write_precomputed(self, arrays: Arrays) -> None:
        files.remove(path := self.checkpoints / _PRECOMPUTED)
        if arrays:
            with files.aside_of(path).open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
            files.publish(files.aside_of(path), path)

    def write_details(self, details: dict[str, Any]) -> None:
        files.write_text(self.path / DETAILS, json.dumps(details))

    def write_metrics(self, metrics: dict[str, dict[str, float]]) -> None:
        files.write_json(self.path / "metrics.json", metrics)

    def write_record(self, record: Record) -> None:
        files.write_json(self.path / "run.json", record.to_json())

    def refuse_foreign_entries(self, *, adapter: bool) -> None:
        """Before a run takes over the folder: nothing of the user's may have the name of something it writes."""
        ours = set(_ENTRIES) if self.record() or any(self.checkpoints.glob("step-*/checksums.json")) else set()
        ours -= {name for name in ("model", "adapter") if not (self.path / name / manifest.NAME).exists()}
        ours -= set() if self._has_details else set(_DETAILS)
        ours |= set() if adapter else {"adapter"}
        if foreign := [name for name in self.entries() if name in _ENTRIES and name not in ours]:
            raise FolderError(
                f"{self.path} holds {listing(foreign)}, which snugfit did not write and will not replace. Move the "
                "files away, or choose another --out."
            )

    @property
    def _has_details(self) -> bool:
        """Before format 3, a file with the name of one of them was the user's."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            if files.read_json(self.path / "run.json")["format_version"] >= 3 and self.details():
                return True
        return (self.path / steps.NAME).exists()

    def require_space(self, needed: float) -> None:
        """`needed` includes the checkpoints that are already there."""
        held = sum(path.stat().st_size for path in self.checkpoints.glob("step-*/*.safetensors"))
        free = shutil.disk_usage(self.path).free
        if free + held < needed:
            raise FolderError(
                f"The checkpoints and the model need {show_size(needed - held)} in {self.path}, and {show_size(free)} "
                "is free. Free some space, choose another --out, or lower --keep-checkpoints."
            )

    def cut_log(self, steps: int) -> None:
        """Drop the lines of the steps that will be run again."""
        with self._log.open("ab+") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in islice(file, steps) if line.endswith(b"\n")))

    def append_log(self, lines: list[dict[str, Any]]) -> None:
        """All of the lines or, on a full disk, none."""
        with self._log.open("ab", buffering=0) as file:
            size, text = file.tell(), "".join(json.dumps(line) + "\n" for line in lines).encode()
            if file.write(text) < len(text):
                file.truncate(size)
                raise OSError("No space left on device")

    def sync_log(self) -> None:
        files.sync(self._log)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Entries written in the given folder replace the run's own, all or none."""
        aside = files.aside_of(self.path / _READY)
        files.remove(aside)
        try:
            aside.mkdir()
            yield aside
            files.publish(aside, self.path / _READY)
        finally:
            files.remove(aside)
        self._move_in()

    def copy_from(self, source: "RunFolder") -> None:
        try:
            with self.staging() as aside:
                for entry in _ENTRIES:
                    if source.current(entry).exists():
                        files.copy(source.current(entry), aside / entry)
        except OSError as error:
            raise FolderError(f"Cannot copy the run to {self.path}: {error}. Free some disk space.") from None

    def _move_in(self) -> None:
        """Safe to repeat, so the next claim finishes what a kill interrupted."""
        ready = self.path / _READY
        if (ready / "model").exists():
            self._retire("model")
            if self._has_details:
                files.remove(self.path / DETAILS)
            if (ready / "adapter").exists() or (self.path / "adapter" / manifest.NAME).exists():
                self._retire("adapter")
        for entry in [*(path.name for path in ready.glob("label-errors-*.csv")), *_ENTRIES]:
            if (ready / entry).exists():
                (ready / entry).replace(self.path / entry)
        files.sync(self.path)
        files.remove(ready)

    def _retire(self, entry: str) -> None:
        """Take away what snugfit wrote in a folder. The user's own files in it join what replaces it."""
        old, ready = self.path / entry, self.path / _READY
        if old.exists():
            # A card that the user has changed gets no new one, and stays.
            written = manifest.written(old) - {"README.md"}
            for path in old.iterdir():
                if path.name not in written and not (ready / entry / path.name).exists():
                    (ready / entry).mkdir(exist_ok=True)
                    path.rename(ready / entry / path.name)
            old.rename(ready / f"replaced-{entry}")
