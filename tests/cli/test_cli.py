import csv
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests import tiny


@pytest.fixture
def trained(cli, data, model, tmp_path):
    code, out, err = cli("train", data, "--model", model, "--test", data, "--max-steps", 3)
    assert code == 0, err
    return tmp_path / "runs" / "colours", out, err


def test_train_shows_what_it_inferred_and_prints_the_scores(trained):
    folder, out, err = trained
    assert all(part in err for part in ("classification; text from 'text'", "blue (16)", "padding-free", "Memory:"))
    assert all(part in out for part in ("validation", "test", "macro_f1", "95% interval", "baseline", "f1/red"))
    assert {path.name for path in folder.glob("[!.]*")} == {
        "model",
        "run.json",
        "metrics.json",
        "log.jsonl",
        "checkpoints",
        "report.html",
        "details.json",
        "label-errors.csv",
        "steps.bin",
    }
    assert str(folder) not in (folder / "run.json").read_text()


def test_evaluate_prints_the_stored_test_scores(cli, trained, data):
    code, out, _ = cli("evaluate", trained[0], data, "--json")
    assert (code, json.loads(out)) == (0, json.loads((trained[0] / "metrics.json").read_text())["test"])


def test_predict_takes_a_text_a_table_or_lines(cli, trained, tmp_path):
    texts = ["red w1, w2", "=1+1", "NA"]
    tiny.write_csv(tmp_path / "new.csv", [{"id": f"00{n}", "message": text} for n, text in enumerate(texts)])
    (tmp_path / "new.txt").write_text("\n".join(texts))
    ways = [["new.csv"], ["new.txt"], [part for text in texts for part in ("--input", text)]]
    found = [[json.loads(line) for line in cli("predict", trained[0], *way)[1].splitlines()] for way in ways]
    assert all([row["probabilities"] for row in rows] == [row["probabilities"] for row in found[0]] for rows in found)
    assert cli("predict", trained[0], "new.csv", "--out", "out.csv")[:2] == (0, "")
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(row["id"], row["message"]) for row in written] == [("000", texts[0]), ("001", "'=1+1"), ("002", "NA")]
    assert [row["predicted_label"] for row in written] == [row["label"] for row in found[0]]


@pytest.mark.parametrize(
    ("name", "text"),
    [("c.yaml", "lr: 1e-3\nmax-steps: 9"), ("c.toml", "lr = 1e-3\nmax_steps = 9"), ("c.json", '{"lr": 1e-3}')],
)
def test_flags_win_over_a_config_file(cli, data, model, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert cli("train", data, "--model", model, "--config", name, "--max-steps", 1, "--out", "run")[0] == 0
    recipe = tiny.record_of(tmp_path / "run")["recipe"]
    assert (recipe["lr"], recipe["max_steps"]) == (1e-3, 1)


FILES = {
    "empty.csv": "",
    "one.csv": "text,label\nred w1,a\nred w2,a\n",
    "hole.csv": "text,label\nred w1,red\nred w2,\nblue,blue\n",
    "unseen.csv": "text,label\nred w1,red\nred w2,Blue\n",
    "bad.yaml": "lrate: 1",
    "full/notes.txt": "mine",
    "hollow/readme": "",
}


@pytest.mark.parametrize(
    ("arguments", "cause", "fix"),
    [
        (["colors.csv"], "There is no file colors.csv", "Did you mean 'colours.csv'"),
        (["colours.csv", "--label", "lable"], "no column 'lable'", "Did you mean 'label'"),
        (["colours.csv", "--model", "hollow"], "has no config.json", "save_pretrained"),
        (["colours.csv", "--model", "no-tokenizer"], "tokenizer files are missing", "copy the whole model again"),
        (["empty.csv"], "is empty", "Check"),
        (["one.csv"], "only one class, 'a'", "add rows of another"),
        (["hole.csv"], "line 3: the label in column 'label' is empty", "Fill it in"),
        (["colours.csv", "--eval", "unseen.csv"], "line 3: the label 'Blue'", "Did you mean 'blue'"),
        (["colours.csv", "--test", "unseen.csv"], "line 3: the label 'Blue'", "Correct it"),
        (["colours.csv", "--out", "full"], "is not empty", "--overwrite"),
        (["colours.csv", "--epoch", "2"], "Unknown option '--epoch'", "Did you mean '--epochs'"),
        (["colours.csv", "--config", "bad.yaml"], "Unknown setting 'lrate'", "The settings are"),
        (["colours.csv", "--batch-size", "0"], "--batch-size cannot be '0'", "a whole number from 1"),
        (["colours.csv", "--memory", "2"], "--memory cannot be '2'", "such as 2GiB"),
        (["colours.csv", "--max-length", "999"], "takes at most 66 tokens", "Lower --max-length"),
        (["colours.csv", "--metric", "pearson"], "no metric 'pearson'", "'macro_f1'"),
        (["colours.csv", "--class-weights", "rde=2"], "'rde', which is not a label", "Did you mean 'red'"),
        (["colours.csv", "--device", "cuda:9"], "no cuda:9 device", "Leave --device out"),
    ],
)
def test_a_mistake_gets_its_cause_and_fix_and_leaves_nothing(cli, data, model, tmp_path, arguments, cause, fix):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copytree(model, tmp_path / "no-tokenizer", ignore=shutil.ignore_patterns("tokenizer*"))
    code, out, err = cli("train", "--model", model, *arguments)
    assert (code, out) == (2, "")
    assert cause in err
    assert fix in err
    assert not (tmp_path / "runs").exists()


def test_an_untrained_model_does_not_predict(cli, model):
    code, _, err = cli("predict", model, "--input", "red")
    assert code == 2
    assert "is not a trained classifier" in err


class EmptyHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(("reachable", "message"), [(True, "no model of that name"), (False, "cannot be reached")])
def test_a_missing_model_is_told_from_a_missing_network(data, tmp_path, reachable, message):
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub_settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": str(int(not reachable))}
        command = [sys.executable, "-m", "snugfit", "train", data, "--model", "nobody/nothing", "--out", tmp_path / "o"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | hub_settings)
        hub.shutdown()
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_help_imports_no_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "snugfit", "train", "--help"], capture_output=True)
    assert b"--batch-size" in done.stdout
    assert b" torch" not in done.stderr


def test_labels_cannot_steer_the_terminal(cli, model, tmp_path):
    rows = [{**row, "label": f"\x1b[2J{row['label']}"} for row in tiny.rows()]
    code, out, err = cli("train", tiny.write_csv(tmp_path / "a.csv", rows), "--model", model, "--max-steps", 1)
    assert code == 0
    assert "\x1b" not in out + err
