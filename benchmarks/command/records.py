"""Stored results: a JSON file for each benchmark, with a record for each of its parts.

A record has the keys of `provenance.current`, and `figures`. If `transcribed` is set, no run wrote it: its figures were
copied from the docs' account of an earlier run, and what those did not state is null or left out.
"""

import json
from pathlib import Path

from filelock import FileLock

from benchmarks.command import provenance

RESULTS = provenance.ROOT / "benchmarks" / "results"


def read(folder: Path, benchmark: str) -> dict[str, dict]:
    path = folder / f"{benchmark}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}


def store(folder: Path, benchmark: str, part: str, figures: dict) -> Path:
    """Replace that part's record. Another process may be storing another part."""
    record = provenance.current() | {"figures": figures}
    path = folder / f"{benchmark}.json"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".snugfit.lock"):
        records = read(folder, benchmark) | {part: record}
        staged = path.with_suffix(".partial")
        staged.write_text(json.dumps(records, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        staged.replace(path)
    return path
