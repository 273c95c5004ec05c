"""Rows that depend on each other get the whole batch's gradient, however the step is cut."""

import numpy as np
import pytest
import torch
from torch import nn

from snugfit.batching import PLAIN, Cost
from snugfit.distributed.process_group import ProcessGroup
from snugfit.engine.fallback import MicrobatchConfig, OomFallback
from snugfit.engine.objective import Objective
from snugfit.engine.step_runner import LossScale, StepRunner
from snugfit.models.source import Head
from snugfit.optim.updater import Updater
from snugfit.runtime.device import Device
from snugfit.runtime.offload import HostOffloadStore
from snugfit.speedups.families import family_of
from snugfit.speedups.networks import Packed, Padded
from snugfit.utils.rng import RngKey
from tests import tiny

ROWS, SEED, STEP = np.array([7, 2, 5, 0, 1, 6, 3, 4]), 3, 11
CPU = torch.device("cpu")


class InBatchNegatives(Objective):
    """Each row's logits must be nearest to those of its neighbour, at a temperature that is learnt."""

    cost, uses_every_weight, couples_rows = Cost(), True, True

    def __init__(self, most_rows=8):
        model = tiny.classifier("bert")
        self.module = nn.ModuleDict({"model": model, "temperature": nn.ParameterList([torch.tensor(3.0)])})
        self.network, self.tokens = (
            Packed(family_of(model, Head.LABELS), CPU),
            tiny.tokens([30, 5, 17, 22, 9, 17, 3, 26]),
        )
        self.lengths, self.weights = self.tokens.lengths[:, None], np.ones(8)
        self.most_rows, self.passes, self.prepared = most_rows, 0, []

    def prepare(self, rows, rng_key):
        self.prepared.append((rows.tolist(), rng_key.step))

    def forward(self, rows, rng_key=None, options=PLAIN):
        self.passes += 1
        outputs = self.network(self.tokens.take(rows), rng_key, options.recompute)
        if len(rows) > self.most_rows and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return outputs.new_zeros(len(rows)), outputs

    def loss(self, rows, outputs):
        scores = self.module["temperature"][0] * outputs @ outputs.T - 1e9 * torch.eye(len(rows))
        return nn.functional.cross_entropy(scores, torch.arange(len(rows)) ^ 1, reduction="none")


def assert_gives_the_whole_batchs_gradient(objective, sizes, process_group=None, recompute=False):
    """Against the stock model, with dropout on."""
    whole, process_group = InBatchNegatives(), process_group or ProcessGroup()
    stock = Padded(whole.module["model"].train(), CPU)
    expected = whole.loss(ROWS, stock(whole.tokens.take(ROWS), RngKey(SEED, STEP, np.arange(8))))
    expected.mean().backward()
    fallback = OomFallback([MicrobatchConfig(size, size, recompute) for size in sizes], Device("cpu"))
    runner = StepRunner(objective, Device("cpu"), "fp32", fallback, process_group=process_group)
    updater = Updater(objective.module, "sgd", 0, HostOffloadStore(), process_group=process_group)
    runner.allocate(updater)
    losses, _ = runner.gradient(ROWS, SEED, STEP, updater, LossScale())
    assert losses == pytest.approx(expected.detach().numpy(), rel=1e-4)
    assert tiny.distance(tiny.gradient(objective.module), tiny.gradient(whole.module)) < 1e-4
    found, wanted = (float(one.module["temperature"][0].grad) for one in (objective, whole))
    assert found == pytest.approx(wanted, rel=1e-3)
    assert objective.prepared == [(ROWS.tolist(), STEP)]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("tokens", "passes"), [(999, 1), (80, 4), (1, 16)])
def test_any_split_gives_the_same_gradient_and_a_whole_step_takes_one_pass(tokens, passes, recompute):
    assert_gives_the_whole_batchs_gradient(objective := InBatchNegatives(), [tokens], recompute=recompute)
    assert objective.passes == passes


def test_running_out_of_memory_in_either_form_is_a_retry():
    assert_gives_the_whole_batchs_gradient(InBatchNegatives(most_rows=2), [999, 80, 40, 1])
