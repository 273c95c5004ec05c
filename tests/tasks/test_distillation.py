"""--teacher and --unlabelled."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import snugfit
from tests import tiny

pytestmark = pytest.mark.xdist_group("distillation")
FEW, TEST = tiny.rows(12, seed=1), tiny.rows(60, seed=2)
TEXTS = [row["text"] for row in tiny.rows(240, seed=3)]


@pytest.fixture(scope="module")
def teacher(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("teacher")
    return snugfit.train(tiny.rows(150), model=model, lr=3e-3, epochs=8, batch_size=8, device="cpu", out=out)


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join([*TEXTS, "", FEW[0]["text"]]))
    return tmp_path / "texts.txt"


def logits_of(folder, texts):
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    return model, model(**AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")).logits


@pytest.mark.parametrize("settings", [{}, {"speedups": False}, {"fixed_shapes": True}, {"micro_tokens": 24}])
def test_the_loss_and_gradient_are_those_of_stock_models(train, teacher, tmp_path, settings):
    start = tiny.classifier("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    start.config.id2label = dict(enumerate(labels := sorted(tiny.COLOURS)))
    start.save_pretrained(tmp_path / "start")
    tiny.tokenizer(segments=True).save_pretrained(tmp_path / "start")
    further = [text for text in TEXTS[:6] if text not in {row["text"] for row in FEW}]
    tiny.write_csv(tmp_path / "more.csv", [{"text": text} for text in further])
    settings = settings | {"teacher": teacher.path, "unlabelled": tmp_path / "more.csv", "precision": "fp32"}
    run = train(FEW, model=tmp_path / "start", eval_size=0, batch_size=32, max_steps=1, **settings)
    everything = [row["text"] for row in FEW] + further
    (student, own), taught = logits_of(tmp_path / "start", everything), logits_of(teacher.path / "model", everything)[1]
    soft = 4 * functional.kl_div((own / 2).log_softmax(1), (taught / 2).softmax(1).detach(), reduction="none").sum(1)
    hard = functional.cross_entropy(own[:12], torch.tensor([labels.index(r["label"]) for r in FEW]), reduction="none")
    (loss := torch.cat([(soft[:12] + hard) / 2, soft[12:]]).mean()).backward()
    step = tiny.log_of(run.path)[0]
    assert (step["loss"], step["grad_norm"]) == pytest.approx(
        (loss.item(), tiny.gradient(student).norm().item()), rel=1e-4
    )


def test_a_student_learns_from_unlabelled_texts(train, teacher, texts, capsys):
    alone = train(FEW, "alone", test=TEST, epochs=8)
    student = train(FEW, teacher=teacher.path, unlabelled=texts, test=TEST, epochs=5, keep_best=False)
    assert alone.metrics["test"]["accuracy"] < 0.7 < 0.9 < student.metrics["test"]["accuracy"]
    found = json.loads((student.path / "details.json").read_text())["distillation"]
    assert found["teacher"]["scores"]["test"]["macro_f1"] == teacher.evaluate(TEST)["macro_f1"]
    assert found["student"]["bytes"] == len(tiny.weights_of(student.path))
    page, said = (student.path / "report.html").read_text(), capsys.readouterr().err
    assert ("times as fast as its teacher" in page, "so it keeps" in said, "are left out" in said) == (True,) * 3
    assert str(teacher.path) not in page


def test_a_resume_has_the_same_result_and_needs_the_same_teacher_and_texts(train, teacher, texts, tmp_path, capsys):
    shutil.copytree(teacher.path / "model", tmp_path / "teacher")
    settings = {"teacher": tmp_path / "teacher", "unlabelled": texts, "max_steps": 4}
    whole = train(FEW, "whole", **settings)
    capsys.readouterr()
    for out in ("run", "other"):
        assert not train(FEW, out, stop_after=1e-3, **settings).finished
    assert tiny.weights_of(train(FEW, resume=True, **settings).path) == tiny.weights_of(whole.path)
    assert "Scoring the rows with the teacher" not in capsys.readouterr().err
    shutil.copy(whole.path / "model/model.safetensors", tmp_path / "teacher")
    with pytest.raises(snugfit.FolderError, match="does not hold the weights"):
        train(FEW, "other", resume=True, **settings)
    texts.write_text("w1 red")
    with pytest.raises(snugfit.FolderError, match="unlabelled data has changed"):
        train(FEW, "other", resume=True, **settings)


def test_a_teachers_labels_may_be_in_another_order(train, teacher, tmp_path):
    model = logits_of(teacher.path / "model", ["red"])[0]
    for weight in model.classifier.parameters():
        weight.data = weight.data.roll(1, 0)
    model.config.id2label = dict(enumerate(np.roll(sorted(tiny.COLOURS), 1).tolist()))
    model.save_pretrained(tmp_path / "rolled")
    tiny.tokenizer(segments=True).save_pretrained(tmp_path / "rolled")
    runs = [train(out=str(n), teacher=name, max_steps=2) for n, name in enumerate([teacher.path, tmp_path / "rolled"])]
    assert tiny.losses_of(runs[1].path) == pytest.approx(tiny.losses_of(runs[0].path), rel=1e-4)
    own, rolled = (json.loads((run.path / "details.json").read_text())["distillation"]["teacher"] for run in runs)
    assert own["scores"] == rolled["scores"]


@pytest.mark.parametrize(
    ("label", "settings"),
    [
        (lambda name: [name, "any"], {}),
        (lambda name: 100.5 * len(name), {}),
        (str, {"keep": "all", "max_length": 8, "class_weights": "balanced"}),
    ],
    ids=["multi-label", "regression", "windows"],
)
def test_a_student_comes_nearer_to_its_teacher(train, texts, label, settings):
    rows, few = ([row | {"label": label(row["label"])} for row in part] for part in (tiny.rows(96), FEW))
    own = train(rows, "teacher", epochs=8, calibrate=False, **settings)
    runs = train(few, "alone", **settings), train(few, teacher=own.path, unlabelled=texts, epochs=4, **settings)

    def outputs(run):
        found = run.predict([row["text"] for row in TEST])
        return np.array([one.get("value") or [*one["probabilities"].values()] for one in found])

    alone, taught = (np.abs(outputs(run) - outputs(own)).mean() for run in runs)
    assert taught < 0.6 * alone


@pytest.mark.slow
def test_two_processes_give_the_losses_of_one(train, teacher, texts):
    settings = {"teacher": teacher.path, "unlabelled": texts, "max_steps": 3, "device": "cpu"}
    one, two = train(FEW, **settings), train(FEW, "two", processes=2, **settings)
    assert tiny.losses_of(two.path) == pytest.approx(tiny.losses_of(one.path), rel=1e-4)


def test_what_cannot_teach_is_refused_before_training(train, teacher, model, texts, tmp_path):
    (tmp_path / "empty.csv").write_text('text\n""\n')
    for rows, settings, said in [
        (FEW, {"teacher": model}, "not a trained classifier"),
        (FEW, {"unlabelled": texts}, "add --teacher"),
        ([*FEW, {"text": "w1", "label": "pink"}], {"teacher": teacher.path}, "only one of the two has 'pink'"),
        ([row | {"label": n / 7} for n, row in enumerate(FEW)], {"teacher": teacher.path}, "does classification"),
        (tiny.tagged(), {"teacher": teacher.path}, "--teacher needs a task with labels"),
        (FEW, {"teacher": teacher.path, "unlabelled": tmp_path / "empty.csv"}, "empty.csv"),
    ]:
        with pytest.raises(snugfit.UserError, match=said):
            train(rows, **settings)
        assert not (tmp_path / "run/run.json").exists()
