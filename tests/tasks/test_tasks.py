"""Each task overfits a tiny set, saves, reloads and predicts the same, in snugfit and in plain transformers."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import pipeline

import snugfit
from snugfit.tasks.labels.classification import Classification
from snugfit.tasks.labels.multi_label import MultiLabel
from tests import tiny

OVERFIT = {"max_steps": 120, "batch_size": 24, "lr": 5e-3, "eval_every": 120, "device": "cpu"}


def table(make_row, count=24):
    generator = random.Random(0)
    return [make_row(generator, n) for n in range(count)]


def pair(generator, n):
    first, second = tiny.sentence(generator, "red"), tiny.sentence(generator, tiny.COLOURS[n % 2])
    return {"sentence1": first, "sentence2": second, "label": n % 2 + 1}


def three_columns(generator, n):
    return {"title": "w1 w2", "question": tiny.sentence(generator), "body": tiny.COLOURS[n % 3], "label": n % 3}


def several(generator, n):
    colours = [colour for place, colour in enumerate(tiny.COLOURS) if n >> place & 1]
    return {"text": tiny.sentence(generator, *colours), "labels": colours}


def price(generator, n):
    return {"text": tiny.sentence(generator, tiny.COLOURS[n % 3]), "price": 1000.5 + 500 * (n % 3)}


def two_numbers(generator, n):
    return {**price(generator, n), "weight": -0.25 * (n % 3)}


@pytest.mark.parametrize(
    ("rows", "settings", "metric"),
    [
        (tiny.rows(24), {}, "accuracy"),
        (table(pair), {}, "accuracy"),
        (table(three_columns), {}, "accuracy"),
        (table(several), {}, "micro_f1"),
        (table(price), {}, "pearson"),
        (table(two_numbers), {"label": ["price", "weight"]}, "pearson"),
    ],
    ids=["one text", "pair", "three columns", "multi-label", "regression", "two targets"],
)
def test_overfit_save_reload(train, rows, settings, metric):
    run = train(rows, eval=rows, test=rows, **OVERFIT, **settings)
    assert run.metrics["eval"][metric] > 0.98
    moved = run.path.rename(run.path.with_name("moved"))
    reloaded = snugfit.load(moved, device="cpu")
    assert reloaded.evaluate(rows) == reloaded.metrics["test"] == pytest.approx(reloaded.metrics["eval"], rel=1e-3)

    predictions, columns = reloaded.predict(rows), reloaded.text_columns
    texts = [[row[column] for column in columns] for row in rows]
    assert reloaded.predict(texts) == predictions
    inputs = [{"text": first, "text_pair": " [SEP] ".join(rest)} if rest else first for first, *rest in texts]
    plain = pipeline("text-classification", str(moved / "model"), top_k=None, device="cpu")(inputs)
    for ours, theirs in zip(predictions, plain, strict=True):
        expected = ours.get("probabilities") or ours.get("values") or {"price": ours["value"]}
        assert {item["label"]: item["score"] for item in theirs} == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_regression_predicts_in_the_users_units_and_trains_on_from_them(train):
    rows = table(price)
    run = train(rows, eval=rows, **OVERFIT)
    assert [found["value"] for found in run.predict(rows)] == pytest.approx([row["price"] for row in rows], abs=150)
    further = train(rows, out="further", eval=rows, model=run.path, max_steps=1, lr=1e-9)
    assert further.metrics["eval"]["rmse"] == pytest.approx(run.metrics["eval"]["rmse"], rel=0.05)


@pytest.mark.parametrize("family", [*tiny.TUNED, *tiny.PADDED])
def test_every_family_saves_a_model_that_transformers_reads(train, tmp_path, family):
    run = train(model=tiny.save_model(tmp_path / family, family), max_steps=3, precision="fp32")
    assert ("packing" in tiny.record_of(run.path)["speedups"]) == (family in [*tiny.TUNED, *tiny.DECODERS])
    texts = [row["text"] for row in tiny.rows(6)]
    plain = pipeline("text-classification", str(run.path / "model"), device="cpu")(texts)
    assert [found["score"] for found in run.predict(texts)] == pytest.approx([p["score"] for p in plain], abs=1e-5)


def test_class_weights_and_smoothing_give_torchs_weighted_mean():
    task, targets, logits = Classification(tiny.COLOURS), np.array([0, 0, 0, 1, 2, 2]), torch.randn(6, 3)
    task.prepare([targets[:2], targets[2:]], snugfit.Recipe(class_weights="balanced", label_smoothing=0.1))
    ours = task.losses(logits, torch.from_numpy(targets)).sum() / task.row_weights(targets).sum()
    weights = torch.tensor([2 / 3, 2, 1])
    torch.testing.assert_close(
        ours, functional.cross_entropy(logits, torch.tensor(targets), weights, label_smoothing=0.1)
    )


def test_thresholds_are_tuned_for_each_frequent_label():
    truth = np.random.default_rng(0).random((200, 2)) < 0.4
    logits = np.where(truth, 1.0, -1.0) + np.array([-3.0, 2.0])
    task = MultiLabel(["a", "b"])
    assert (task.chosen(logits) != truth).any()
    task.tune(logits, truth)
    assert (task.chosen(logits) == truth).all()


def test_a_plain_model_folder_takes_labels_by_number(tmp_path):
    tiny.classifier("bert", id2label={0: "RED", 1: "GREEN", 2: "BLUE"}).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    run, rows = snugfit.load(tmp_path), tiny.rows()
    numbered = [{"sentence": row["text"], "gold": tiny.COLOURS.index(row["label"])} for row in rows]
    assert run.evaluate(numbered) == run.evaluate(rows)
    assert run.predict("red")["label"] in run.labels
