"""Writing in batches against stock `generate` on each row alone."""

import collections
import io

import pytest
import torch
from transformers import AutoTokenizer

import snugfit
from snugfit import Generation
from snugfit.generation import search, steps
from tests import tiny, tiny_language

TEXTS = ["a", "the longest of all these rows, by far", "two words", "zz", "a row of middling size", "q?", "one more"]
RULES = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 3, "forced_eos_token_id": 2}


def restless(folder, family, **rules):
    """A random model that writes rows of different lengths, since several tokens stop it."""
    tiny_language.save_model(folder, family)
    model = tiny_language.model(family, max_position_embeddings=256).eval()
    for name, weight in model.named_parameters():
        weight.data *= 4 if weight.dim() > 1 and ("t5" not in family or ".block." in name) else 1
    model.generation_config.update(eos_token_id=[2, *range(10, 100, 12)], **rules)
    model.save_pretrained(folder)
    return model, AutoTokenizer.from_pretrained(folder)


def stock(model, tokenizer, **options):
    texts = []
    for text in TEXTS:
        inputs = tokenizer(text, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False, **options)[0].tolist()
        ids = ids[1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
        written = tokenizer.decode(
            ids[: -1 if ids[-1] in model.generation_config.eos_token_id else None], skip_special_tokens=True
        )
        texts.append(written.strip() if model.config.is_encoder_decoder else written)
    return texts


def texts_of(predictions):
    return [prediction["text"] for prediction in predictions]


@pytest.mark.parametrize("rules", [{}, RULES], ids=["free", "ruled"])
@pytest.mark.parametrize("family", [*tiny.SEQ2SEQ, *tiny.DECODERS])
def test_greedy_and_beam_search_equal_stock_generate(tmp_path, family, rules):
    model, tokenizer = restless(tmp_path, family, **rules)
    run = snugfit.load(tmp_path, device="cpu")
    greedy = texts_of(run.predict(TEXTS, max_new_tokens=12))
    assert greedy == stock(model, tokenizer)
    assert len(set(greedy)) > 2
    assert texts_of(run.predict(TEXTS, max_new_tokens=12, beams=3)) == stock(model, tokenizer, num_beams=3)


@pytest.fixture
def padded(monkeypatch):
    """As for a decoder with no padding-free path."""
    monkeypatch.setattr("snugfit.tasks.language.generator.is_continuous", lambda *_: False)


@pytest.mark.parametrize("family", ["flan-t5", "llama"])
def test_finished_rows_leave_the_batch(tmp_path, monkeypatch, padded, family):
    restless(tmp_path, family)
    sizes, run = [], steps.Cached._run
    monkeypatch.setattr(
        steps.Cached, "_run", lambda self, **given: (run(self, **given), sizes.append(len(self.logits)))
    )
    found = snugfit.load(tmp_path, device="cpu").predict(TEXTS, max_new_tokens=40)
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == len(TEXTS) > sizes[-1]
    assert "stop" in {prediction["finish_reason"] for prediction in found}


@pytest.mark.parametrize("how", [{}, {"beams": 2}, {"temperature": 1.5, "top_p": 0.9}])
def test_running_out_of_memory_changes_no_text(tmp_path, monkeypatch, padded, how):
    restless(tmp_path, "gpt2")
    run = snugfit.load(tmp_path, device="cpu")
    expected, forward, refused = run.predict(TEXTS, max_new_tokens=12, **how), steps.Cached._run, []

    def limited(self, **inputs):
        if inputs["attention_mask"].numel() > 110:
            refused.append(1)
            raise torch.OutOfMemoryError
        forward(self, **inputs)

    monkeypatch.setattr(steps.Cached, "_run", limited)
    assert run.predict(TEXTS, max_new_tokens=12, **how) == expected
    assert refused


def test_samples_follow_the_seed_and_the_row(tmp_path):
    restless(tmp_path, "gpt2")
    run = snugfit.load(tmp_path, device="cpu")
    first = texts_of(run.predict(["same"] * 6, temperature=2, max_new_tokens=8))
    assert len(set(first)) > 3
    assert texts_of(run.predict(["same"] * 3, temperature=2, max_new_tokens=8)) == first[:3]
    assert texts_of(run.predict(["same"] * 6, temperature=2, max_new_tokens=8, seed=1)) != first
    assert run.predict(TEXTS, temperature=2, top_k=1, max_new_tokens=8) == run.predict(TEXTS, max_new_tokens=8)


@pytest.mark.parametrize(
    ("how", "shares"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
    ],
)
def test_sampling_has_the_right_distribution(how, shares):
    scores = 2 * torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    tokens = search.sample(scores.expand(500, -1), torch.arange(500) / 500, Generation(temperature=2, **how))
    counts = collections.Counter(tokens.tolist())
    assert [counts[token] / 500 for token in range(4)] == pytest.approx(shares, abs=0.004)


def test_a_prompt_that_fills_the_model_still_gets_an_answer(tmp_path, capsys):
    restless(tmp_path, "gpt2", suppress_tokens=[*range(7), *range(10, 100, 12)])
    found = snugfit.load(tmp_path, device="cpu").predict(["x" * 400, "x" * 250], max_new_tokens=20)
    assert [(len(row["text"]), row["finish_reason"]) for row in found] == [(20, "length"), (6, "length")]
    assert "1 of 2 rows is longer" in capsys.readouterr().err


def test_the_terminal_chat_remembers_until_told_not_to(tmp_path, cli, monkeypatch):
    folder = tiny_language.save_model(tmp_path / "model", "llama", tiny_language.CHAT_ML, initializer_range=0.5)
    run, hello = snugfit.load(folder, device="cpu"), {"role": "user", "content": "hello"}
    first = run.predict([hello], max_new_tokens=6)["text"]
    second = run.predict({"messages": [hello, {"role": "assistant", "content": first}, hello]}, max_new_tokens=6)[
        "text"
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n\nhello\n/new\nhello\n/quit\nunread\n"))
    assert cli("predict", folder, "--max-new-tokens", 6, "--device", "cpu")[:2] == (0, f"{first}\n{second}\n{first}\n")
    assert first != second


@pytest.mark.parametrize("how", [{"beams": 2, "temperature": 1}, {"top_p": 0.5}, {"num_beams": 2}, {"top_p": 0}])
def test_settings_that_cannot_work_are_refused(tmp_path, how):
    with pytest.raises(snugfit.SettingsError):
        snugfit.load(tiny_language.save_model(tmp_path, "gpt2")).predict("a", **how)


def test_slow_scoring_shows_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("snugfit.utils.messages._FIRST_COUNT_SECONDS", 0)
    run = snugfit.load(tiny_language.save_model(tmp_path, "t5"), device="cpu")
    assert "loss" in run.evaluate(tiny_language.pairs(4), max_new_tokens=2)
    assert "Generated text for 4 rows" in capsys.readouterr().err
