"""Each example script under both imports, with dropout off: the same losses and metrics."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

import snugfit
from benchmarks.scripts import FOLDER, run_script
from tests import tiny, tiny_language

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SHORT = ["--num_train_epochs", 2, "--logging_steps", 1, "--eval_strategy", "epoch", "--learning_rate", 1e-3]
SHORT += ["--weight_decay", 0.1, "--warmup_steps", 2, "--disable_tqdm", True, "--use_cpu", True]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("bert"), **NO_DROPOUT, max_position_embeddings=128)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def peer_divides(monkeypatch):
    """Left alone, the peer adds up the mean losses of a step's batches for models that ignore num_items_in_batch."""
    if not hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):
        pytest.skip("this transformers cannot be told to average a step's losses")
    monkeypatch.setattr(transformers.Trainer, "loss_is_scaled_for_ga", False)


def assert_same_history(found, expected):
    assert [sorted(line) for line in found] == [sorted(line) for line in expected]
    for ours, theirs in zip(found, expected, strict=True):
        names = [name for name in ours if not name.endswith(("runtime", "second"))]
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=2e-4), ours


def both(name, arguments, more=(), tuned=True):
    ours, peer = (
        run_script(name, [*arguments, *SHORT, *more, "--output_dir", out], out == "peer")["trainer"]
        for out in ("ours", "peer")
    )
    assert_same_history(ours.state.log_history, peer.state.log_history)
    assert bool(ours._chooser.paths[True]) == tuned
    return ours, peer


def numbered(count=48):
    return [{**row, "label": tiny.COLOURS.index(row["label"])} for row in tiny.rows(count)]


def test_the_tweets_notebook(bert, tmp_path, capsys):
    data = tiny.write_lines(tmp_path / "rows.jsonl", numbered(200))
    ours, peer = (run_script("tweets", [bert, data, out], out == "peer") for out in ("ours", "peer"))
    assert_same_history(ours["trainer"].state.log_history, peer["trainer"].state.log_history)
    assert ours["predictions"] == pytest.approx(peer["predictions"], abs=1e-4)
    said = capsys.readouterr().err
    assert "The labels are floats" in said
    assert "fp16 is slow on a CPU" in said


def test_the_notebooks_first_metric_fails_before_training(bert, tmp_path):
    data = tiny.write_lines(tmp_path / "rows.jsonl", numbered(200))
    edits = {"(logits.argmax(1) == labels).mean()": "__import__('numpy').corrcoef(logits, labels)[0][1]"}
    edits["trainer.train()"] = "trainer.create_optimizer = None\ntrainer.train()"
    with pytest.raises(ValueError, match="before training"):
        run_script("tweets", [bert, data, "out"], edits=edits)


def test_the_t5_script_takes_256_rows_a_step_and_so_does_its_config(tmp_path, peer_divides):
    base = tiny_language.save_model(tmp_path / "t5", "t5", dropout_rate=0.0)
    data = tiny.write_lines(tmp_path / "rows.jsonl", tiny.questions(300, words=2))
    given = json.loads((FOLDER / "squad_t5.json").read_text()) | {"model_name_or_path": base, "num_train_epochs": 1}
    (config := tmp_path / "args.json").write_text(json.dumps(given | {"max_len": 64}))
    found = run_script("squad_t5", [config, data])
    assert (found["trainer"].state.global_step, found["trainer"]._chooser.paths[True].is_packed) == (2, True)

    def collate(rows):
        return {name.removeprefix("lm_"): value for name, value in found["collator"](rows).items()}

    given = {"gradient_accumulation_steps": 32, "learning_rate": 1e-4, "num_train_epochs": 1, "use_cpu": True}
    args = transformers.TrainingArguments("peer", remove_unused_columns=False, **given)
    model = transformers.T5ForConditionalGeneration.from_pretrained(base)
    expected = transformers.Trainer(model, args, collate, torch.load(found["stored"])).train()
    assert found["trainer"].state.log_history[-1]["train_loss"] == pytest.approx(expected.training_loss, rel=1e-4)
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained("models/tpu").config.model_type == "t5"

    recipe = tiny.record_of(snugfit.train(data, config=config, out="run", max_steps=1, eval_size=0).path)["recipe"]
    names = ("task", "batch_size", "lr", "max_target_length", "warmup", "weight_decay")
    assert [recipe[name] for name in names] == ["seq2seq", 256, 1e-4, 16, 0, 0]


@pytest.mark.parametrize("padding", ["longest", "max_length"])
def test_pairs(bert, tmp_path, padding):
    words = random.Random(0)
    rows = [{"sentence1": row["text"], "sentence2": tiny.sentence(words, "w1"), **row} for row in tiny.rows(30)]
    more = ["--gradient_accumulation_steps", 3, "--label_smoothing_factor", 0.1] if padding == "longest" else []
    both("pairs", [bert, tiny.write_lines(tmp_path / "rows.jsonl", rows), padding], more)
    for ours in (tmp_path / "ours").glob("*.json"):
        assert json.loads(ours.read_text()).keys() == json.loads((tmp_path / "peer" / ours.name).read_text()).keys()
    names = [{path.name for path in next((tmp_path / out).glob("checkpoint-*")).iterdir()} for out in ("ours", "peer")]
    assert names[0] == names[1] | {"snugfit_state.json"}


def test_regression():
    ours, peer = both("regression", [], ["--learning_rate", 0.1, "--gradient_accumulation_steps", 3], tuned=False)
    found, expected = (one.predict([{"x": 1.0}, {"x": 2.0}]) for one in (ours, peer))
    assert (found.predictions, found.label_ids) == (pytest.approx(expected.predictions), None)


@pytest.mark.parametrize("parts", [1, 2])
def test_tagging(bert, tmp_path, parts, peer_divides):
    data = tiny.write_lines(tmp_path / "rows.jsonl", tiny.tagged(30))
    ours, peer = both("tagging", [bert, data], ["--gradient_accumulation_steps", parts])
    found, expected = (one.predict(one.eval_dataset) for one in (ours, peer))
    assert np.array_equal(found.label_ids, expected.label_ids)
    tagged = found.label_ids != -100
    assert found.predictions[tagged] == pytest.approx(expected.predictions[tagged], abs=1e-4)


def test_answers(bert, tmp_path):
    data = tiny.write_lines(tmp_path / "rows.jsonl", tiny.questions(30))
    both("answers", [bert, data], ["--gradient_accumulation_steps", 2])


def test_lora(tmp_path):
    base = tiny_language.save_model(tmp_path / "llama", "llama", attention_dropout=0.0)
    data = tiny.write_lines(tmp_path / "rows.jsonl", [{"text": row["text"]} for row in tiny.rows(30)])
    ours, _ = both("lora", [base, data], ["--gradient_accumulation_steps", 2])
    assert ours._chooser.paths[True].is_packed
    assert (tmp_path / "ours" / "adapter_model.safetensors").is_file()


def test_a_weighted_loss_keeps_its_batches_whole(bert, tmp_path, capsys):
    rows = numbered(20) + [row for row in numbered() if row["label"] == 0]
    both("weighted", [bert, tiny.write_lines(tmp_path / "rows.jsonl", rows)], tuned=False)
    assert "each batch runs whole" in capsys.readouterr().err
