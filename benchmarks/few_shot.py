"""Banking77 with 8 rows a class: snugfit's defaults beside SetFit, from the same model.

Each run has one thread. Its time is the processor's, from the command to the test score. SETFIT_PYTHON names the Python
of an environment that has setfit, if this one does not.
"""

import os
import random
import statistics
from functools import partial
from pathlib import Path

from benchmarks import data, jobs, markdown
from benchmarks.data.rows import read_csv, write_jsonl
from benchmarks.defaults import timed_scores

ROWS_A_CLASS, DRAWS = 8, (0, 1, 2)


def drawn(folder: Path, seed: int) -> Path:
    by_label: dict[str, list[dict]] = {}
    for row in read_csv(data.path("banking77/train.csv")):
        by_label.setdefault(row["category"], []).append(row)
    generator = random.Random(seed)
    rows = [row for own in by_label.values() for row in generator.sample(own, ROWS_A_CLASS)]
    return write_jsonl(folder / "train.jsonl", rows)


def ours(seed: int, folder: Path) -> dict:
    options = ["--test", data.path("banking77/test.csv"), "--model", jobs.MINILM, "--out", folder / "run", "--json"]
    return timed_scores("snugfit", "train", drawn(folder, seed), *options)


def peer(seed: int, folder: Path) -> dict:
    given = jobs.MINILM, drawn(folder, seed), data.path("banking77/test.csv")
    return timed_scores("benchmarks.few_shot_peer", *given, python=os.environ.get("SETFIT_PYTHON"))


def table(figures: dict) -> str:
    """A draw that was not run has empty cells, and leaves no mean."""

    def cells(seeds: tuple[int, ...]) -> list[str]:
        found = []
        for read in (lambda run: 100 * run["scores"]["accuracy"], lambda run: run["minutes"]):
            for name in ("snugfit", "setfit"):
                runs = [figures.get(f"{name}-{seed}") for seed in seeds]
                found.append(f"{statistics.mean(map(read, runs)):.1f}" if all(runs) else "")
        return found

    rows = [*([f"Draw {seed}", *cells((seed,))] for seed in DRAWS), ["Mean", *cells(DRAWS)]]
    return markdown.table(["", "snugfit, accuracy", "SetFit, accuracy", "snugfit, minutes", "SetFit, minutes"], rows)


PARTS = {f"{name}-{seed}": partial(run, seed) for seed in DRAWS for name, run in (("snugfit", ours), ("setfit", peer))}
BLOCKS = {"table": table}
