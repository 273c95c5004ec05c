import signal
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import snugfit
from snugfit.batching import BatchSampler, Cost, cut
from snugfit.engine.step_runner import LossScale
from snugfit.optim.optimizers import parameter_groups
from snugfit.tasks.labels.classification import Classification
from tests import tiny


@given(st.integers(1, 80), st.integers(1, 20), st.integers(0, 9))
def test_each_epoch_has_every_row_once(count, batch_size, epoch):
    order = BatchSampler(np.arange(count) * 2, batch_size, seed=3)
    steps = [order.at(epoch * order.steps_per_epoch + n) for n in range(order.steps_per_epoch)]
    assert sorted(np.concatenate(steps)) == order.rows.tolist()
    assert all(len(rows) == batch_size for rows in steps[:-1])


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), min_size=1, max_size=40), st.integers(1, 400))
def test_micro_batches_cover_the_step_within_the_limit(lengths, limit):
    lengths, cost = np.array(lengths), Cost(padded=0.2, pair=0.01)
    parts = cut(lengths, cost, limit)
    assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
    assert all(len(part) == 1 or cost.of(lengths[part]) <= limit for part in parts)


@pytest.mark.parametrize("family", tiny.TUNED)
def test_only_matrices_decay(family):
    decayed, spared = parameter_groups(tiny.classifier(family), 0.1)
    assert (decayed["weight_decay"], {weight.dim() for weight in decayed["params"]}) == (0.1, {2})
    assert (spared["weight_decay"], {weight.dim() for weight in spared["params"]}) == (0.0, {1})


def test_callbacks_get_each_rows_loss_and_the_log_a_line_a_step(train):
    steps = []
    run = train(callbacks=[steps.append])
    assert [(line["step"], line["rows"]) for line in tiny.log_of(run.path)] == list(enumerate([8, 8, 8, 8, 4] * 2, 1))
    assert tiny.log_of(run.path)[0].keys() >= {"loss", "lr", "grad_norm", "seconds"}
    assert [np.mean(step.row_losses) for step in steps] == pytest.approx(tiny.losses_of(run.path))
    assert [step.step for step in steps if step.eval] == [5, 10]
    assert len({row for step in steps for row in step.row_ids}) == 36


def test_a_rows_loss_does_not_depend_on_the_split(train):
    whole, single = [], []
    train(out="a", max_steps=1, precision="fp32", callbacks=[whole.append])
    train(out="b", max_steps=1, precision="fp32", micro_tokens=1, callbacks=[single.append])
    assert whole[0].row_losses == pytest.approx(single[0].row_losses, rel=1e-5)


def scripted_scores(monkeypatch, scores):
    scores = iter(scores)
    monkeypatch.setattr(Classification, "quick_scores", lambda *_: {"macro_f1": next(scores)})


def test_early_stopping_keeps_the_best_weights(train, monkeypatch):
    steady = {"schedule": "constant", "warmup": 0, "eval_every": 2, "weight_decay": 0.5, "device": "cpu"}
    four_steps = train(out="short", max_steps=4, keep_best=False, **steady)
    scripted_scores(monkeypatch, [0.1, 0.9, 0.5, 0.8])
    run = train(max_steps=50, patience=2, **steady)
    assert len(tiny.log_of(run.path)) == 8
    assert tiny.weights_of(run.path) == tiny.weights_of(four_steps.path)
    assert run.metrics == four_steps.metrics


def test_a_callback_can_end_training(train):
    run = train(callbacks=[lambda step: step.step == 7 and step.stop()])
    assert run.finished
    assert len(tiny.log_of(run.path)) == 7


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(train, precision):
    full, half = (train(out=name, precision=name, max_steps=4) for name in ("fp32", precision))
    assert tiny.losses_of(half.path) == pytest.approx(tiny.losses_of(full.path), rel=0.03)
    assert tiny.losses_of(half.path) != tiny.losses_of(full.path)


