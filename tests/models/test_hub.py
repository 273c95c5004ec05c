"""Models by name, from a stand-in for the Hub on loopback."""

import hashlib
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

import snugfit
from tests import tiny_language


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.refs.get((repo, revision), revision)
        content = self.server.commits.get(commit, {}).get(name)
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", commit)
        if content is None:
            self.send_header(
                "X-Error-Code", "EntryNotFound" if commit in self.server.commits or not rest else "RevisionNotFound"
            )
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a folder the newest commit of me/model, and returns that commit."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.refs, server.commits, url = {}, {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hub")}
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)  # It keeps its first address.

        def add(folder):
            commit = server.refs["me/model", "main"] = f"{len(server.commits) + 1:040}"
            server.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
            return commit

        yield add
        server.shutdown()


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompted")
    settings = {"model": tiny_language.save_model(folder / "base", "t5"), "max_steps": 1, "device": "cpu"}
    return snugfit.train(tiny_language.pairs(), prompt="w1 {prompt}", out=folder / "run", quiet=True, **settings)


def header(run):
    return huggingface_hub.metadata_load(run.path / "model" / "README.md")


def test_the_prompt_comes_though_transformers_cached_the_model_first(publish, prompted, monkeypatch, capsys):
    publish(prompted.path / "model")
    for loader in (transformers.AutoTokenizer, transformers.AutoModelForSeq2SeqLM):
        loader.from_pretrained("me/model")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        snugfit.load("me/model")
        assert "Load the model once with a network" in capsys.readouterr().err
    assert snugfit.load("me/model").prompt == "w1 {prompt}"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert snugfit.load("me/model").prompt == "w1 {prompt}"
    assert not capsys.readouterr().err


def test_a_name_gives_the_newest_commit_and_a_revision_its_own(publish, train, monkeypatch):
    old, new = train(out="old"), train(out="new", seed=1)
    commit = publish(old.path / "model")
    assert snugfit.load("me/model").predict("red") == old.predict("red")
    publish(new.path / "model")
    assert snugfit.load("me/model").predict("red") == new.predict("red") != old.predict("red")
    assert snugfit.load(f"me/model@{commit}").predict("red") == old.predict("red")
    with pytest.raises(snugfit.UserError, match="name and revision"):
        snugfit.load("me/model@v9")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert snugfit.load("me/model").predict("red") == new.predict("red")


@pytest.mark.parametrize("lora", [False, True])
def test_a_resume_takes_the_commit_that_the_run_started_from(publish, train, model, tmp_path, lora):
    commit = publish(tmp_path / model)
    whole = train(model="me/model", out="whole", lora=lora)
    with pytest.raises(snugfit.Stopped):
        train(
            model="me/model", lora=lora, callbacks=[lambda step: step.step == 3 and signal.raise_signal(signal.SIGTERM)]
        )
    publish(whole.path / "model")
    resumed = train(model="me/model", resume=True)
    assert resumed.predict("red") == whole.predict("red")
    further = train(model="me/model", resume=True, epochs=3)
    assert json.loads((further.path / "run.json").read_text())["base_commit"] == commit
    assert (
        header(further)["base_model"] == header(train(model=str(further.path), out="next"))["base_model"] == "me/model"
    )


def test_an_export_loads_by_name(publish, train, tmp_path):
    pytest.importorskip("onnxruntime")
    made = snugfit.export(train(), tmp_path / "export")
    publish(made.path)
    assert snugfit.load("me/model").predict("red") == snugfit.load(made).predict("red")


def test_a_card_does_not_call_an_encoder_decoder_text_generation(prompted):
    assert ("pipeline_tag" in header(prompted), "text2text-generation" in header(prompted)["tags"]) == (False, True)


@pytest.mark.parametrize(
    ("family", "head"), [("llama", "CausalLM"), ("t5", "Seq2SeqLM"), (None, "SequenceClassification")]
)
def test_pefts_auto_classes_load_the_adapter_as_the_model(publish, train, model, tmp_path, family, head):
    import peft

    publish(tmp_path / (tiny_language.save_model(tmp_path / "base", family) if family else model))
    run = train(tiny_language.pairs() if family else None, model="me/model", lora=True)
    publish(run.path / "model")
    options = {"dtype": torch.float32} | ({} if family else {"num_labels": 3})
    adapted = getattr(peft, f"AutoPeftModelFor{head}").from_pretrained(run.path / "adapter", **options)
    merged = getattr(transformers, f"AutoModelFor{head}").from_pretrained(run.path / "model")
    ids = transformers.AutoTokenizer.from_pretrained(run.path / "adapter")("red w1", return_tensors="pt").input_ids
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "t5" else {})
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-5, rtol=1e-4)
