"""A job run by snugfit."""

import json
import time
from pathlib import Path

import torch

import snugfit
from benchmarks.jobs import FOUNDING_RECIPE, Job


def run(job: Job, out: str, **settings) -> dict:
    ticks, step_seconds = [], []

    def clock(step: snugfit.Step) -> None:
        ticks.append(time.perf_counter())
        step_seconds.append(step.seconds)

    # Peers run in fp32 on a CPU, so snugfit does too unless a benchmark asks for its default.
    settings = ({} if torch.cuda.is_available() else {"precision": "fp32"}) | settings
    train = snugfit.train  # This imports torch, which is no stage of the run.
    started = time.perf_counter()
    finished = train(
        job.train,
        test=job.test,
        model=job.model,
        out=out,
        batch_size=job.batch_size,
        max_steps=job.warm_steps + job.steps if job.steps else None,
        callbacks=[clock],
        **{**FOUNDING_RECIPE, "eval_size": 0, "keep_best": False, **settings},
    )
    whole = time.perf_counter() - started
    steps = sum(step_seconds)
    test = _test_seconds(Path(out)) if job.test else 0
    stages = {"steps": steps, "test": test, "other": whole - steps - test}
    precision = json.loads((Path(out) / "run.json").read_text())["recipe"]["precision"]
    return {"ticks": ticks, "stage_seconds": stages, "precision": precision, "test": finished.metrics.get("test")}


def _test_seconds(run: Path) -> float:
    """The test is scored from the saved model, and its scores are then written."""
    return (run / "metrics.json").stat().st_mtime - (run / "model" / "snugfit.json").stat().st_mtime
