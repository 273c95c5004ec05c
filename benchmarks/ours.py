"""A job run by snugfit."""

import time

import snugfit
from benchmarks.jobs import FOUNDING_RECIPE, Job


def run(job: Job, out: str, **settings) -> dict:
    ticks = []
    finished = snugfit.train(
        job.train,
        test=job.test,
        model=job.model,
        out=out,
        batch_size=job.batch_size,
        max_steps=job.warm_steps + job.steps if job.steps else None,
        callbacks=[lambda step: ticks.append(time.perf_counter())],
        **{**FOUNDING_RECIPE, "eval_size": 0, "keep_best": False, **settings},
    )
    return {"ticks": ticks, "test": finished.metrics.get("test")}
