"""Running out of memory changes how a step is run, never what it computes."""

import gc
import random
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import snugfit
from snugfit.batching import Cost
from snugfit.engine.fallback import MicrobatchConfig, OomFallback
from snugfit.engine.step_runner import LossScale, StepRunner
from snugfit.optim.updater import Updater
from snugfit.runtime import host
from snugfit.runtime.device import Device
from snugfit.runtime.offload import offload_store_for
from snugfit.runtime.watchdog import MemoryWatchdog
from snugfit.speedups.families import family_of
from snugfit.speedups.networks import Packed, Padded
from snugfit.tasks.labels.classification import Classification
from snugfit.tasks.labels.objective import LabelObjective
from tests import tiny

RUNGS = [
    MicrobatchConfig(90, 90),
    MicrobatchConfig(50, 50),
    MicrobatchConfig(50, 50, recompute=True),
    MicrobatchConfig(1, 1, recompute=True, offload=True),
]
ROWS = np.arange(8)


class Allocator(TorchDispatchMode):
    """Fails the matrix products with these numbers, in whatever pass they come."""

    def __init__(self, failing=()):
        super().__init__()
        self.failing, self.count, self.failed_in = failing, 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "mm" in operation.__name__:
            self.count += 1
            if self.count in self.failing:
                self.failed_in.append("backward" if torch._C._current_graph_task_id() >= 0 else "forward")
                raise torch.OutOfMemoryError("out of memory")
        return operation(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("snugfit.engine.fallback._PAUSES", (0,) * 5)


@pytest.mark.parametrize(
    "family",
    [
        "distilbert",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("deberta-v3", "modernbert-mean", "electra")),
    ],
)
def test_fifty_injected_failures_leave_gradients_and_outputs_as_they_were(family, device):
    model, where = tiny.classifier(family).to(device), Device(device)
    network = Packed(family_of(model), where.torch) if family in tiny.TUNED else Padded(model, where.torch)
    tokens, task = tiny.tokens([30, 5, 17, 22, 9, 17, 3, 26]), Classification(tiny.COLOURS)
    job = LabelObjective(model, network, Cost(), task, tokens, ROWS % 3)
    places = set()
    with closing(offload_store_for(where, None)) as offload_store:
        updater = Updater(model, "adamw", 0.01, offload_store)
        updater.allocate(offload=False)
        gc.freeze()  # Each retry collects garbage, and need not search what has just been imported.

        def step(number, allocator):
            passes = StepRunner(job, where, "fp32", OomFallback(RUNGS, where))
            with allocator:
                passes.gradient(ROWS, 7, number, updater, LossScale())
                in_training = len(allocator.failed_in)
                outputs = passes.outputs(ROWS)[1]
            places.update(allocator.failed_in[:in_training], ["evaluation"] * len(allocator.failed_in[in_training:]))
            assert passes.fallback.retries == len(allocator.failed_in)
            return tiny.gradient(model), outputs

        for case in range(50):
            generator, counter = random.Random(case), Allocator()
            expected = step(case, counter)
            allocator = Allocator(generator.sample(range(1, counter.count + 1), generator.randint(1, 4)))
            found = step(case, allocator)
            assert allocator.failed_in
            assert tiny.distance(found[0], expected[0]) < 1e-5
            np.testing.assert_allclose(found[1], expected[1], atol=1e-5)
            updater.update(lr=1e-3)
    assert places == {"forward", "backward", "evaluation"}


def limit_tokens(monkeypatch, limit):
    """Micro-batches with more tokens than `limit()` run out of memory."""
    forward = LabelObjective.forward

    def limited(job, rows, *rest):
        if job.lengths[rows].sum() > limit():
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return forward(job, rows, *rest)

    monkeypatch.setattr(LabelObjective, "forward", limited)


def test_a_run_steps_down_logs_it_and_climbs_back(train, monkeypatch, capsys):
    settings = {"max_steps": 40, "optimizer": "sgd", "lr": 0.05, "precision": "fp32", "fixed_shapes": False}
    expected, done, sizes = train(out="calm", **settings), [], []
    limit_tokens(monkeypatch, lambda: 25 if len(done) == 2 else 1e9)
    backward = StepRunner.backward
    monkeypatch.setattr(StepRunner, "backward", lambda *given: (sizes.append(given[3].tokens), backward(*given))[1])
    run = train(callbacks=[done.append], **settings)
    assert [line["step"] for line in tiny.log_of(run.path) if "retries" in line] == [3]
    assert "Out of memory; trying the same rows again" in capsys.readouterr().err
    assert min(sizes) < sizes[0] == sizes[-1]
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(expected.path), rel=1e-5)
    assert tiny.record_of(run.path)["level"] == "equivalent"


def test_prediction_recovers_too(train, monkeypatch):
    run, texts = train(max_steps=1, precision="fp32"), [row["text"] for row in tiny.rows()]
    expected = [found["score"] for found in run.predict(texts)]
    limit_tokens(monkeypatch, lambda: 20)
    assert [found["score"] for found in run.predict(texts)] == pytest.approx(expected, abs=1e-6)


def test_with_no_memory_at_all_the_run_is_saved(train, monkeypatch):
    done = []
    with monkeypatch.context() as patch, pytest.raises(snugfit.TrainingError, match="the smallest setting"):
        limit_tokens(patch, lambda: 0 if len(done) == 3 else 1e9)
        train(callbacks=[done.append], fixed_shapes=False)
    train(resume=True, callbacks=[done.append])
    assert [step.step for step in done] == list(range(1, 11))


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "sgd"])
def test_offloaded_state_gives_the_same_weights(train, optimizer):
    held, offloaded = (train(out=str(way), optimizer=optimizer, offload=way, device="cpu") for way in (False, True))
    assert tiny.record_of(offloaded.path)["execution"]["offload"]
    assert tiny.weights_of(offloaded.path) == tiny.weights_of(held.path)


def test_the_guard_raises_inside_a_pass_before_the_limit_is_far_behind():
    host.trim()
    limit, values = host.resident() + 64 * 2**20, torch.ones(2**20, requires_grad=True)
    with pytest.raises(MemoryError), MemoryWatchdog(0, limit, limit).watching():
        for _ in range(200):
            values = values.sin()
    assert host.resident() < limit + 16 * 2**20


def test_the_guard_also_sees_a_pass_with_no_gradient():
    host.trim()
    limit, held = host.resident() + 64 * 2**20, [torch.ones(2**20)]
    with pytest.raises(MemoryError), torch.no_grad(), MemoryWatchdog(0, limit, limit).watching():
        for _ in range(200):
            held.append(torch.nn.Tanh()(held[-1]))
    assert host.resident() < limit + 16 * 2**20
