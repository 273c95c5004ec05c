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
    def numbers(seed: int) -> list[float]:
        runs = [figures[f"{name}-{seed}"] for name in ("snugfit", "setfit")]
        return [*(100 * run["scores"]["accuracy"] for run in runs), *(run["minutes"] for run in runs)]

    rows = {f"Draw {seed}": numbers(seed) for seed in DRAWS}
    rows["Mean"] = [*map(statistics.mean, zip(*rows.values(), strict=True))]
    header = ["", "snugfit, accuracy", "SetFit, accuracy", "snugfit, minutes", "SetFit, minutes"]
    return markdown.table(header, [[title, *(f"{number:.1f}" for number in row)] for title, row in rows.items()])


PARTS = {f"{name}-{seed}": partial(run, seed) for seed in DRAWS for name, run in (("snugfit", ours), ("setfit", peer))}
BLOCKS = {"table": table}
