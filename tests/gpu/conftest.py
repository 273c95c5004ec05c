"""These tests run on the pretend GPU with scripts/test-cuda, and on a real one with benchmarks.gpu."""

import logging
import os
import sys

import pytest
import torch

from snugfit.engine.replay import Replay
from snugfit.kernels import Kernels, verdicts

IS_PRETEND = "SNUGFIT_PRETEND_GPU" in os.environ


@pytest.fixture(autouse=True)
def on_cuda(device, monkeypatch, request):
    if not device.startswith("cuda"):
        pytest.skip("this needs a GPU, or the pretend one: scripts/test-cuda")
    if IS_PRETEND:
        from tests.pretend_gpu.state import card

        mark = request.node.get_closest_marker("one_card")
        if mark and mark.args != card.capability and not (mark.kwargs and request.config.getoption("--all")):
            pytest.skip("the other pretend card runs this")
        card.reset(capability=card.capability)
        monkeypatch.setattr(verdicts, "COMMAND", [sys.executable, "-m", "tests.pretend_gpu", "snugfit.kernels.trial"])


@pytest.fixture
def card():
    if not IS_PRETEND:
        pytest.skip("only the pretend GPU counts what happens on it")
    from tests.pretend_gpu.state import card

    return card


@pytest.fixture
def half():
    return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"


@pytest.fixture
def twins(monkeypatch):
    """For long runs on the pretend GPU, where Triton's interpreter is slow. A real GPU keeps its kernels."""
    if IS_PRETEND:
        monkeypatch.setattr(verdicts, "candidates", lambda *_: [])
    return Kernels()


@pytest.fixture
def replays(monkeypatch):
    """For each micro-batch that was offered to the graphs, whether one took it."""
    taken, backward = [], Replay.backward

    def noting(*given):
        losses = backward(*given)
        taken.append(losses is not None)
        return losses

    monkeypatch.setattr(Replay, "backward", noting)
    return taken


@pytest.fixture
def fallbacks():
    """The warnings that something is off."""
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.extend([record.getMessage()] * ("only slower" in record.getMessage()))
    logging.getLogger("snugfit").addHandler(handler)
    yield found
    logging.getLogger("snugfit").removeHandler(handler)
