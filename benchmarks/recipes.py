"""Trials of the default recipe on samples of 2,000 training rows: python -m benchmarks.recipes [TRIAL ...]

A quarter of each sample is held out and scored. No test file is read. Each trial gives the score of its best
evaluation, of its last weights, and of the mean of the weights over its last third.
"""

import re
import sys
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import torch

import snugfit
from benchmarks.jobs import DATA, MINILM
from snugfit.engine.loop import Loop
from snugfit.training import loading

LAYERS = 6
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


@contextmanager
def rates_by_depth(decay: float):
    """Each layer has `decay` times the rate of the one above it."""
    usual = loading.rate_factors

    def depth(name):
        layer = re.search(r"layer\.(\d+)", name)
        return LAYERS - 1 - int(layer[1]) if layer else LAYERS * ("embeddings" in name)

    def factors(model, recipe):
        return {part: decay ** depth(name) for name, part in model.named_modules()} | usual(model, recipe)

    with patch.object(loading, "rate_factors", factors):
        yield


@contextmanager
def scoring_other_weights(metric: str, scores: dict):
    learn, finish, means = Loop._learn, Loop.finish, []

    def averaging(loop):
        step, weights = learn(loop), [weight.detach() for weight in loop.updater.parameters.values()]
        if (count := loop.state.step - 2 * loop.schedule.end // 3) == 1:
            means.extend(weight.clone() for weight in weights)
        elif count > 1:
            torch._foreach_lerp_(means, weights, 1 / count)
        return step

    def scoring(loop):
        scores["last"] = loop._results[loop.state.step].scores[metric]
        for name in ("averaged", None):
            for weight, mean in zip(loop.updater.parameters.values(), means, strict=True):
                weight.data, mean.data = mean.data, weight.data
            if name:
                scores[name] = loop._evaluate().scores[metric]
        return finish(loop)

    with patch.object(Loop, "_learn", averaging), patch.object(Loop, "finish", scoring):
        yield


def trial(path: str, metric: str, decay: float = 1, **settings) -> dict[str, float]:
    scores = {}
    with tempfile.TemporaryDirectory() as out, rates_by_depth(decay), scoring_other_weights(metric, scores):
        run = snugfit.train(DATA / path, model=MINILM, sample=2000, out=out, quiet=True, **settings)
        scores["best"] = run.metrics["eval"][metric]
    return {name: round(100 * score, 1) for name, score in scores.items()}


def main() -> None:
    for name in sys.argv[1:] or TRIALS:
        for data, (path, metric) in SETS.items():
            print(name, data, trial(path, metric, **TRIALS[name]), flush=True)


if __name__ == "__main__":
    main()
