"""A script's question answering on packed rows, and its bf16 on the CPU kernels."""

import numpy as np
import pytest
import torch
from transformers import default_data_collator

from snugfit.batching import ForwardOptions
from snugfit.compat.paths import Path
from snugfit.kernels import TWINS, cpu
from snugfit.speedups.networks import Padded
from snugfit.speedups.tuning import Target
from snugfit.utils.rng import RngKey
from tests import tiny
from tests.compat.test_compat import losses, own_folder, trained  # noqa: F401
from tests.compat.test_hardware import model_for, rows_for

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def any_width(monkeypatch):
    monkeypatch.setattr(cpu, "NARROWEST", 0)


@pytest.mark.parametrize("kernels", ["plain", "twins", "cpu"])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_answers_have_the_stock_loss_and_gradients(family, kernels):
    model, batch = model_for("QuestionAnswering", family), default_data_collator(rows_for("QuestionAnswering", 5))
    target = Target(CPU, cpu.cpu_kernels(0, "fp32") if kernels == "cpu" else {"twins": TWINS}.get(kernels))
    path = Path.choose(model, batch, target, 0.0, training=True)
    assert path.is_packed

    def through(path, rng_key=None, recompute=False):
        model.zero_grad()
        loss = path.losses(path.read(batch), np.full(5, 0.2), rng_key, ForwardOptions(recompute))[0].sum()
        loss.backward()
        return loss.item(), tiny.gradient(model)

    (expected := model.eval()(**batch).loss).backward()
    pairs = [((expected.item(), tiny.gradient(model)), through(path))]
    padded, key = Path(model.train(), path.head, Padded(model, CPU), None, 0.0), RngKey(1, 2, np.arange(5))
    pairs.append((through(padded, key), through(path, key, recompute=True)))
    for (loss, gradient), (found, found_gradient) in pairs:
        assert found == pytest.approx(loss, rel=1e-5)
        assert tiny.distance(found_gradient, gradient) < 1e-4


def test_bf16_uses_the_cpu_kernels():
    if not cpu.cpu_kernels(0, "bf16"):
        pytest.skip("the kernels have no bf16 for this CPU")
    half, full = trained(bf16=True), trained()
    assert half._chooser.paths[True].network.kernels.products.half
    assert losses(half) != losses(full)
    assert losses(half) == pytest.approx(losses(full), rel=0.01)
    assert half.evaluate()["eval_loss"] == pytest.approx(full.evaluate()["eval_loss"], rel=0.01)
