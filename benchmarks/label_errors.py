"""Flip 5% of the tweets' training labels, and count how many of as many top-ranked rows are the flipped ones.

python -m benchmarks.label_errors [--model NAME] [--seed N] [--share 0.05] [--out DIR]
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import snugfit
from benchmarks.jobs import DATA
from snugfit.metrics.calibration import expected_error
from snugfit.runs.folder import RunFolder

TWEETS = DATA / "tweeteval-emotion"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=0.05)
    parser.add_argument("--out")
    options = parser.parse_args()
    with (TWEETS / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    generator, labels = random.Random(options.seed), sorted({row["label"] for row in rows})
    flipped = set(generator.sample(range(len(rows)), round(options.share * len(rows))))
    for place in sorted(flipped):
        rows[place]["label"] = generator.choice([label for label in labels if label != rows[place]["label"]])
    with tempfile.TemporaryDirectory() as folder:
        files = {"eval": TWEETS / "validation.csv", "test": TWEETS / "test.csv", "out": options.out or folder}
        run = snugfit.train(rows, model=options.model, overwrite=True, **files)
        with Path(run.path, "label-errors.csv").open(encoding="utf-8-sig", newline="") as file:
            ranked = [int(row["line"]) - 1 for row in csv.DictReader(file)]
        charts = RunFolder(run.path).details()["test"]["charts"]
        if flipped:
            found = len(flipped & set(ranked[: len(flipped)]))
            print(f"Flipped among the top {len(flipped)}: {found / len(flipped):.1%}")
        before, after = (expected_error(charts[name]) for name in ("uncalibrated", "calibration"))
        print(f"Test: macro F1 {run.metrics['test']['macro_f1']:.3f}; calibration error {before:.3f}, then {after:.3f}")


if __name__ == "__main__":
    main()
