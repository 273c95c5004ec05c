"""Tagging and extractive-qa: windows, losses against the stock model, decoding, and whole runs."""

import itertools
import json
import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, pipeline

import snugfit
from snugfit.batching import Cost, ForwardOptions
from snugfit.data import tags
from snugfit.data.examples import Examples
from snugfit.models.source import Head
from snugfit.speedups.families import family_of
from snugfit.speedups.fused import Fused
from snugfit.speedups.networks import Packed, Padded
from snugfit.tasks.spans.extractive_qa import END, START, ExtractiveQa
from snugfit.tasks.spans.problem import SpanObjective
from snugfit.tasks.spans.tagging import Tagging, best_valid_path
from snugfit.utils.rng import RngKey
from tests import tiny

ENCODERS = [name for name in tiny.TUNED if name not in tiny.DECODERS]
LABELS = tags.labels_for(["blue", "green", "red"])


def letters():
    """A tokenizer with a token for each character."""
    signs = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"abcdefgh,.北京在中国"]
    inner = Tokenizer(models.BPE({sign: n for n, sign in enumerate(signs)}, [], unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=inner, cls_token="[CLS]", pad_token="[PAD]")


def tagger(tokenizer, max_length=16, stride=None):
    return Tagging(tokenizer, LABELS, max_length, stride, {"iob2": True})


def job_of(head, model, network):
    tokenizer = tiny.tokenizer(segments=getattr(model.config, "type_vocab_size", 0) > 1)
    if head is Head.TAGS:
        texts = [" ".join(row["tokens"]) for row in tiny.tagged(4, words=30)]
        task, pairs = tagger(tokenizer, 20), [((text,), ([(0, 2, "red"), (4, 11, "blue")], None)) for text in texts]
    else:
        task = ExtractiveQa(tokenizer, (), 24, 6, {})
        asked = [(row["context"], row["answers"][0]) for row in tiny.questions(4, words=20)]
        pairs = [(("w2 w3", passage), [(answer["answer_start"], answer["text"])]) for passage, answer in asked]
    return SpanObjective(model, network, Cost(), task, task.encode(Examples.of(pairs)).sequences)


def span_decoder(head, family, device):
    torch.manual_seed(0)
    return head.loader.from_config(tiny.config(family, num_labels=len(LABELS) if head is Head.TAGS else 2)).to(device)


def step(job, parts, recompute=False):
    job.module.zero_grad()
    total = 0.0
    for part in parts:
        rng_key = RngKey(1, 5, part) if job.module.training else None
        loss = job.forward(part, rng_key, ForwardOptions(recompute))[0].sum() / job.weights.sum()
        loss.backward()
        total += loss.item()
    return total, tiny.gradient(job.module)


def stock_step(job, head, device):
    """A row at a time, since the stock loss for answers counts padding."""
    job.module.zero_grad()
    total = 0.0
    for row in range(len(job.lengths)):
        one = job.sequences.take(np.array([row]))
        arrays = {"input_ids": one.inputs.ids} | (
            {"token_type_ids": one.inputs.types} if one.inputs.types.any() else {}
        )
        if head is Head.TAGS:
            arrays["labels"] = np.where(one.targets.ids < 0, -100, one.targets.ids)
        else:
            arrays["start_positions"], arrays["end_positions"] = ((one.targets.ids & e).argmax() for e in (START, END))
        inputs = {name: torch.tensor(array, device=device).long()[None] for name, array in arrays.items()}
        loss = job.module(**inputs).loss * job.weights[row] / job.weights.sum()
        loss.backward()
        total += loss.item()
    return total, tiny.gradient(job.module)


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    assert tiny.distance(found[1], expected[1]) < 1e-5


@pytest.mark.parametrize("head", [Head.TAGS, Head.ANSWERS])
@pytest.mark.parametrize("family", [*ENCODERS, "electra"])
def test_loss_and_gradient_are_the_stock_models_under_any_split(family, head, device):
    model, where = span_decoder(head, family, device).eval(), torch.device(device)
    networks = [
        Padded(model, where),
        *(way(family_of(model, head), where) for way in (Packed, Fused) if family in ENCODERS),
    ]
    jobs = [job_of(head, model, network) for network in networks]
    rows = np.arange(len(jobs[0].lengths))
    assert len(rows) > 4
    expected = stock_step(jobs[0], head, device)
    for job in jobs:
        assert_same(step(job, [rows]), expected)
    model.train()
    with_dropout = step(jobs[0], [rows])
    assert tiny.distance(with_dropout[1], expected[1]) > 0.02
    for job, recompute in itertools.product(jobs, (False, True)):
        assert_same(step(job, [rows[1::2], rows[::2]], recompute), with_dropout)


WORDS = st.lists(st.tuples(st.text("abc", min_size=1, max_size=4), st.sampled_from(["O", "O", *LABELS])), max_size=30)


@given(WORDS, st.integers(4, 20), st.integers(0, 3))
def test_windows_tag_each_piece_once_and_perfect_logits_give_the_entities_back(pairs, max_length, stride):
    text, spans, at = " ".join(word for word, _ in pairs), [], 0
    for word, _ in pairs:
        spans.append((at, at + len(word)))
        at += len(word) + 1
    entities = [(spans[a][0], spans[b - 1][1], kind) for a, b, kind in tags.entities_in(tag for _, tag in pairs)]
    task = tagger(letters(), max_length, stride)
    [windows] = task.encode(Examples.of([((text,), (entities, None))])).rows
    targets = [window.targets[window.targets >= 0] for window in windows]
    assert max(len(window.ids) for window in windows) <= max_length
    assert sum(map(len, targets)) == len(text.replace(" ", ""))
    found = task.read((text,), ((), None), windows, [9 * np.eye(len(LABELS))[row] for row in targets])["entities"]
    assert [(one["start"], one["end"], one["label"]) for one in found] == entities
    assert all(one["text"] == text[one["start"] : one["end"]] for one in found)


@pytest.mark.parametrize(("text", "entity"), [("北京在中国", (3, 5, "red")), ("ab, cd.", (4, 6, "blue"))])
def test_an_entity_needs_no_space_around_it(text, entity):
    task = tagger(letters())
    [[window]] = task.encode(Examples.of([((text,), ([entity], None))])).rows
    [found] = task.read((text,), ((), None), [window], [np.eye(len(LABELS))[window.targets[1:-1]]])["entities"]
    assert (found["start"], found["end"], found["label"]) == entity


@pytest.mark.parametrize("seed", range(20))
def test_the_decoded_tags_are_the_likeliest_valid_ones(seed):
    chances = np.random.default_rng(seed).normal(size=(4, 5))

    def is_valid(path):
        return all(now % 2 or not now or before in (now - 1, now) for before, now in itertools.pairwise((0, *path)))

    valid = filter(is_valid, itertools.product(range(5), repeat=4))
    assert tuple(best_valid_path(chances)) == max(valid, key=lambda path: chances[range(4), path].sum())


@given(st.text("abcd 北京", min_size=1, max_size=60), st.data())
def test_an_answer_anywhere_in_a_long_passage_is_found_again(passage, data):
    start = data.draw(st.integers(0, len(passage) - 1))
    answer = passage[start : start + 3].strip()
    start = passage.index(answer, start)
    task = ExtractiveQa(letters(), (), 14, 4, {"threshold": 0.0})
    [windows] = task.encode(Examples.of([(("ab", passage), [(start, answer)] * bool(answer))])).rows
    # A window is surer of an answer than of none.
    logits = [((w.targets[:, None] & [START, END]) > 0) * (1.0 + 4 * np.arange(len(w.ids))[:, None]) for w in windows]
    found = task.decide(task.read(("ab", passage), (), windows, logits))
    assert max(len(window.ids) for window in windows) <= 14
    assert (found["answer"], found["start"]) == (answer, start if answer else None)


def test_the_threshold_is_the_one_with_the_best_f1():
    generator, task = np.random.default_rng(0), ExtractiveQa(letters(), (), 14, 4, {"threshold": 0.0})
    answerable = generator.random(60) < 0.5
    f1 = generator.random(60) * answerable
    judged = np.column_stack([f1, f1 > 0.8, answerable, generator.normal(3 + 2 * answerable)])
    best = max(np.where(judged[:, 3] >= cut, f1, ~answerable).mean() for cut in [*judged[:, 3], np.inf])
    untuned = task.scorer(judged)(np.ones(60))["f1"]
    task.tune(judged)
    assert task.scorer(judged)(np.ones(60))["f1"] == pytest.approx(best)
    assert best > untuned


def test_a_tagger_learns_and_works_on_raw_text_and_in_the_stock_pipeline(train, tmp_path, cli):
    test = tiny.tagged(20, seed=1, words=40)
    run = train(tiny.tagged(96), test=test, epochs=12, max_length=12)
    assert run.metrics["test"]["entity_f1"] == run.metrics["test"]["recall/red"] == 1
    assert run.metrics["test"]["entity_f1_baseline"] == 0
    assert tiny.record_of(run.path)["speedups"] == ["packing", "row slicing"]
    text = "w5  " * 30 + "green w0 w7 red"
    found = [(one["start"], one["end"], one["label"], one["text"]) for one in run.predict(text)["entities"]]
    assert found == [(120, 128, "green", "green w0"), (132, 135, "red", "red")]
    assert run.predict([["w5", "green", "w0"]])[0]["tags"] == ["O", "B-green", "I-green"]
    assert run.predict({"tokens": ["red", "w4"]})["tags"] == ["B-red", "O"]
    assert run.predict("") == {"entities": []}
    assert run.evaluate([{"text": "w5 green w0", "spans": [[3, 11, "green"]]}])["entity_f1"] == 1
    stock = pipeline("token-classification", str(run.path / "model"), aggregation_strategy="simple", device="cpu")
    assert [(one["start"], one["end"], one["entity_group"]) for one in stock("w5 green w0")] == [(3, 11, "green")]
    code, out, _ = cli("predict", run.path, "--input", "w5 red")
    assert (code, json.loads(out)["entities"][0]["text"]) == (0, "red")
    tiny.write_csv(tmp_path / "new.csv", [{"id": "007", "text": "blue w9"}])
    assert cli("predict", run.path, "new.csv", "--out", "out.csv")[0] == 0
    assert (tmp_path / "out.csv").read_text().startswith('id,text,predicted_entities\n007,blue w9,"[{""start"": 0')
    (run.path / "model" / "snugfit.json").unlink()
    assert snugfit.load(run.path / "model").evaluate(test)["entity_f1"] == 1


def test_a_model_learns_to_answer_and_to_abstain(train, cli):
    held = tiny.questions(40, seed=1, words=25, unanswerable=0.3)
    run = train(tiny.questions(128, words=14, unanswerable=0.3), eval=held, epochs=10, max_length=20)
    assert run.metrics["eval"]["f1/answerable"] == run.metrics["eval"]["exact_match/unanswerable"] == 1
    assert json.loads((run.path / "model" / "snugfit.json").read_text())["fitted"]["threshold"] != 0
    assert run.evaluate(held) == pytest.approx(run.metrics["eval"])
    passage = "w5 " * 50 + "blue w6"
    found = run.predict({"question": "w2 w3", "context": passage})
    assert (found["answer"], found["start"], found["end"]) == ("blue", 150, 154)
    assert run.predict(f"question: w2 w3 context: {passage}")["text"] == "blue"
    assert [row["answer"] for row in run.predict([("w2 w3", "w5 w6"), ("w2 w3", "")])] == ["", ""]
    code, out, _ = cli("predict", run.path, "--input", "w2 w3", "--input", "w5 red w6")
    assert (code, json.loads(out)["answer"]) == (0, "red")
    (run.path / "model" / "snugfit.json").unlink()
    assert snugfit.load(run.path / "model").evaluate(held)["f1/answerable"] == 1


@pytest.mark.parametrize("rows", [tiny.tagged(words=20), tiny.questions(words=12)], ids=["tagging", "extractive-qa"])
def test_speedups_a_split_and_a_resume_change_nothing(train, rows, device):
    settings = {"optimizer": "sgd", "lr": 0.05, "max_length": 16, "precision": "fp32"}
    seen = []
    fast = train(rows, "fast", callbacks=[lambda step: seen.extend(step.row_ids)], **settings)
    plain = train(rows, "plain", speedups=False, micro_tokens=30, **settings)
    assert tiny.losses_of(fast.path) == pytest.approx(tiny.losses_of(plain.path), rel=1e-4)
    assert max(seen) < len(rows)
    assert len(seen) > 2 * len(set(seen))
    with pytest.raises(snugfit.Stopped):
        train(
            rows, "stopped", callbacks=[lambda step: step.step == 3 and signal.raise_signal(signal.SIGTERM)], **settings
        )
    resumed = train(rows, "stopped", resume=True, **settings)
    assert device != "cpu" or tiny.weights_of(resumed.path) == tiny.weights_of(fast.path)


@pytest.mark.parametrize("rows", [tiny.tagged(), tiny.questions()], ids=["tagging", "extractive-qa"])
def test_lora_saves_a_model_that_scores_as_it_did_in_training(train, rows):
    run = train(rows, eval=rows[:20], lora=True, lr=0.01)
    assert run.evaluate(rows[:20]) == pytest.approx(run.metrics["eval"])
    assert (run.path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (tiny.tagged(), {"stride": 20, "max_length": 20}, "must be under --max-length"),
        (tiny.tagged(), {"class_weights": "balanced"}, "--class-weights needs"),
        (tiny.tagged(), {"eval": [{"tokens": ["a", "b"], "tags": ["B-pink", "O"]}]}, "row 1: the type 'pink'"),
        (tiny.rows(), {"stride": 4}, "--stride needs"),
        (tiny.rows(), {"task": "extractive-qa"}, "takes a question, a passage and an answer"),
    ],
)
def test_what_cannot_work_is_refused(train, rows, settings, message):
    with pytest.raises(snugfit.UserError, match=message):
        train(rows, **settings)
