import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import snugfit

X = torch.linspace(-2, 2, 64)
Y = 2 * X + 3 + 0.1 * torch.randn(64, generator=torch.Generator().manual_seed(0))
POINTS = TensorDataset(X, Y)


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.a * x + self.b


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) * self.training


def squared_error(module, batch):
    x, y = batch.values() if isinstance(batch, dict) else batch
    return (module(x[:, None]).flatten() - y) ** 2


def network(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 16), middle, nn.Tanh(), nn.Linear(16, 1))


def losses(module, loss=squared_error, **settings):
    fitted = snugfit.fit(copy.deepcopy(module), POINTS, loss=loss, max_steps=4, precision="fp32", **settings)
    return fitted.level, [line["loss"] for line in fitted.history]


@pytest.mark.parametrize(
    "rows",
    [[{"x": x, "y": y} for x, y in zip(X.tolist(), Y.tolist(), strict=True)], POINTS, DataLoader(POINTS, batch_size=8)],
    ids=["list", "data set", "DataLoader"],
)
def test_it_learns_a_line(rows, device):
    line = Line()
    fitted = snugfit.fit(line, rows, loss=squared_error, eval=rows, lr=0.1, epochs=40, device=device)
    assert (line.a.item(), line.b.item()) == pytest.approx((2, 3), abs=0.05)
    assert fitted.metrics["eval"]["loss"] < 0.02
    assert fitted.history[0]["rows"] == (8 if isinstance(rows, DataLoader) else 16)


def test_a_modules_own_dropout_and_a_mean_loss_survive_a_split():
    module = network(nn.Dropout(0.5))
    level, whole = losses(module, device="cpu")
    assert level == "identical"
    assert losses(module, lambda *both: squared_error(*both).mean(), micro_tokens=3)[1] == pytest.approx(
        whole, rel=1e-5
    )


def in_batch_negatives(module, batch):
    vectors = module(batch[0][:, None])
    return functional.cross_entropy(vectors @ vectors.T, torch.arange(len(vectors), device=vectors.device))


@pytest.mark.parametrize(("middle", "loss"), [(nn.BatchNorm1d(16), squared_error), (nn.ReLU(), in_batch_negatives)])
def test_a_batch_that_cannot_be_split_stays_whole(middle, loss, capsys):
    assert losses(network(middle), loss, micro_tokens=3) == losses(network(middle), loss)
    assert "batches are not split into micro-batches" in capsys.readouterr().err


def test_unkeyed_randomness_is_recorded_as_statistical():
    assert losses(network(Noise()))[0] == "statistical"


def test_a_stopped_fit_resumes_to_the_same_weights_and_running_means(tmp_path):
    module = nn.Sequential(*network(nn.BatchNorm1d(16)), Noise())
    module[0].requires_grad_(False)
    settings = {"loss": squared_error, "max_steps": 6, "device": "cpu"}
    expected = snugfit.fit(copy.deepcopy(module), POINTS, **settings).module
    assert not snugfit.fit(copy.deepcopy(module), POINTS, out=tmp_path, stop_after=1e-9, **settings).finished
    assert b'"model/0.weight"' not in next(tmp_path.glob("checkpoints/*/*.safetensors")).read_bytes()
    for _ in ("resumes", "only loads"):
        resumed = snugfit.fit(copy.deepcopy(module), POINTS, out=tmp_path, resume=True, **settings)
        torch.testing.assert_close(resumed.module.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows"),
        (iter(POINTS), {}, r"Give list\(rows\)"),
        (DataLoader(POINTS, sampler=WeightedRandomSampler([1] * 64, 64)), {}, "custom sampler"),
        (POINTS, {"loss": lambda module, batch: module(batch[0][:, None]) - batch[1]}, "one loss for each row"),
        (POINTS, {"max_length": 9}, "Unknown setting"),
        (POINTS, {"resume": True}, "need a folder"),
    ],
)
def test_mistakes_are_named(rows, options, message):
    with pytest.raises(snugfit.UserError, match=message):
        snugfit.fit(Line(), rows, **{"loss": squared_error, **options})