def test_an_fp16_overflow_redoes_the_step_rather_than_skip_it(train, monkeypatch):
    expected = train(out="fp32", precision="fp32", max_steps=3)
    scale = LossScale(2.0**30)
    monkeypatch.setattr(LossScale, "first", lambda precision: scale)
    run = train(precision="fp16", max_steps=3)
    assert scale.value < 2**22
    norms = [[line["grad_norm"] for line in tiny.log_of(each.path)] for each in (run, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)


def test_a_nan_loss_stops_the_run_with_advice(train):
    with pytest.raises(snugfit.TrainingError, match=r"NaN or infinite .* lower --lr"):
        train(lr=1e30, warmup=0)


def test_truncation_and_a_one_class_model_are_reported_and_recorded(train, capsys):
    rows = [{"text": "w1 " * (9 if n < 5 else 2), "label": n % 2} for n in range(20)]
    run = train(rows, eval=[{"text": "w1", "label": n % 2} for n in range(4)], max_length=8, quiet=True)
    shown = capsys.readouterr().err
    assert "5 of 24 rows are longer than 8 tokens" in shown
    assert "predicts the same class" in shown
    assert [f"Warning: {text}" for text in tiny.record_of(run.path)["warnings"]] == shown.splitlines()


@pytest.mark.parametrize("place", ["log file", "terminal", "notebook"])
def test_progress_shows_loss_speed_memory_and_time(train, capsys, monkeypatch, place):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    monkeypatch.setattr("snugfit.training.progress._in_notebook", lambda: place == "notebook")
    train()
    out, err = capsys.readouterr()
    assert out == ""
    assert all(part in err for part in ("step 10/10", "loss", "rows/s", "iB", "left"))
    assert ("\r" in err) == (place != "log file")


def test_training_leaves_the_callers_random_numbers_alone(train):
    before = torch.get_rng_state()
    train(max_steps=1)
    assert torch.equal(torch.get_rng_state(), before)


def test_presets_fill_only_what_is_left_open(model, tmp_path):
    deep = tiny.save_model(tmp_path / "deep", num_hidden_layers=3)

    def recipe(**given):
        run = snugfit.train(tiny.rows(), model=deep, out=tmp_path / "run", overwrite=True, max_steps=1, **given)
        return tiny.record_of(run.path)["recipe"]

    usual, fast, told = recipe(), recipe(preset="fast"), recipe(preset="fast", lr=0.5, freeze=0)
    assert (usual["freeze"], fast["freeze"], fast["lr"]) == (None, 1, 2 * usual["lr"])
    assert (told["freeze"], told["lr"]) == (0, 0.5)
    plans = [
        snugfit.plan(tiny.rows(7000), model=model, preset=name, estimate=True) for name in ("fast", "balanced", "best")
    ]
    assert [plan.steps / plans[0].steps for plan in plans] == [1, 3, 5]


@pytest.mark.parametrize("settings", [{}, {"offload": True}, {"lora": True}, {"optimizer": "adamw"}])
def test_the_head_factor_scales_only_the_output_layers_step(train, settings):
    def weights(**given):
        run = train(**{"optimizer": "sgd", "max_steps": 1, "warmup": 0, "overwrite": True} | settings | given)
        return load_file(run.path / "model" / "model.safetensors")

    once, twice, thrice = (weights(head_factor=factor) for factor in (None, 2, 3))
    assert {name for name in once if not once[name].equal(twice[name])} == {"classifier.weight", "classifier.bias"}
    first, second = (b["classifier.weight"] - a["classifier.weight"] for a, b in ((once, twice), (twice, thrice)))
    assert tiny.distance(second, first) < 1e-2


def test_many_labels_raise_the_output_layers_rate_unless_a_rate_is_given(model, tmp_path):
    many = [{"text": f"w{n % 12} w{n // 12 + 20}", "label": f"kind {n % 12}"} for n in range(72)]

    def factor(rows, **given):
        run = snugfit.train(rows, model=model, out=tmp_path / "run", overwrite=True, max_steps=1, **given)
        return tiny.record_of(run.path)["recipe"]["head_factor"]

    assert (factor(many), factor(many, lr=1e-3), factor(tiny.rows())) == (10, None, 10)
    assert (factor(tiny.rows(), task="multi-label"), factor(tiny.rows(), data_version=3)) == (None, None)
    done = snugfit.sweep(many, model=model, out=tmp_path / "sweep", max_steps=1, trials=2, quiet=True)
    assert [trial["settings"]["head_factor"] for trial in done.trials] == [10, 10]
    with pytest.raises(snugfit.SettingsError, match="--head-factor needs"):
        factor(tiny.rows(), task="masked-lm", head_factor=2)


def test_a_time_limit_settles_the_steps_once(model, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.training.loading.measure_step", lambda *_: (0.0, 100.0))
    given = {"model": model, "out": tmp_path / "run", "time": "10m"}
    with pytest.raises(snugfit.Stopped):
        snugfit.train(tiny.rows(), callbacks=[lambda step: signal.raise_signal(signal.SIGTERM)], **given)
    monkeypatch.setattr("snugfit.training.loading.measure_step", lambda *_: (0.0, 1.0))
    for _ in range(2):
        assert len(tiny.log_of(snugfit.train(tiny.rows(), resume=True, **given).path)) == 5
    for more, said in (({"time": 1}, "Raise --time"), ({"epochs": 1}, "sets the number of steps")):
        with pytest.raises(snugfit.SettingsError, match=said):
            snugfit.train(tiny.rows(), overwrite=True, **given | more)
