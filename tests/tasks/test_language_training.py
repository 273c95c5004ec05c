"""Whole runs of the language tasks."""

import json

import pytest
from transformers import AutoTokenizer

import snugfit
from tests import tiny, tiny_language
from tests.tiny_language import WORDS, head_of, rows_for, save_model

CALM = dict.fromkeys(["dropout_rate", "dropout", "attention_dropout", "resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)


@pytest.mark.parametrize(
    ("family", "task", "template"),
    [
        ("flan-t5", "seq2seq", None),
        ("bart", "seq2seq", None),
        ("gpt2", "chat", None),
        ("llama", "chat", tiny_language.CHAT_ML),
        ("qwen2", "causal-lm", None),
    ],
)
def test_a_model_learns_to_write_and_to_stop(train, tmp_path, family, task, template):
    rows = [{"prompt": word, "completion": answer} for word, answer in WORDS.items()]
    model = save_model(tmp_path / family, family, template, **CALM)
    run = train(
        rows, model=model, task=task, eval=rows, test=rows, max_steps=90, eval_every=90, lr=0.01, metric="exact_match"
    )
    assert run.predict(list(WORDS)) == [{"text": answer, "finish_reason": "stop"} for answer in WORDS.values()]
    assert (run.metrics["eval"]["exact_match_before"], run.metrics["eval"]["exact_match"]) == (0, 1)
    assert run.metrics["test"] == pytest.approx(run.metrics["eval"], rel=1e-3, abs=1e-5)
    stock, tokenizer = (
        head_of(family).loader.from_pretrained(run.path / "model"),
        AutoTokenizer.from_pretrained(run.path / "model"),
    )
    text = "green" + "\n" * (task == "causal-lm")
    if task == "chat":
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
    written = stock.generate(**tokenizer(text, return_tensors="pt"))[0]
    assert tokenizer.decode(written, skip_special_tokens=True).endswith("gruen")


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2", "llama", "roberta"])
def test_no_split_and_no_speedup_changes_a_run(train, tmp_path, family):
    rows, settings = rows_for(family)
    settings |= {"model": save_model(tmp_path / family, family), "optimizer": "sgd", "lr": 0.05, "precision": "fp32"}
    settings |= {"label_smoothing": 0.1, "epochs": 1}
    runs = [train(rows, out="fast", **settings), train(rows, out="small", micro_tokens=20, recompute=True, **settings)]
    plain = train(rows, out="plain", speedups=False, **settings)
    expected = ["packing"] * (family != "bart") + ["chunked loss"] + ["shared prefixes"] * (family in tiny.DECODERS)
    assert tiny.record_of(runs[0].path)["speedups"] == expected
    assert tiny.record_of(plain.path)["speedups"] == []
    for run in runs:
        assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(plain.path), rel=1e-5)
        assert tiny.record_of(run.path)["level"] != "statistical"


def test_an_output_layer_that_the_chunked_loss_cannot_follow_is_left_to_the_model(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(tiny.PADDED, "gemma2", {**tiny.TUNED["qwen3"], "model_type": "gemma2"})
    monkeypatch.setattr(tiny, "DECODERS", ["gemma2"])
    monkeypatch.setattr("snugfit.speedups.logits.LogitRule.of", classmethod(lambda plain, *_: plain()))
    run = train(
        tiny_language.pairs(), model=save_model(tmp_path / "gemma", "gemma2", final_logit_softcapping=1.0), max_steps=1
    )
    assert "The chunked loss differs" in capsys.readouterr().err
    assert tiny.record_of(run.path)["speedups"] == []


def test_masked_lm_adapts_an_encoder_that_then_classifies(train, tmp_path):
    (text := tmp_path / "notes.txt").write_text("abc abc, abc\n\n" * 24 + "abc " * 30)
    run = train(
        text,
        model=save_model(tmp_path / "bert", "bert"),
        task="masked-lm",
        max_length=40,
        max_steps=80,
        lr=0.01,
        test=text,
    )
    assert run.metrics["test"]["loss"] < run.metrics["test"]["loss_before"] / 3
    filled = run.predict(["abc a<mask>c, abc", "abc"])
    assert [(row["text"], len(row["masks"])) for row in filled] == [("abc abc, abc", 1), ("abc", 0)]
    assert train(model=run.path, out="classifier", max_steps=1).labels == sorted(tiny.COLOURS)


def test_plain_text_and_a_decoder_make_causal_lm(train, tmp_path):
    (text := tmp_path / "notes.txt").write_text("one, two, three\nfour; five\n\nsix\n" * 4)
    run = train(text, model=save_model(tmp_path / "gpt2", "gpt2"))
    assert (run.task, tiny.record_of(run.path)["data"]["training"]["rows"]) == ("causal-lm", 12)
    assert run.evaluate(text)["perplexity"] < run.metrics["eval"]["perplexity_before"]


def test_the_commands_follow_a_prompt_and_other_column_names(cli, tmp_path):
    rows = [{"left": row["prompt"], "right": "?", "out": row["completion"]} for row in tiny_language.pairs(8)]
    data, model = tiny.write_csv(tmp_path / "rows.csv", rows), save_model(tmp_path / "t5", "t5")
    code, out, err = cli(
        "train", data, "--model", model, "--prompt", "{right} of {left}", "--label", "out", "--out", "run"
    )
    assert (code, out.split()[3]) == (0, "before")
    assert "Validation before training" in err
    other = [{"left": "red", "right": "?", "reference1": "rot", "reference2": "rouge"}]
    assert "bleu" in json.loads(cli("evaluate", "run", tiny.write_csv(tmp_path / "other.csv", other), "--json")[1])
    assert json.loads(cli("predict", "run", "--input", "?", "--input", "red")[1])["input"] == {
        "right": "?",
        "left": "red",
    }
    parts, whole = (
        json.loads(cli("predict", "run", *given)[1]) for given in (["--input=?", "--input=red"], ["--input=? of red"])
    )
    assert parts["text"] == whole["text"] == snugfit.load("run").predict("? of red")["text"]
    assert cli("predict", "run", data, "--out", "written.csv", "--beams", 2)[0] == 0
    assert (tmp_path / "written.csv").read_text().startswith("left,right,out,predicted_text,predicted_finish_reason")
    assert json.loads(
        cli(
            "plan",
            data,
            "--model",
            model,
            "--label",
            "out",
            "--text",
            "left",
            "--task",
            "seq2seq",
            "--estimate",
            "--json",
        )[1]
    )["fits"]


def test_t5_is_kept_from_fp16_also_on_a_resume(train, tmp_path, capsys):
    settings = {"model": save_model(tmp_path / "t5", "t5"), "precision": "fp16"}
    run = train(tiny_language.pairs(), epochs=1, **settings)
    assert "overflow fp16" in capsys.readouterr().err
    run = train(tiny_language.pairs(), epochs=2, resume=True, **settings)
    assert tiny.record_of(run.path)["recipe"]["precision"] in ("fp32", "bf16")


@pytest.mark.parametrize(("family", "precision"), [("t5", "bf16"), ("gpt2", "bf16"), ("llama", "fp16")])
def test_half_precision_follows_fp32(train, tmp_path, family, precision):
    settings = {"model": save_model(tmp_path / family, family), "max_steps": 3, "eval_size": 0.1, "optimizer": "sgd"}
    logs = [
        tiny.log_of(train(tiny_language.pairs(), out=name, precision=name, **settings).path)
        for name in (precision, "fp32")
    ]
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in logs[0]] == pytest.approx([line[name] for line in logs[1]], rel=0.03)


def test_a_decoder_classifies_as_the_stock_model_does(train, tmp_path):
    run = train(model=tiny.save_model(tmp_path / "llama", "llama"), epochs=12, lr=0.01, eval_size=0)
    rows = tiny.rows()
    assert [found["label"] for found in run.predict(rows)] == [row["label"] for row in rows]
    assert tiny.record_of(run.path)["speedups"] == ["packing", "row slicing", "shared prefixes"]


@pytest.mark.parametrize(
    ("family", "settings", "problem"),
    [
        ("bert", {"task": "seq2seq"}, "needs an encoder-decoder model"),
        ("t5", {"task": "chat"}, "needs a decoder model"),
        ("gpt2", {"task": "masked-lm", "text": "prompt"}, "needs an encoder model"),
        ("gpt2", {"max_target_length": 8}, "--max-target-length needs"),
        ("gpt2", {"class_weights": "balanced"}, "--class-weights needs"),
        ("gpt2", {"lora_rank": 4}, "--lora-rank needs LoRA. Leave out --lora-rank, or add --lora"),
        ("gpt2", {"lora": True, "lora_targets": "c_atn"}, "Did you mean 'c_attn'"),
        ("gpt2", {"freeze": 3}, "has 2 layers"),
        ("t5", {"metric": "accuracy"}, "has no metric"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(train, tmp_path, family, settings, problem):
    with pytest.raises(snugfit.UserError, match=problem):
        train(tiny_language.pairs(), model=save_model(tmp_path / family, family), **settings)
    assert not (tmp_path / "run").exists()


def test_dropout_that_cannot_be_keyed_lowers_the_level(train, tmp_path, monkeypatch):
    """OPT flattens its padded rows before a dropout."""
    sizes = {"model_type": "opt", "ffn_dim": 48, "word_embed_proj_dim": 32}
    monkeypatch.setitem(tiny.PADDED, "opt", {**tiny.PADDED["neox"], **sizes})
    monkeypatch.setattr(tiny, "DECODERS", ["opt"])
    run = train(tiny_language.pairs(), model=save_model(tmp_path / "opt", "opt"), max_steps=1, speedups=False)
    assert tiny.record_of(run.path)["level"] == "statistical"
