"""Row weights, focal loss and the user's own loss, against the stock model's gradient."""

import signal

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import snugfit
from tests import tiny
from tests.compat.test_compat_examples import NO_DROPOUT

ROWS = [row | {"importance": [0, 0.5, 1, 4][n % 4]} for n, row in enumerate(tiny.rows(12))]
KINDS = {
    "classification": ROWS,
    "multi-label": [row | {"label": [row["label"], "long"][: 1 + (len(row["text"]) > 30)]} for row in ROWS],
    "regression": [row | {"label": 100.5 + 7 * n} for n, row in enumerate(ROWS)],
}
ONE_STEP = {"optimizer": "sgd", "batch_size": 12, "max_steps": 1, "warmup": 0, "eval_size": 0, "precision": "fp32"}
ONE_STEP |= {"clip_norm": 0, "weight_decay": 0, "micro_tokens": 30}


def hinge(logits, targets):
    return functional.multi_margin_loss(logits, targets, reduction="none")


def absolute(logits, targets):
    return (logits - targets).abs().mean(1)


def entropy(logits, targets):
    return functional.cross_entropy(logits, targets, reduction="none")


def focal(logits, targets):
    return -(1 - (chance := logits.softmax(1)[range(len(logits)), targets])).square() * chance.log()


def focal_of_flags(logits, targets):
    chance = torch.where(targets > 0, logits.sigmoid(), 1 - logits.sigmoid())
    return (-(1 - chance).square() * chance.log()).mean(1)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("plain"), **NO_DROPOUT)


@pytest.mark.parametrize("way", [{}, {"fixed_shapes": True}], ids=["packed", "fixed"])
@pytest.mark.parametrize(
    ("task", "given", "expected"),
    [
        ("classification", {}, entropy),
        ("classification", {"loss": "focal"}, focal),
        ("classification", {"loss": hinge, "class_weights": {"red": 3}}, hinge),
        ("multi-label", {"loss": "focal"}, focal_of_flags),
        ("regression", {"loss": absolute}, absolute),
    ],
)
def test_a_step_has_the_loss_and_gradient_of_the_weighted_mean(train, base, task, given, expected, way):
    rows, settings = KINDS[task], ONE_STEP | given | way | {"model": base, "weight": "importance"}
    start, run = (train(rows, f"at-{lr}", lr=lr, **settings) for lr in (1e-30, 1))
    assert (run.task, "packing" in tiny.record_of(run.path)["speedups"]) == (task, True)
    model, moved = (AutoModelForSequenceClassification.from_pretrained(one.path / "model") for one in (start, run))
    inputs = AutoTokenizer.from_pretrained(base)([row["text"] for row in rows], padding=True, return_tensors="pt")
    targets = {
        "classification": lambda label: run.labels.index(label),
        "multi-label": lambda labels: [float(label in labels) for label in run.labels],
        "regression": lambda value: [value],
    }[task]
    weights = torch.tensor(
        [row["importance"] * (3 if "class_weights" in given and row["label"] == "red" else 1) for row in rows]
    )
    loss = (expected(model(**inputs).logits, torch.tensor([targets(row["label"]) for row in rows])) * weights).sum()
    (loss := loss / weights.sum()).backward()
    assert tiny.losses_of(run.path) == pytest.approx([loss.item()], rel=1e-4)
    # A regressor's output layer trains in other units.
    pairs = list(zip(model.base_model.parameters(), moved.base_model.parameters(), strict=True))
    found = torch.cat([(before - after).flatten() for before, after in pairs])
    assert tiny.distance(found, torch.cat([before.grad.flatten() for before, _ in pairs])) < 1e-3


def test_validation_rows_are_not_weighted(train):
    rows = [row | {"w": 1 + 50 * (n % 2)} for n, row in enumerate(tiny.rows())]
    weighted, plain = (
        train(rows, name, lr=1e-30, max_steps=1, **more) for name, more in (("a", {"weight": "w"}), ("b", {}))
    )
    assert weighted.metrics["eval"] == pytest.approx(plain.metrics["eval"])


@pytest.mark.parametrize("cell", ["", "heavy", "-1", "inf"])
def test_a_bad_weight_is_refused_or_skipped(train, cell):
    rows = [row | {"w": cell if n == 5 else str(n)} for n, row in enumerate(tiny.rows())]
    with pytest.raises(snugfit.DataError, match=r"row 6: the weight .* --skip-bad-rows"):
        train(rows, weight="w")
    assert (
        tiny.record_of(train(rows, weight="w", skip_bad_rows=True, max_steps=1).path)["data"]["training"]["rows"] == 47
    )


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"loss": lambda logits, targets: functional.cross_entropy(logits, targets)}, r"the shape \(\).*reduction="),
        ({"loss": lambda logits, targets: logits.softmax(0)[:, 0]}, "beside other rows"),
        ({"loss": lambda logits, targets: logits[:, 0].detach()}, "computed from the logits"),
        ({"loss": lambda logits: logits}, "failed .TypeError"),
        ({"loss": "absent.py:mine"}, "Cannot load the loss"),
        ({"loss": "dice"}, "no loss 'dice'. Give focal, or"),
        ({"loss": hinge, "label_smoothing": 0.1}, "--label-smoothing does not apply"),
        ({"loss": lambda logits, targets: logits[:, 0], "processes": 2, "device": "cpu"}, "cannot import"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(train, tmp_path, given, said):
    with pytest.raises(snugfit.SettingsError, match=said):
        train(**given)
    assert not (tmp_path / "run" / "run.json").exists()


def test_a_resume_needs_the_function_and_the_weights_again(train, tmp_path):
    (path := tmp_path / "mine.py").write_text("def squared(logits, targets):\n    return logits.square().sum(1)\n")
    given, stop = {"loss": f"{path}:squared", "weight": "importance"}, signal.SIGTERM
    whole = train(ROWS, "whole", **given)
    with pytest.raises(snugfit.Stopped):
        train(ROWS, callbacks=[lambda step: signal.raise_signal(stop)], **given)
    with pytest.raises(snugfit.SettingsError, match="given again on each resume"):
        train(ROWS, resume=True)
    with pytest.raises(snugfit.FolderError, match="other weights"):
        train([row | {"importance": 2} for row in ROWS], resume=True, **given)
    assert tiny.losses_of(train(ROWS, resume=True, **given).path) == pytest.approx(tiny.losses_of(whole.path))
