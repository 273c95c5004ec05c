"""Layer-wise rate decay and weight averaging, which snugfit does not have, patched into it for `recipes`."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import torch

from snugfit.engine.loop import Loop
from snugfit.training import loading

LAYERS = 6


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
    """Add the scores of the `last` weights, and of those `averaged` over the last third of the steps."""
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
