"""A decoder learns from a teacher's cached top logits."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import snugfit
from snugfit.batching import ForwardOptions
from snugfit.speedups.logits import SoftTargets
from snugfit.tasks.language.teacher import TEACHERS_SHARE, TOP
from tests import tiny, tiny_language
from tests.speedups.test_any_decoder import decoder, ways
from tests.speedups.test_language_parity import clear, rows_for
from tests.speedups.test_speedups import assert_same


@pytest.fixture
def models(tmp_path):
    student = tiny_language.save_model(tmp_path / "student", "llama", attention_dropout=0.0)
    return student, tiny_language.save_model(tmp_path / "teacher", "gpt2", initializer_range=0.5, vocab_size=128)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_chunked_loss_is_the_cross_entropy_of_the_mixed_targets(kind, device):
    model, rows = decoder(kind).to(device).eval(), rows_for("llama")
    ids = torch.randint(100, (len(rows.places), 3)).to(device)
    soft, targets = SoftTargets(ids, torch.rand(ids.shape).to(device) / 4), rows.targets.ids[rows.places]
    logits = torch.cat([model(torch.tensor(row[None], device=device).long()).logits[0] for row in rows.inputs.rows()])
    mixed = functional.one_hot(torch.tensor(targets, device=device).long(), logits.shape[1])
    mixed = (mixed * (1 - soft.chances.sum(1, keepdim=True))).scatter_add(1, ids, soft.chances)
    clear(model)
    (loss := functional.cross_entropy(logits[rows.places], mixed, reduction="sum")).backward()
    expected = loss.item(), tiny.gradient(model)
    for way in ways(model, device):
        clear(model)
        (
            loss := way.losses(rows, options=ForwardOptions(chunk=5, factor=1.0), summed=True, soft=soft)[0].sum()
        ).backward()
        assert_same((loss.item(), tiny.gradient(model)), expected)


@torch.no_grad()
def first_loss(student, teacher, texts):
    models, tokenizer = (
        map(transformers.AutoModelForCausalLM.from_pretrained, (student, teacher)),
        tiny_language.tokenizer(),
    )
    (student, teacher), losses = models, []
    for text in texts:
        ids = torch.tensor([[*tokenizer(text)["input_ids"], 2]])
        logprobs = student(ids).logits[0, :-1].log_softmax(1)
        best, top = teacher(ids).logits[0, :-1, : logprobs.shape[1]].topk(TOP)
        taught = (best.softmax(1) * logprobs.gather(1, top)).sum(1)
        losses += (
            -TEACHERS_SHARE * taught - (1 - TEACHERS_SHARE) * logprobs.gather(1, ids[0, 1:, None])[:, 0]
        ).tolist()
    return np.mean(losses)


def test_a_run_learns_the_teachers_top_tokens_under_any_split(train, models, capsys):
    (student, teacher), rows = models, [{"text": row["text"]} for row in tiny.rows(8)]
    settings = {"model": student, "teacher": teacher, "task": "causal-lm", "eval": rows[:3], "max_steps": 3}
    run, cut = train(rows, **settings), train(rows, "cut", micro_tokens=20, speedups=False, **settings)
    assert tiny.losses_of(run.path)[0] == pytest.approx(
        first_loss(student, teacher, [r["text"] for r in rows]), rel=1e-4
    )
    assert tiny.losses_of(cut.path) == pytest.approx(tiny.losses_of(run.path), rel=1e-4)
    assert capsys.readouterr().err.count("Scoring the rows with the teacher") == 1
    assert run.metrics["eval"]["loss"] == pytest.approx(run.evaluate(rows[:3])["loss"], rel=1e-4)
    assert "times as fast as its teacher" in snugfit.report(run.path).read_text()


def test_a_teacher_that_cannot_teach_is_refused(train, models, model, tmp_path):
    student, teacher = models
    with pytest.raises(snugfit.SettingsError, match="is not a decoder"):
        train(tiny_language.pairs(), model=student, teacher=model)
    with pytest.raises(snugfit.SettingsError, match="--unlabelled needs a task with labels"):
        train(tiny_language.pairs(), model=student, teacher=teacher, unlabelled="more.txt")
    tokenizer = tiny_language.tokenizer()
    tokenizer.add_tokens(["red"])
    tokenizer.save_pretrained(teacher)
    with pytest.raises(snugfit.SettingsError, match="has another tokenizer"):
        train(tiny_language.pairs(), model=student, teacher=teacher)
    assert not (tmp_path / "run" / "run.json").exists()
