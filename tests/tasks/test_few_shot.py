"""Sentence embedding models as classifiers: the pooling layer, the fitted output layer and few-shot runs."""

import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import snugfit
from snugfit.models.pooling import PooledSource
from snugfit.models.source import ModelSource
from snugfit.optim.logistic import fit_logistic
from snugfit.training import head_fitting
from tests import tiny

ROWS = tiny.rows(36)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny.save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def few(embedder, device, tmp_path):
    def run(rows=ROWS, out="run", **settings):
        return snugfit.train(rows, out=tmp_path / out, **{"model": embedder, "device": device} | settings)

    return run


@pytest.fixture
def tuning_helps(monkeypatch):
    monkeypatch.setattr(head_fitting, "_helps", lambda *given: True)


def probabilities(run):
    return np.array([[*one["probabilities"].values()] for one in run.predict(tiny.rows(9, seed=5))])


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_the_added_layer_gives_the_mean_of_a_rows_own_tokens(family, tmp_path, caplog):
    name = tiny.save_embedder(tmp_path, family)
    model = PooledSource.of(ModelSource.open(name)).load_classifier(tiny.COLOURS, None, "fp32")[0].eval()
    batch = AutoTokenizer.from_pretrained(name)(["red w1", "w2 w3 blue w4 w5 w6"], padding=True, return_tensors="pt")
    real = batch["attention_mask"][..., None]
    mean = (AutoModel.from_pretrained(name)(**batch)[0] * real).sum(1) / real.sum(1)
    assert tiny.distance(model.base_model(**batch)[0][:, 0], torch.nn.functional.layer_norm(mean, [32])) < 0.02
    assert not [record for record in caplog.records if record.name.startswith("snugfit")]


def test_the_head_is_scikit_learns():
    generator = np.random.default_rng(0)
    targets, weights = np.arange(60) % 3, generator.uniform(0.5, 2, 60)
    embeddings = 5 + 3 * (generator.normal(size=(60, 8)) + np.eye(3, 8)[targets])
    scaled = embeddings - embeddings.mean(0)
    inputs = np.column_stack([scaled / np.sqrt((scaled**2).sum(1).mean()), np.ones(60)])
    peer = LogisticRegression(C=20, fit_intercept=False, tol=1e-10).fit(inputs, targets, weights / weights.mean())
    found = fit_logistic(embeddings, targets, weights, 3, 20).logits(embeddings)
    assert found == pytest.approx(peer.decision_function(inputs), abs=1e-3)


def test_few_rows_all_train_and_are_scored_by_cross_validation(few, tmp_path, capsys):
    run = few()
    record, said = tiny.record_of(run.path), capsys.readouterr().err
    assert (record["recipe"]["few_shot"], record["held_out"]) == (True, "")
    assert ("36 rows for training\n" in said, "Cross-validated macro_f1" in said) == (True, True)
    assert json.loads((run.path / "details.json").read_text())["eval"]["rows"] == 36
    assert "the score is from cross-validation" in (run.path / "report.html").read_text()
    assert {path.suffix for path in (run.path / "model").iterdir()} == {".json", ".safetensors", ".md"}
    stock = pipeline("text-classification", str(run.path / "model"), device="cpu")("w3 blue")[0]
    assert stock == {name: pytest.approx(run.predict("w3 blue")[name], abs=1e-4) for name in ("label", "score")}


def test_the_scores_are_of_rows_that_were_left_out(few):
    """Labels that say nothing of the texts can be learnt by heart, and not predicted."""
    rows = [{"text": f"{word} {word}", "label": "ab"[n % 2]} for n, word in enumerate(tiny.FILLER[:24])]
    run = few(rows, few_shot=True, lr=3e-3, epochs=8)
    assert run.metrics["eval"]["accuracy"] < 0.75 < run.evaluate(rows)["accuracy"]


