"""Texts of intents that a classifier never saw: how well its out-of-scope score and its top probability find them."""

import random
import statistics
from functools import partial
from pathlib import Path

from sklearn.metrics import roc_auc_score

import snugfit
from benchmarks import data, jobs, markdown
from benchmarks.data.rows import read_csv

HELD_OUT, SEEDS = 20, (0, 1, 2)
# The out-of-scope score from which a row is set aside.
CUT = 0.95


def draw(folder: Path, seed: int) -> dict:
    train, test = (read_csv(data.path(f"banking77/{name}.csv")) for name in ("train", "test"))
    text, label = train[0]
    unseen = set(random.Random(seed).sample(sorted({row[label] for row in train}), HELD_OUT))
    known = [row for row in train if row[label] not in unseen]
    run = snugfit.train(known, model=jobs.MINILM, out_of_scope=True, seed=seed, out=folder / str(seed), quiet=True)
    found, is_out = run.predict([row[text] for row in test]), [row[label] in unseen for row in test]
    flagged = [
        [one["out_of_scope"] >= CUT for one, out in zip(found, is_out, strict=True) if out == side] for side in (1, 0)
    ]
    figures = {
        "out_of_scope": roc_auc_score(is_out, [one["out_of_scope"] for one in found]),
        "top_probability": roc_auc_score(is_out, [-one["score"] for one in found]),
        "unseen_flagged": statistics.mean(map(float, flagged[0])),
        "known_flagged": statistics.mean(map(float, flagged[1])),
    }
    print(seed, figures, flush=True)
    return figures


def table(figures: dict) -> str:
    rows = [
        [title, *(f"{one[name]:.3f}" for name in list(one)[:2]), *(f"{one[name]:.0%}" for name in list(one)[2:])]
        for title, one in sorted((part.replace("seed-", "Seed "), one) for part, one in figures.items())
    ]
    header = ["", "AUROC of `out_of_scope`", "AUROC of the top probability", f"Unseen rows at {CUT} or more"]
    return markdown.table([*header, "Known rows at that"], rows)


PARTS = {f"seed-{seed}": partial(draw, seed=seed) for seed in SEEDS}
BLOCKS = {"table": table}
