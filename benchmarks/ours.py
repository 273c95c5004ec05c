"""A job run by snugfit."""

import importlib
import json
import time
from contextlib import suppress
from pathlib import Path

import torch

import snugfit
from benchmarks.jobs import FOUNDING_RECIPE, Job


def run(job: Job, out: str, probes: bool = False, **settings) -> dict:
    """If it `probes`, the CPU's peak rate is measured after each step, with the clock stopped."""
    ticks, step_seconds, paused = [], [], [0.0]
    probe = importlib.import_module("benchmarks.peak").Probe(settings["precision"]) if probes else None

    def clock(step: snugfit.Step) -> None:
        ticks.append((now := time.perf_counter()) - paused[0])
        if probe:
            probe.count(ticks[-1] - ticks[-2] if len(ticks) > job.warm_steps else 0)
            paused[0] += time.perf_counter() - now
        step_seconds.append(step.seconds)

    # Peers run in fp32 on a CPU, so snugfit does too unless a benchmark asks for its default.
    settings = ({} if torch.cuda.is_available() else {"precision": "fp32"}) | settings
    # Imports are no stage of the run. An earlier commit lacks this module, and imports everything with `train`.
    train = snugfit.train
    with suppress(ModuleNotFoundError):
        importlib.import_module("snugfit.training.pipeline")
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
    result = {"ticks": ticks, "stage_seconds": stages, "precision": precision, "test": finished.metrics.get("test")}
    return result | ({"peak_rate": probe.rate} if probe else {})


def _test_seconds(run: Path) -> float:
    """The test is scored from the saved model, and its scores are then written."""
    return (run / "metrics.json").stat().st_mtime - (run / "model" / "snugfit.json").stat().st_mtime