def test_fine_tuning_that_does_harm_is_left_out(few, embedder):
    run = few(few_shot=True, lr=0.5, metric="loss")
    assert (tiny.record_of(run.path)["steps"], tiny.log_of(run.path)) == (0, [])
    saved, base = (
        AutoModelForSequenceClassification.from_pretrained(run.path / "model"),
        AutoModel.from_pretrained(embedder),
    )
    assert all(map(torch.equal, saved.bert.encoder.layer[:2].parameters(), base.encoder.parameters()))
    assert run.evaluate(ROWS)["accuracy"] > 0.8
    assert "only the output layer was fitted" in (run.path / "report.html").read_text()
    assert few(resume=True).metrics == run.metrics


def test_fine_tuning_that_helps_is_kept(few):
    run = few(tiny.rows(96), few_shot=True, lr=2e-3, epochs=8, metric="loss")
    assert len(tiny.log_of(run.path)) == 48


@pytest.mark.usefixtures("tuning_helps")
def test_the_result_is_the_same_in_smaller_micro_batches_and_after_a_resume(few):
    whole, small = few(), few(out="small", micro_tokens=24, speedups=False)
    assert probabilities(small) == pytest.approx(probabilities(whole), abs=2e-3)
    assert small.metrics["eval"] == pytest.approx(whole.metrics["eval"], abs=1e-3)
    assert not few(out="stopped", stop_after=1e-3).finished
    resumed = few(out="stopped", resume=True)
    assert (tiny.weights_of(resumed.path), resumed.metrics) == (tiny.weights_of(whole.path), whole.metrics)
    assert len(tiny.log_of(few(resume=True, epochs=4).path)) == 12


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["none", "fsdp"])
def test_several_processes_give_the_result_of_one(few, shard):
    settings = {"few_shot": True, "lr": 2e-3, "epochs": 2, "device": "cpu"}
    one, two = few(**settings), few(out="two", processes=2, shard=shard, **settings)
    assert probabilities(two) == pytest.approx(probabilities(one), abs=2e-3)


def test_with_more_rows_training_starts_from_the_fitted_head_and_can_go_on(few, capsys):
    fitted, plain = few(tiny.rows(150), epochs=1), few(tiny.rows(150), "plain", epochs=1, fit_head=False)
    assert plain.metrics["eval"]["accuracy"] < 0.6 < 0.8 < fitted.metrics["eval"]["accuracy"]
    capsys.readouterr()
    longer = few(tiny.rows(150), resume=True, epochs=2)
    assert "Fitting the output layer" not in capsys.readouterr().err
    assert json.loads((longer.path / "model/config.json").read_text())["num_hidden_layers"] == 3


@pytest.mark.parametrize(
    ("settings", "is_few_shot", "is_fitted"),
    [({}, True, True), ({"eval_size": 0.2}, False, True), ({"epochs": 1}, False, True), ({"lr": 1e-3}, False, False)],
)
def test_given_settings_turn_the_defaults_off(embedder, settings, is_few_shot, is_fitted, model, capsys):
    found = snugfit.plan(ROWS, model=embedder, estimate=True, **settings)
    assert ("few-shot" in capsys.readouterr().err) == is_few_shot
    assert (found.parameters > snugfit.plan(ROWS, model=model, estimate=True).parameters) == is_fitted
    assert "few-shot" not in capsys.readouterr().err


def test_lora_keeps_the_base_models_layers(few):
    run = few(lora=True, fit_head=True, max_steps=1)
    assert json.loads((run.path / "model/config.json").read_text())["num_hidden_layers"] == 2
    assert run.evaluate(ROWS)["accuracy"] > 0.5


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"eval": ROWS}, "cannot be combined with --eval"),
        ({"eval_size": 0}, "cannot be combined with --eval-size"),
        ({"sample": 6}, "takes 8 to"),
        ({"task": "multi-label"}, "needs the classification task"),
    ],
)
def test_what_few_shot_cannot_do_is_refused(few, settings, said):
    with pytest.raises(snugfit.SettingsError, match=said):
        few(few_shot=True, **settings)
