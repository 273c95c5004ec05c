"""A job run by snugfit."""

import time
from unittest.mock import patch

from benchmarks.jobs import FOUNDING_RECIPE, Job
from snugfit.api import training
from snugfit.training import finishing


def run(job: Job, out: str, **settings) -> dict:
    ticks, steps, test, score_test = [], [], [], finishing.score_test

    def clock(step):
        ticks.append(time.perf_counter())
        steps.append(step.seconds)

    def timed_test(*arguments):
        before = time.perf_counter()
        score_test(*arguments)
        test.append(time.perf_counter() - before)

    started = time.perf_counter()
    with patch.object(finishing, "score_test", timed_test):
        finished = training.train(
            job.train,
            test=job.test,
            model=job.model,
            out=out,
            batch_size=job.batch_size,
            max_steps=job.warm_steps + job.steps if job.steps else None,
            callbacks=[clock],
            **{**FOUNDING_RECIPE, "eval_size": 0, "keep_best": False, **settings},
        )
    stages = {
        "checks, loading and planning": ticks[0] - steps[0] - started,
        "steps": sum(steps),
        "log and checkpoints": ticks[-1] - ticks[0] - sum(steps[1:]),
        "test": sum(test),
        "saving and the report": time.perf_counter() - ticks[-1] - sum(test),
    }
    return {"ticks": ticks, "stages": stages, "test": finished.metrics.get("test")}
