"""Ablations of the default hyperparameters on samples of 2,000 training rows, and of the learning rate for NER.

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
TAGGING_TRIALS = {"defaults": {"lr": 2e-4, "head_factor": 10}, "2e-4": {"lr": 2e-4}, "1e-4": {"lr": 1e-4}}
# The trials that the docs show, which are those behind the default learning rates.
SHOWN = {
    "1e-4": "1e-4",
    "2e-4": "2e-4",
    "4e-4": "4e-4",
    "longer": "2e-4, for 6 epochs",
    "head": "2e-4, and 10 times that for the output layer",
}


def trial(folder: Path, decay: float = 1, **settings) -> dict:
    figures = {}
    for name, (file, metric) in SETS.items():
        scores = figures[name] = {}
        with rates_by_depth(decay), scoring_other_weights(metric, scores):
            run = snugfit.train(
                data.path(file),
                model=jobs.MINILM,
                sample=SAMPLE,
                eval_size=0.25,
                out=folder / name,
                quiet=True,
                **settings,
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
    for part, title in SHOWN.items():
        scores = figures[part]
        rows.append([title, *(f"{100 * scores[name]['best']:.1f}" if name in scores else "" for name in SETS)])
    header = ["Learning rate", "TweetEval (4 labels), macro-F1", "Banking77 (77 labels), accuracy", "STS-B, Pearson"]
    return markdown.table(header, rows)


def tagging_paragraph(figures: dict) -> str:
    scores = {name: f"{100 * score:.1f}" for name, score in figures["tagging"].items()}
    return markdown.paragraph(
        f"For NER, trained on all of WNUT17's training rows, `--lr 2e-4 --head-factor 10` reaches an entity F1 of "
        f"{scores['defaults']} on the dev set. With one learning rate for all layers, `--lr 2e-4` reaches "
        f"{scores['2e-4']} and `--lr 1e-4` {scores['1e-4']}."
    )


PARTS = {name: partial(trial, **settings) for name, settings in TRIALS.items()} | {"tagging": tagging}
BLOCKS = {"table": table, "tagging": tagging_paragraph}
