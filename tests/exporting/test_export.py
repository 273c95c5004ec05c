import json
import shutil
import sys
from pathlib import Path

import ctranslate2
import numpy as np
import onnxruntime
import pytest
from fastapi.testclient import TestClient

import snugfit
from snugfit.api.export import Export, _judge
from snugfit.exporting import to_ctranslate
from snugfit.serving.app import make_app
from snugfit.serving.service import Service
from tests import tiny, tiny_language, without_torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TEXTS = [row["text"] for row in tiny.rows(12, seed=5)]
PROMPTS = ["red", "green.......", "blue..", "white" + "." * 11]


@pytest.fixture(scope="module")
def device():
    return "cpu"


@pytest.fixture(scope="module")
def classifier(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    settings = {"model": model, "test": tiny.rows(60, seed=1), "epochs": 8, "batch_size": 8, "lr": 3e-3}
    run = snugfit.train(tiny.rows(96), out=folder / "run", device="cpu", **settings)
    return run, snugfit.export(run, folder / "fp32"), snugfit.export(run, folder / "int8", int8=True)


def chances(run, texts):
    return np.array([[*row["probabilities"].values()] for row in run.predict(texts)])


def test_an_fp32_export_is_the_same_model(classifier, cli):
    run, made, _ = classifier
    assert (made.runtime, made.rows, made.agreement) == ("onnx", 60, 1)
    assert made.scores["macro_f1"] == pytest.approx([run.metrics["test"]["macro_f1"]] * 2)
    assert "60 of 60 rows" in str(made)
    opened = snugfit.load(made)
    assert chances(opened, TEXTS) == pytest.approx(chances(run, TEXTS), abs=1e-5)
    assert opened.evaluate(tiny.rows(60, seed=1)) == pytest.approx(run.metrics["test"])
    assert json.loads(cli("predict", made.path, "--input", "w1 red")[1])["label"] == "red"
    service = Service(opened._predictor, "export")
    answer = TestClient(make_app(service, None, None)).post("/predict", json={"inputs": "w1 blue"})
    service.batcher.close()
    assert "blue" in answer.text.partition("score")[0]


SERVED = """
import snugfit.api.serve
from fastapi.testclient import TestClient
from snugfit.serving.app import make_app
from snugfit.serving.service import Service
service = Service(snugfit.load(given[0])._predictor, "export")
answer = TestClient(make_app(service, None, None)).post(given[1], json=given[2])
service.close()
result = [answer.text, dict(answer.headers)]
"""


def test_an_export_predicts_and_serves_without_torch(classifier, tmp_path):
    run, made, _ = classifier
    texts = [*TEXTS, "", "red [SEP] blue", "w1 " * 600 + "red"]
    found = without_torch.predict(made.path, texts)
    assert [row["label"] for row in found] == [row["label"] for row in run.predict(texts)]
    assert np.array([[*row["probabilities"].values()] for row in found]) == pytest.approx(chances(run, texts), abs=1e-5)
    text, headers = without_torch.run(SERVED, made.path, "/predict", {"inputs": ["w1 blue", texts[-1]]})
    assert "blue" in text.partition("score")[0]
    assert headers["x-truncated-inputs"] == "1"
    tight, whole = without_torch.commands(
        ["predict", made.path, "--input", "red", "--memory", "20MiB"], ["predict", run.path, "--input", "red"]
    )
    assert (tight[0], "cannot fit" in tight[1]) == (2, True)
    assert (whole[0], "needs torch" in whole[1]) == (2, True)


def test_transformers_opens_an_export_whose_tokenizer_is_not_known(classifier, monkeypatch):
    run, made, _ = classifier
    monkeypatch.setattr("snugfit.models.saved_tokenizer._PLAIN", set())
    assert chances(snugfit.load(made), TEXTS) == pytest.approx(chances(run, TEXTS), abs=1e-5)


def test_the_file_runs_without_snugfit_and_holds_no_path(classifier):
    run, made, _ = classifier
    inputs = dict(tiny.tokenizer(segments=True)(TEXTS, padding=True, return_tensors="np"))
    [logits] = onnxruntime.InferenceSession(made.path / "model.onnx").run(["logits"], inputs)
    assert [run.labels[place] for place in logits.argmax(1)] == [row["label"] for row in run.predict(TEXTS)]
    for path in made.path.iterdir():
        assert not any(str(folder).encode() in path.read_bytes() for folder in (sys.prefix, run.path.parent))


def test_int8_is_near_and_a_row_does_not_depend_on_its_batch(classifier):
    run, whole, made = classifier
    opened = snugfit.load(made)
    together = chances(opened, TEXTS)
    assert 0 < np.abs(together - chances(run, TEXTS)).max() < 0.05
    assert np.concatenate([chances(opened, [text]) for text in TEXTS]) == pytest.approx(together, abs=1e-4)
    assert made.bytes[1] < whole.bytes[1]


@pytest.mark.parametrize(
    ("family", "rows"),
    [
        (
            "deberta-v3",
            [
                {"sentence1": row["text"], "sentence2": row["text"][3:] + " w1", "score": len(row["text"]) / 7}
                for row in tiny.rows()
            ],
        ),
        ("modernbert", tiny.tagged(words=20)),
        ("roberta", tiny.questions(words=20)),
    ],
    ids=["regression", "tagging", "extractive-qa"],
)
@pytest.mark.slow
def test_other_encoder_tasks(train, tmp_path, family, rows):
    run = train(rows, model=tiny.save_model(tmp_path / "base", family), max_length=32)
    made = snugfit.export(run, tmp_path / "out")
    assert made.agreement == 1
    assert snugfit.load(made).evaluate(rows) == pytest.approx(run.evaluate(rows), abs=1e-4)
    alone = without_torch.run("result = snugfit.load(given[0]).evaluate(given[1])", made.path, rows)
    assert alone == pytest.approx(run.evaluate(rows), abs=1e-4)


def test_a_masked_model(train, tmp_path):
    rows, settings = tiny_language.rows_for("distilbert")
    run = train(rows, model=tiny_language.save_model(tmp_path / "base", "distilbert"), **settings)
    made = snugfit.export(run, tmp_path / "out")
    assert made.scores["loss"][1] == pytest.approx(made.scores["loss"][0], rel=1e-4)
    assert snugfit.load(made).predict("r<mask>d")["text"] == run.predict("r<mask>d")["text"]
    [alone], [own] = (
        found["masks"] for found in (without_torch.predict(made.path, "r<mask>d"), run.predict("r<mask>d"))
    )
    assert alone == [pytest.approx(suggestion, abs=1e-5) for suggestion in own]


@pytest.mark.parametrize("family", ["t5", "flan-t5", "bart", "gpt2", "llama"])
@pytest.mark.slow
def test_a_model_that_writes(train, tmp_path, family):
    changes = {"d_kv": 8} if "t5" in family else {}
    run = train(tiny_language.pairs(48), model=tiny_language.save_model(tmp_path / "base", family, **changes), epochs=6)
    made = snugfit.export(run, tmp_path / "out")
    opened = snugfit.load(made)
    assert (made.runtime, made.agreement) == ("ctranslate2", 1)
    assert made.scores["loss"][1] == pytest.approx(made.scores["loss"][0], rel=1e-3)
    for options in ({}, {"max_new_tokens": 2}):
        assert opened.predict(PROMPTS, **options) == run.predict(PROMPTS, **options)
    assert without_torch.predict(made.path, PROMPTS) == run.predict(PROMPTS)
    assert len(opened.predict(PROMPTS, beams=2) + opened.predict(PROMPTS, temperature=1.0, top_k=3)) == 8
    kind = ctranslate2.Generator if family in tiny.DECODERS else ctranslate2.Translator
    # Its default would also raise torch's threads, for every later test.
    assert kind(str(made.path), intra_threads=1).model_is_loaded
    heard = []
    [found] = opened._predictor.predict_texts(PROMPTS[1:2], None, lambda row, progress: heard.append(progress.text))
    assert heard[-1] == found["text"]
    if family == "llama":
        asked = {"messages": [{"role": "user", "content": PROMPTS[1]}], "stream": True, "temperature": 0}
        events = without_torch.run(SERVED, made.path, "/v1/chat/completions", asked)[0].split("data: ")[1:-1]
        assert "".join(json.loads(one)["choices"][0]["delta"].get("content") or "" for one in events) == found["text"]
        small = snugfit.export(run, tmp_path / "out", int8=True, overwrite=True)
        assert small.bytes[1] < made.bytes[1] / 2
        assert small.scores["loss"][1] == pytest.approx(made.scores["loss"][0], rel=0.1)


def test_a_plain_model_is_checked_on_given_rows_or_on_answers_alone(tmp_path, cli):
    base = tiny_language.save_model(tmp_path / "base", "llama", tiny_language.CHAT_ML)
    code, out, err = cli("export", base, "--out", "bare", "--json")
    assert (code, json.loads(out)["scores"]) == (0, {})
    assert "give --data" in err
    data = tiny.write_csv(tmp_path / "words.csv", tiny_language.pairs())
    assert "perplexity" in cli("export", base, "--out", "scored", "--data", data)[1]


def test_a_wrong_conversion_is_not_saved(train, tmp_path, monkeypatch):
    base = tiny_language.save_model(tmp_path / "base", "llama")
    run, write = train(tiny_language.pairs(), model=base), to_ctranslate.write
    monkeypatch.setattr(to_ctranslate, "write", lambda _, *rest: write(snugfit.load(base)._predictor.source, *rest))
    with pytest.raises(snugfit.ModelError, match="it was not saved"):
        snugfit.export(run, tmp_path / "out")
    assert not [*tmp_path.glob("*out*")]


def test_mistakes(classifier, cli, data, tmp_path, monkeypatch):
    run, made, _ = classifier
    damaged = Path(shutil.copytree(made.path, tmp_path / "damaged"))
    (damaged / "model.onnx").write_bytes(b"half")
    for arguments, said in [
        (["export", run.path, "--out", made.path], "--overwrite"),
        (["export", run.path, "--out", run.path, "--overwrite"], "Choose another --out"),
        (["export", run.path, "--out", data], "is a file"),
        (["export", made.path, "--out", "again"], "an export already"),
        (["train", data, "--model", made.path], "cannot be trained"),
        (["predict", damaged, "--input", "red"], "Export or copy it again"),
        (["predict", made.path, "--input", "red", "--device", "cuda"], "on the CPU"),
    ]:
        code, _, err = cli(*arguments)
        assert (code, said in err) == (2, True), err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "snugfit[export]" in cli("export", run.path, "--out", "new")[2]


@pytest.mark.parametrize(("int8", "speed", "warns"), [(True, 90, True), (True, 110, False), (False, 90, False)])
def test_an_int8_export_that_is_not_faster_says_so(int8, speed, warns, tmp_path, caplog):
    _judge(Export(tmp_path, "ONNX Runtime", int8, 10, 1.0, (4, 1), (100, speed), {}))
    assert ("no faster on this CPU: 90.0 rows a second against 100.0" in caplog.text) == warns
