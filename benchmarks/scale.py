"""Time and memory from the command's start to the end of its first step, as a file grows tenfold.

python -m benchmarks.scale [--task classification|multi-label|tagging|seq2seq] [--format csv|jsonl|parquet]
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

MODEL, WRITER = "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"
EXAMPLES = Path(__file__).parents[1] / "src" / "snugfit" / "examples" / "support.csv"


def rows(task: str, count: int) -> Iterator[dict[str, Any]]:
    """Each has 8 to 24 random words."""
    generator, words = random.Random(0), sorted(set(EXAMPLES.read_text().replace(",", " ").replace('"', " ").split()))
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


def until_first_step(path: str, task: str) -> None:
    import snugfit

    train, started = snugfit.train, time.monotonic()

    def report(step: snugfit.Step) -> None:
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line).split()[1]
        print(json.dumps({"seconds": round(time.monotonic() - started, 1), "MiB": int(peak) // 1024}))
        sys.stdout.flush()
        os._exit(0)

    model = WRITER if task == "seq2seq" else MODEL
    # A model that writes is scored before its first step, which is no part of preparing.
    options = {"eval_size": 0} if task == "seq2seq" else {}
    train(path, model=model, task=task, out=f"{path}.run", overwrite=True, callbacks=[report], **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="classification")
    parser.add_argument("--format", default="csv")
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return until_first_step(options.child, options.task)
    with tempfile.TemporaryDirectory() as folder:
        for count in options.rows:
            write(path := Path(folder, f"{count}.{options.format}"), rows(options.task, count))
            for run in ("first", "second"):
                command = [sys.executable, "-m", "benchmarks.scale", "--task", options.task, "--child", str(path)]
                found = subprocess.check_output(command, env=os.environ | {"SNUGFIT_CACHE": folder}, text=True)
                print(f"{count:,} rows, {path.stat().st_size / 2**20:.0f} MiB, {run} run: {found.strip()}", flush=True)


if __name__ == "__main__":
    main()
