"""Trials of the default recipe on samples of 2,000 training rows, and of the rate for tagging.

A quarter of each sample is held out and scored. No test file is read. Each trial gives the score of its best
evaluation, of its last weights, and of the mean of the weights over its last third.
"""

from functools import partial
from pathlib import Path

import snugfit
from benchmarks import data, jobs, markdown
from benchmarks.recipe_patches import rates_by_depth, scoring_other_weights

SAMPLE = 2000
SETS = {
    "tweets": ("tweeteval-emotion/train.csv", "macro_f1"),
    "banking77": ("banking77/train.csv", "accuracy"),
    "stsb": ("stsb/stsb-en-train.csv", "pearson"),
}
TRIALS = {
    "1e-4": {"lr": 1e-4},
    "2e-4": {"lr": 2e-4},
    "4e-4": {"lr": 4e-4},
    "longer": {"lr": 2e-4, "epochs": 6},
    "head": {"lr": 2e-4, "head_factor": 10},
    "decay": {"lr": 4e-4, "decay": 0.8},
    "batch": {"lr": 2e-4, "batch_size": 16},
    "no-warmup": {"lr": 2e-4, "warmup": 0},
}
TAGGING_TRIALS = {"defaults": {}, "2e-4": {"lr": 2e-4}, "1e-4": {"lr": 1e-4}}
# Each row's title, its trial, and the weights that it scores.
ROWS = [
    ("Rate 1e-4", "1e-4", "best"),
    ("Rate 2e-4", "2e-4", "best"),
    ("Rate 4e-4", "4e-4", "best"),
    ("2e-4, 6 epochs", "longer", "best"),
    ("2e-4, batch 16", "batch", "best"),
    ("2e-4, no warm-up", "no-warmup", "best"),
    ("2e-4, output layer at 10 times the rate", "head", "best"),
    ("The same: the last weights, not the best", "head", "last"),
    ("The same: the mean of the last third's weights", "head", "averaged"),
    ("4e-4, each lower layer at 0.8 times the rate", "decay", "best"),
    ("The same: the last weights", "decay", "last"),
    ("The same: the mean of the last third's weights", "decay", "averaged"),
]


def trial(folder: Path, decay: float = 1, **settings) -> dict:
    figures = {}
    for name, (file, metric) in SETS.items():
        scores = figures[name] = {}
        with rates_by_depth(decay), scoring_other_weights(metric, scores):
            run = snugfit.train(
                data.path(file), model=jobs.MINILM, sample=SAMPLE, out=folder / name, quiet=True, **settings
            )
        scores["best"] = run.metrics["eval"][metric]
    return figures


def tagging(folder: Path) -> dict:
    train, dev = data.path("wnut17/wnut17train.conll"), data.path("wnut17/emerging.dev.conll")
    figures = {}
    for name, settings in TAGGING_TRIALS.items():
        run = snugfit.train(train, eval=dev, model=jobs.MINILM, out=folder / name, quiet=True, **settings)
        figures[name] = run.metrics["eval"]["entity_f1"]
    return figures


def table(figures: dict) -> str:
    rows = []
    for title, part, weights in ROWS:
        scores = figures[part]
        rows.append([title, *(f"{100 * scores[name][weights]:.1f}" if name in scores else "Not run" for name in SETS)])
    return markdown.table(["Trial", "Tweets, macro-F1", "Banking77, accuracy", "STS-B, Pearson"], rows)


def tagging_paragraph(figures: dict) -> str:
    scores = {name: f"{100 * score:.1f}" for name, score in figures["tagging"].items()}
    return markdown.paragraph(
        f"For tagging, on all of WNUT17's training rows, the defaults score {scores['defaults']} on the dev file. With "
        f"one rate throughout, `--lr 2e-4` scores {scores['2e-4']} and `--lr 1e-4` {scores['1e-4']}."
    )


PARTS = {name: partial(trial, **settings) for name, settings in TRIALS.items()} | {"tagging": tagging}
BLOCKS = {"table": table, "tagging": tagging_paragraph}
