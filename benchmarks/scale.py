"""Time and memory from a run's call to the end of its first step, as a file grows tenfold."""

import csv
import json
import os
import random
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import markdown
from benchmarks.harness import MIB, run_python

ROW_COUNTS = (200_000, 2_000_000)
SUFFIXES = {"classification": "csv", "multi-label": "parquet", "tagging": "jsonl", "seq2seq": "csv"}


def rows(task: str, count: int) -> Iterator[dict[str, Any]]:
    """Each has 8 to 24 random words."""
    example = (files("snugfit") / "examples" / "support.csv").read_text(encoding="utf-8")
    generator, words = random.Random(0), sorted(set(example.replace(",", " ").replace('"', " ").split()))
    for _ in range(count):
        text = generator.choices(words, k=generator.randint(8, 24))
        if task == "tagging":
            yield {"text": " ".join(text), "tags": " ".join("B-name" if word.istitle() else "O" for word in text)}
        elif task == "seq2seq":
            yield {"text": " ".join(text), "summary": " ".join(text[:5])}
        else:
            labels = generator.sample(range(28), generator.randint(1, 1 + (task == "multi-label")))
            yield {"text": " ".join(text), "label": "|".join(f"topic{label}" for label in labels)}


def write(path: Path, table: Iterator[dict[str, Any]]) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        batches = [pyarrow.Table.from_pylist(part) for part in iter(lambda: list(islice(table, 10**5)), [])]
        return pyarrow.parquet.write_table(pyarrow.concat_tables(batches), path)
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            return file.writelines(json.dumps(row) + "\n" for row in table)
        first = next(table)
        csv.writer(file).writerows([first, first.values()])
        return csv.writer(file).writerows(row.values() for row in table)


def prepare(task: str, folder: Path) -> dict:
    sizes = []
    for count in ROW_COUNTS:
        path = folder / f"{count}.{SUFFIXES[task]}"
        write(path, rows(task, count))
        with patch.dict(os.environ, SNUGFIT_CACHE=str(folder)):
            first = run_python("-m", "benchmarks.first_step", path, task)
            cached = run_python("-m", "benchmarks.first_step", path, task)
        seconds = {"first_seconds": float(first.stdout), "cached_seconds": float(cached.stdout)}
        sizes.append({"rows": count, **seconds, "peak_mib": max(first.peak_bytes, cached.peak_bytes) / MIB})
    return {"sizes": sizes, "growth_mib": sizes[-1]["peak_mib"] - sizes[0]["peak_mib"]}


def size_table(figures: dict) -> str:
    cells = []
    for size in figures["classification"]["sizes"]:
        seconds = [f"{size['first_seconds']:.0f} s", f"{size['cached_seconds']:.0f} s"]
        cells.append([f"{size['rows']:,}", *seconds, f"{size['peak_mib']:.0f}"])
    header = ["Job", "Rows", "First run", "From the cache", "Peak memory, MiB"]
    return markdown.table(header, markdown.under("Classification, CSV", cells))


def growth(figures: dict) -> str:
    return markdown.paragraph(
        f"From {ROW_COUNTS[0]:,} to {ROW_COUNTS[-1]:,} rows, the peak grew by "
        f"{figures['multi-label']['growth_mib']:.0f} MiB for multi-label in Parquet, "
        f"{figures['tagging']['growth_mib']:.0f} MiB for NER in JSON Lines, and "
        f"{figures['seq2seq']['growth_mib']:.0f} MiB for seq2seq in CSV."
    )


PARTS = {task: partial(prepare, task) for task in SUFFIXES}
BLOCKS = {"table": size_table, "growth": growth}
