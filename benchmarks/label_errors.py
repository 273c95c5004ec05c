"""Flip 5% of the tweets' training labels, and count how many of as many top-ranked rows are the flipped ones."""

import csv
import json
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import snugfit
from benchmarks import data, jobs, markdown
from benchmarks.data.rows import records

FLIPPED_ROWS = 163


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    seed: int
    flips: bool = True


CASES = {
    "seed-0": Case("Flipped, seed 0", jobs.DISTILBERT, 0),
    "seed-1": Case("Flipped, seed 1", jobs.DISTILBERT, 1),
    "roberta": Case("Flipped, seed 1, roberta-base", jobs.ROBERTA, 1),
    "clean": Case("Unchanged", jobs.DISTILBERT, 0, flips=False),
}


def flip_labels(rows: list[dict], seed: int) -> set[int]:
    """Return the places of the rows that it has changed."""
    generator, labels = random.Random(seed), sorted({row["label"] for row in rows})
    flipped = set(generator.sample(range(len(rows)), FLIPPED_ROWS))
    for place in sorted(flipped):
        rows[place]["label"] = generator.choice([label for label in labels if label != rows[place]["label"]])
    return flipped


def calibration_error(bins: list[list[float]]) -> float:
    """Each bin has its mean confidence, its accuracy and its rows."""
    gaps = sum(abs(confidence - accuracy) * rows for confidence, accuracy, rows in bins)
    return gaps / sum(rows for _, _, rows in bins)


def train(case: Case, folder: Path) -> dict:
    rows = records(jobs.TRAIN_TWEETS)
    flipped = flip_labels(rows, case.seed) if case.flips else set()
    files = {"eval": data.path(jobs.VALIDATION_TWEETS), "test": data.path(jobs.TEST_TWEETS)}
    run = snugfit.train(rows, model=case.model, out=folder / "run", **files)
    charts = json.loads((run.path / "details.json").read_text(encoding="utf-8"))["test"]["charts"]
    figures = {
        "calibration_error_before": calibration_error(charts.get("uncalibrated", charts["calibration"])),
        "calibration_error_after": calibration_error(charts["calibration"]),
    }
    if flipped:
        with (run.path / "label-errors.csv").open(encoding="utf-8-sig", newline="") as file:
            ranked = [int(row["line"]) - 1 for row in csv.DictReader(file)]
        figures["flipped_among_top"] = len(flipped & set(ranked[:FLIPPED_ROWS])) / FLIPPED_ROWS
    return figures


def table(figures: dict) -> str:
    rows = []
    for part, case in CASES.items():
        own = figures[part]
        found = f"{own['flipped_among_top']:.0%}" if case.flips else ""
        rows.append([case.title, found, f"{own['calibration_error_before']:.3f}, {own['calibration_error_after']:.3f}"])
    header = ["Training labels", f"Flipped rows among the top {FLIPPED_ROWS}", "Test ECE before and after calibration"]
    return markdown.table(header, rows)


PARTS = {name: partial(train, case) for name, case in CASES.items()}
BLOCKS = {"table": table}
