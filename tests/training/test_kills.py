"""SIGKILL at random moments. SNUGFIT_KILLS=100 runs the full test."""

import gc
import multiprocessing
import os
import random
import time

import pytest
import torch

import snugfit
from tests import tiny

KILLS = int(os.environ.get("SNUGFIT_KILLS", "10"))


def train(model, out, started):
    torch.set_num_threads(1)
    gc.freeze()
    settings = {"epochs": 3, "batch_size": 8, "lr": 3e-3, "eval_every": 2, "checkpoint_every": 1, "device": "cpu"}
    started.set()
    snugfit.train(tiny.rows(), model=model, out=out, resume=True, quiet=True, **settings)


@pytest.mark.skipif(os.name == "nt", reason="needs a fork server")
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(model, tmp_path):
    # A fork server pays for the imports once, so the kills land in the run and not in them.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["snugfit.api", "transformers.models.bert.modeling_bert", "tests.tiny"])

    def run(out, seconds=None):
        """Return how long it ran, or None if it was killed."""
        started = context.Event()
        process = context.Process(target=train, args=(model, out, started))
        process.start()
        assert started.wait(120)
        began = time.monotonic()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return None if process.exitcode else time.monotonic() - began

    expected = tmp_path / "undisturbed"
    whole, generator = run(expected), random.Random(0)
    kills = mid_save = 0
    for attempt in range(10 * KILLS):
        out = tmp_path / str(attempt)
        if run(out, generator.uniform(0, whole)) is None:
            kills += 1
            mid_save += any(out.rglob(".*.partial"))
            run(out)
        assert [line["step"] for line in tiny.log_of(out)] == list(range(1, 16))
        assert tiny.losses_of(out) == tiny.losses_of(expected)
        assert tiny.weights_of(out) == tiny.weights_of(expected)
        if kills >= KILLS and mid_save:
            break
    print(f"{kills} kills, {mid_save} of them in the middle of a save")
    assert kills >= KILLS
    assert mid_save
