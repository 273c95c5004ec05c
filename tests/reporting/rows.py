"""Rows for the report's tests, and stored runs with parts replaced."""

import random
from dataclasses import replace

from snugfit.reporting.stored import StoredRun
from tests import tiny

HOSTILE = "=1+1 <script>alert(1)</script> {{7*7}} <img src=x onerror=alert(2)>"


def noisy(count, seed=0, share=0.1):
    """Rows, and the places of those whose label is wrong."""
    rows = tiny.rows(count, seed)
    flipped = random.Random(seed).sample(range(count), int(share * count))
    for place in flipped:
        rows[place]["label"] = tiny.COLOURS[(place + 1) % 3]
    return rows, flipped


def altered(folder, *, losses=None, scores=None, **details):
    """The run with other validation losses, and with these among its test scores and test details."""
    run = StoredRun.open(folder)
    log = [{"step": n, "loss": 1.0, "eval": {"loss": loss}} for n, loss in enumerate(losses or (), 1)]
    return replace(
        run,
        log=log or run.log,
        metrics=run.metrics | {"test": run.scores | (scores or {})},
        details=run.details | {"test": run.scored | details},
    )
