"""Nothing is lost: not a finished training, nor a file of the user's."""

import errno
import json
import shutil
import tempfile
from pathlib import Path

import pytest

import snugfit
from snugfit.inference.outputs import safe_cell
from snugfit.tasks.labels.task import LabelTask
from tests import tiny
from tests.reporting.rows import noisy

SETTINGS = {"epochs": 2, "batch_size": 8, "lr": 3e-3, "device": "cpu", "quiet": True}
FILES = [
    *("run.json", "metrics.json", "details.json", "label-errors.csv", "steps.bin", "log.jsonl", "report.html"),
    *(f"model/{name}" for name in ("model.safetensors", "config.json", "snugfit.json", "README.md")),
    *("model/tokenizer.json", "model/tokenizer_config.json"),
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("finished")
    data = tiny.write_csv(folder / "colours.csv", tiny.rows())
    return data, snugfit.train(data, test=data, model=model, out=folder / "run", checkpoint_every=5, **SETTINGS)


def spoil(path, how):
    if how == "cut":
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    else:
        path.unlink()


@pytest.mark.parametrize("how", ["missing", "cut"])
@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_each_command_gives_the_right_result_or_names_the_damage(finished, cli, tmp_path, name, how):
    data, run = finished
    shutil.copytree(run.path, tmp_path / "run")
    spoil(tmp_path / "run" / name, how)
    for command in (["predict", "--input", "red w1"], ["evaluate", data, "--json"], ["report", "--out", "page.html"]):
        status, out, err = cli(command[0], "run", *command[1:])
        if status:
            assert (status, name.partition("/")[0] in err) == (2, True), err
        elif "so it may not answer as it was trained to" not in err:
            assert out == cli(command[0], run.path, *command[1:])[1]
    status, _, err = cli("train", data, "--test", data, "--out", "run", "--resume")
    assert status == 0, err
    assert snugfit.load("run").predict("red w1") == run.predict("red w1")
    assert cli("train", data, "--model", run.path, "--max-steps", 1, "--out", "run", "--overwrite")[0] == 0


@pytest.mark.parametrize("how", ["missing", "cut"])
@pytest.mark.parametrize("name", ["run.json", "model/model.safetensors", "model/snugfit.json"])
def test_with_no_checkpoint_the_loss_is_named(finished, cli, tmp_path, name, how):
    data, run = finished
    shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("step-*"))
    spoil(tmp_path / "run" / name, how)
    resume = ["train", data, "--test", data, "--out", "run", "--resume"]
    for command in (resume, ["report", "run"] if name == "run.json" else ["push", "run", "me/colours"]):
        status, _, err = cli(*command)
        assert (status, f"{name} is {'damaged' if how == 'cut' else 'missing'}" in err) == (2, True), err
    if name != "run.json":
        assert cli("export", "run", "--out", "export")[0] == cli("serve", "run", "--port", 0)[0] == 2


def test_a_resume_with_no_steps_left_says_what_takes_the_time(train, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(snugfit.TrainingError):
        patch.setattr(LabelTask, "assess", lambda *_: bytearray(2**60))
        train(max_steps=1)
    assert " for 1 step\n" in capsys.readouterr().err
    train(max_steps=1, resume=True)
    shown = capsys.readouterr().err
    assert "to score and save; no training steps are left" in shown and "0 steps" not in shown


def test_a_failure_in_the_final_scoring_loses_no_training(train, monkeypatch, tmp_path):
    whole = train(out="whole")
    assert not any((whole.path / "checkpoints").iterdir())
    with monkeypatch.context() as patch, pytest.raises(snugfit.TrainingError, match="add --resume"):
        patch.setattr(LabelTask, "assess", lambda *_: bytearray(2**60))
        train()
    steps = []
    resumed = train(resume=True, callbacks=[steps.append])
    assert (steps, resumed.metrics, resumed.predict("red w1")) == ([], whole.metrics, whole.predict("red w1"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no device that is always full")
def test_a_disk_that_is_full_at_the_start_is_named(train, monkeypatch):
    def full(**options):
        return Path("/dev/full").open("r+b")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(snugfit.UserError, match=rf"Errno {errno.ENOSPC}.*Free some disk space"):
        train()


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_predictions_replace_only_predictions_or_nothing(finished, cli, tmp_path, suffix):
    (data, run), out = finished, tmp_path / "p" / f"a.{suffix}"
    out.parent.mkdir()
    out.touch()
    assert [cli("predict", run.path, data, "--out", out)[0] for _ in range(2)] == [0, 0]
    status, _, err = cli("predict", run.path, f"p/*.{suffix}", "--out", out)
    assert (status, "would replace the input" in err) == (2, True)
    out.write_text(labelled := json.dumps({"input": "a", "label": "b"}) if suffix == "jsonl" else "text,label\na,b\n")
    assert cli("predict", run.path, "--input", "hi", "--out", out)[0] == 2
    assert out.read_text() == labelled


@pytest.mark.parametrize("use", ["none", "edited", "trained on"])
def test_label_errors_that_the_user_has_taken_up_stay(train, use):
    path = train(noisy(160)[0], epochs=4).path / "label-errors.csv"
    if use == "edited":
        path.write_bytes(path.read_bytes().replace(b"red", b"blue", 1))
    before = path.read_bytes()
    for seed in (1, 2):
        train(path if use == "trained on" else None, overwrite=True, seed=seed)
    assert (path.read_bytes() == before) == (use != "none")
    assert len(list(path.parent.glob("label-errors*.csv"))) == 1 + (use != "none")


def test_users_text_neither_steers_a_terminal_nor_forges_a_line(cli, model, tmp_path):
    rows = [row | {"label": f"{row['label']}\x9b2J\nForged"} for row in tiny.rows()]
    data = tiny.write_lines(tmp_path / "a.jsonl", rows)
    for command in (
        ["check", data, "--model", model],
        ["train", data, "--model", model, "--max-steps", 1, "--out", "run"],
        ["predict", "run", "--input", "a\x9b"],
    ):
        status, out, err = cli(*command)
        assert status == 0
        assert not [mark for mark in ("\x9b", "\nForged") if mark in out + err]
    assert json.loads(out)["input"] == {"text": "a\x9b"}


@pytest.mark.parametrize("start", ["", " ", "\n", "\xa0 ", "\ufeff"])
def test_a_formula_stays_text_after_white_space(start):
    assert safe_cell(f"{start}=1+1") == f"'{start}=1+1"
    assert safe_cell(" -1.5") == " -1.5"
