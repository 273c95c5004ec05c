import base64
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from markdown_it import MarkdownIt
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import snugfit
from snugfit.runs import push
from snugfit.training import tracking
from tests import tiny

NASTY = {"red": "<script>alert(1)</script>", "green": "{{x}} | *a* [b](c)", "blue": "=1+1 `_x_`\n---"}


def test_the_card_has_the_data_recipe_and_scores_as_text(train, model, tmp_path):
    data = tiny.write_csv(tmp_path / "<b>.csv", [row | {"label": NASTY[row["label"]]} for row in tiny.rows()])
    run = train(data, test=data, task="classification")
    card = huggingface_hub.ModelCard.load(run.path / "model" / "README.md")
    scores = {(one.dataset_split, one.metric_type): one.metric_value for one in card.data.eval_results}
    assert scores["test", "macro_f1"] == pytest.approx(run.metrics["test"]["macro_f1"], abs=1e-4)
    inlines = [part for block in MarkdownIt().enable("table").parse(card.text) for part in block.children or ()]
    assert {part.type for part in inlines} == {"text"}
    shown = " ".join(part.content for part in inlines)
    assert all(" ".join(label.split()) in shown for label in NASTY.values())
    assert "36 for training" in shown and "--lr 0.003" in shown and "checksum" not in shown
    assert not any(text in card.content for text in ("{{", "<script", str(tmp_path), model))


def test_a_card_that_the_user_changed_stays(train, data):
    path = train().path / "model" / "README.md"
    train(resume=True, epochs=3)
    assert "| 3.0 |" in path.read_text()
    path.write_text(changed := path.read_text() + "Mine.")
    train(resume=True, epochs=4, test=data)
    assert path.read_text() == changed


class Hub(BaseHTTPRequestHandler):
    """The routes that an upload uses."""

    def do_POST(self):
        body, found = self.rfile.read(int(self.headers["Content-Length"])), self.server.found
        url, answer = f"http://127.0.0.1:{self.server.server_port}/me/colours", {}
        if self.path.endswith("/repos/create"):
            found["repo"], answer = json.loads(body), {"url": url}
        elif "/preupload/" in self.path:
            answer = {
                "files": [one | {"uploadMode": "regular", "shouldIgnore": False} for one in json.loads(body)["files"]]
            }
        elif "/commit/" in self.path:
            sent = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            found["files"] = {one["path"]: base64.b64decode(one["content"]) for one in sent}
            answer = {"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_response(401 if b"forbidden" in body else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


def test_push_sends_the_model_and_no_data(train, cli, monkeypatch, tmp_path):
    run = train(max_length=9)
    (run.path / "model" / "notes.txt").write_text("private")
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.found = found = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(push, "HfApi", partial(push.HfApi, f"http://127.0.0.1:{server.server_port}", token="t"))
        pushed, refused = cli("push", run.path, "me/colours"), cli("push", run.path, "me/forbidden")
        server.shutdown()
    assert (pushed[0], pushed[1].strip().endswith("me/colours")) == (0, True), pushed
    assert (refused[0], "hf auth login" in refused[2]) == (2, True)
    assert found["repo"].get("private") or found["repo"]["visibility"] == "private"
    assert found["files"].keys() == {path.name for path in (run.path / "model").iterdir()} - {"notes.txt"}
    # As a download leaves them.
    cache = tmp_path / "cache" / "models--me--colours"
    for name, content in {f"snapshots/{'0' * 40}/{name}": text for name, text in found["files"].items()}.items():
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_bytes(content)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert snugfit.load("me/colours").text_columns == ["text"]


def test_trackers_get_every_step_once_across_a_resume(train, tmp_path, monkeypatch):
    for name, value in {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path)),
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    import mlflow
    import wandb

    train(track="tensorboard,mlflow,wandb", stop_after=1e-3)
    run = train(resume=True)
    wandb.teardown()
    keys, losses, score = tiny.record_of(run.path)["tracked_as"], tiny.losses_of(run.path), run.metrics["eval"]["mcc"]
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses)
    client = mlflow.MlflowClient()
    assert [point.value for point in client.get_metric_history(keys["mlflow"], "train/loss")] == losses
    stored = client.get_run(keys["mlflow"])
    assert (stored.data.params["lr"], stored.data.metrics["final/eval/mcc"]) == ("0.003", score)
    assert b"final/eval/mcc" in b"".join(
        path.read_bytes() for path in tmp_path.glob(f"wandb/*/run-{keys['wandb']}.wandb")
    )


def test_a_tracker_that_is_absent_stops_the_start_and_one_that_breaks_does_not(train, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(snugfit.SettingsError, match=r"snugfit\[wandb\]"):
        train(track=["wandb"])
    monkeypatch.setattr(tracking._TensorBoard, "log", lambda *_: 1 / 0)
    assert train(track="tensorboard").finished
    assert "continues without it" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
def test_bash_completes_commands_and_flags(cli):
    script = cli("completion", "bash")[1]
    for words, wanted in (("sw", "sweep"), ("export run --in", "--int8")):
        ask = f"COMP_WORDS=(snugfit {words}); COMP_CWORD={len(words.split())}; _shtab_snugfit; echo $COMPREPLY"
        assert (
            subprocess.run(["bash"], input=f"{script}\n{ask}", text=True, capture_output=True).stdout.strip() == wanted
        )


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_model_cannot_run_code(model, train, tmp_path):
    pickled, custom = (shutil.copytree(model, tmp_path / name) for name in ("pickled", "custom"))
    (pickled / "model.safetensors").unlink()
    (pickled / "pytorch_model.bin").write_bytes(pickle.dumps(Payload(tmp_path / "ran"), protocol=2))
    (custom / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    (custom / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    for folder in (pickled, custom):
        with pytest.raises(snugfit.ModelError):
            train(model=folder)
    assert not (tmp_path / "ran").exists()
    assert not train()._predictor.model.use_kernels
