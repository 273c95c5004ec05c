"""Preference runs and reward models, from the data to their use."""

import json
import shutil

import pytest
import torch
import transformers

import snugfit
from snugfit.speedups.packing import Layout
from snugfit.tasks.alignment import preference
from tests import tiny, tiny_language
from tests.serving.conftest import serve_folder  # noqa: F401
from tests.serving.test_serving import ask

ROWS = tiny_language.preferences(32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_language.save_model(tmp_path_factory.mktemp("base"), "llama")


def stop_at(number):
    def stop(step):
        if step.step == number:
            raise KeyError

    return [stop]


def test_dpo_learns_is_scored_beside_its_baseline_and_is_a_chat_model(train, base, tmp_path):
    start = shutil.copytree(base, tmp_path / "start")
    run = train(ROWS[:24], test=ROWS[24:], model=start, lora=True, lr=1e-2, epochs=6)
    scores = run.metrics["test"]
    assert (run.task, scores["preference_accuracy_before"], scores["preference_accuracy"]) == ("preference", 0.5, 1)
    wins = [
        (len(row["chosen"]) > len(row["rejected"])) + (len(row["chosen"]) == len(row["rejected"])) / 2
        for row in ROWS[24:]
    ]
    assert scores["preference_accuracy_baseline"] == pytest.approx(sum(wins) / 8)
    assert scores["margin"] > 0 and scores["loss"] < scores["loss_before"]
    new = [row | {"prompt": row["prompt"] + "!"} for row in ROWS[24:]]
    assert run.evaluate(ROWS[24:] + new[:1])["margin"] == pytest.approx(
        (8 * scores["margin"] + run.evaluate(new[:1])["margin"]) / 9, rel=1e-3
    )
    shutil.rmtree(start)
    assert run.evaluate(ROWS[24:])["margin"] == pytest.approx(scores["margin"])
    with pytest.raises(snugfit.ModelError, match="the model that the run started from"):
        run.evaluate(new)
    talk, stock = (
        [{"role": "user", "content": "3 red"}],
        transformers.pipeline("text-generation", str(run.path / "model")),
    )
    expected = stock(talk, max_new_tokens=5, do_sample=False)[0]["generated_text"][-1]["content"].strip()
    assert [one["text"] for one in run.predict(["3 red"], max_new_tokens=5)] == [expected]
    assert run.predict([{"prompt": "3 red"}], max_new_tokens=5)[0]["text"] == expected
    page = snugfit.report(run.path).read_text()
    assert "Answers before and after" in page and "preferring the longer answer" in page


def test_the_prompt_is_computed_once_and_the_reference_scores_once(train, base, monkeypatch):
    shared, scored, sharing, read = [], [], Layout.sharing, preference.read_logps
    monkeypatch.setattr(
        Layout, "sharing", lambda tokens, found, device: shared.append(found) or sharing(tokens, found, device)
    )
    monkeypatch.setattr(preference, "read_logps", lambda *given: scored.append(len(given[-1])) or read(*given))
    row = {"prompt": "x" * 100, "chosen": "ja", "rejected": "nein"}
    train([row] * 2, model=base, eval_size=0, epochs=3, batch_size=1)
    assert sorted(shared[-1].lengths)[0] <= len("nein")
    assert scored == [2]


@pytest.mark.parametrize("settings", [{"method": "dpo", "lora": True}, {"method": "kto"}, {"task": "reward"}], ids=str)
def test_a_resume_gives_the_same_weights(train, base, settings):
    settings = {"model": base, "device": "cpu", **settings}
    with pytest.raises(KeyError):
        train(ROWS, callbacks=stop_at(4), **settings)
    run, whole = train(ROWS, resume=True, **settings), train(ROWS, "whole", **settings)
    assert tiny.weights_of(run.path) == tiny.weights_of(whole.path)
    assert run.metrics == whole.metrics


def test_the_reference_of_a_lora_run_is_that_run(train, base):
    first = train(tiny_language.pairs(), "first", model=base, lora=True, lr=1e-2)
    run = train(ROWS, eval=ROWS[:8], model=first.path / "adapter", lora=True, max_steps=1, warmup=0)
    answers = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS[:8]]
    assert run.metrics["eval"]["chosen_logp_before"] == pytest.approx(-first.evaluate(answers)["loss"], rel=1e-4)


def test_a_collapse_of_the_chosen_answers_is_a_warning(train, base):
    rows = [row | {"rejected": row["chosen"] + "x"} for row in ROWS]
    run = train(rows, model=base, lr=0.3, epochs=4, keep_best=False)
    assert any("far less likely" in warning for warning in tiny.record_of(run.path)["warnings"])


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_is_a_stock_classifier_with_one_logit(train, tmp_path, cli, family, serve_folder):  # noqa: F811
    base = tiny_language.save_model(tmp_path / "base", family)
    run = train(ROWS[:24], test=ROWS[24:], model=base, task="reward", epochs=12)
    assert run.metrics["test"]["preference_accuracy"] > 0.8
    folder, (prompt, chosen, _) = run.path / "model", ROWS[30].values()
    tokenizer, talk = transformers.AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": prompt}]
    talk.append({"role": "assistant", "content": chosen})
    inputs = (
        tokenizer.apply_chat_template(talk, return_tensors="pt")
        if family == "llama"
        else tokenizer(prompt, chosen, return_tensors="pt")
    )
    with torch.no_grad():
        [[expected]] = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.tolist()
    found = [
        run.predict([(prompt, chosen)])[0],
        run.predict(talk),
        json.loads(cli("predict", run.path, "--input", prompt, "--input", chosen)[1]),
        run.predict(ROWS[30]),
        run.predict({"messages": talk}),
    ]
    found += [
        ask(serve_folder(run.path), {"inputs": given})[1] for given in (talk, {"prompt": prompt, "completion": chosen})
    ]
    assert [one["score"] for one in found] == pytest.approx([expected] * 7, abs=1e-4)
    assert "preference_accuracy" in snugfit.report(run.path).read_text()
    assert json.loads((folder / "config.json").read_text())["id2label"] == {"0": "reward"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"beta": 0}, "--beta 0"),
        ({"label_smoothing": 0.1}, "--label-smoothing does not apply"),
        ({"task": "reward", "method": "dpo"}, "--method needs the preference task"),
        ({"group_size": 4}, "--group-size needs the grpo task"),
        ({"fixed_shapes": True}, "cannot train in fixed shapes"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, base, settings, cause):
    with pytest.raises(snugfit.SettingsError, match=cause):
        train(ROWS, model=base, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["preference", "reward"])
def test_an_export_scores_as_its_run_did(train, base, tmp_path, task):
    run = train(ROWS[:24], test=ROWS[24:], model=base, task=task, max_steps=3, lr=1e-3)
    snugfit.export(run.path, out=tmp_path / "export")
    found = snugfit.load(tmp_path / "export").evaluate(ROWS[24:])
    assert found["margin"] == pytest.approx(run.metrics["test"]["margin"], rel=1e-2)
