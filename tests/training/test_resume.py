"""A run that is stopped in any way goes on to the same weights."""

import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import snugfit
from snugfit.engine.step_runner import StepRunner
from snugfit.runs.folder import RunFolder
from snugfit.runs.record import FORMAT
from tests import tiny, tiny_language

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def device():
    """Only a CPU promises the same bits."""
    return "cpu"


def send_at(number, sent=signal.SIGTERM):
    return [lambda step: step.step == number and signal.raise_signal(sent)]


@pytest.fixture
def stopped(train, tmp_path):
    """A run of 10 steps with checkpoints after steps 6 and 7, and its best weights from step 5."""
    with pytest.raises(snugfit.Stopped, match=r"SIGTERM after step 7.*--resume"):
        train(checkpoint_every=2, callbacks=send_at(7))
    return tmp_path / "run"


def assert_as_undisturbed(train, run, **settings):
    expected = train(out="undisturbed", **settings)
    assert [line["step"] for line in tiny.log_of(run.path)] == [line["step"] for line in tiny.log_of(expected.path)]
    assert tiny.losses_of(run.path) == tiny.losses_of(expected.path)
    assert tiny.weights_of(run.path) == tiny.weights_of(expected.path)
    assert (run.metrics, tiny.record_of(run.path)["level"]) == (expected.metrics, "identical")


def checkpoints(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    "settings",
    [{}, {"optimizer": "adafactor"}, {"offload": True}, {"precision": "fp16"}, {"patience": 1, "eval_every": 2}],
)
def test_ctrl_c_saves_and_resume_goes_on(train, settings):
    with pytest.raises(snugfit.Stopped, match="Ctrl-C"):
        train(callbacks=send_at(3, signal.SIGINT), **settings)
    assert_as_undisturbed(train, train(resume=True, **settings), **settings)


def test_a_signal_does_not_wait_for_an_evaluation(train, monkeypatch, tmp_path):
    outputs = StepRunner.outputs
    with monkeypatch.context() as patch, pytest.raises(snugfit.Stopped, match="after step 5"):
        patch.setattr(StepRunner, "outputs", lambda *given: (signal.raise_signal(signal.SIGTERM), outputs(*given)))
        train()
    assert len(tiny.log_of(tmp_path / "run")) == 4
    run = train(resume=True)
    assert "eval" in tiny.log_of(run.path)[4]
    assert_as_undisturbed(train, run)


def test_a_time_limit_exits_cleanly_and_always_makes_progress(cli, train, data, model, tmp_path):
    command = ["train", data, "--model", model, "--max-steps", 3, "--batch-size", 8, "--lr", 3e-3, "--device", "cpu"]
    for steps in (1, 2, 3):
        code, out, err = cli(*command, "--out", "run", "--stop-after", "0.001s", "--resume")
        assert (code, len(tiny.log_of(tmp_path / "run"))) == (0, steps)
        assert ("--resume to continue" in err) == (out == "") == (steps < 3)
    assert_as_undisturbed(train, snugfit.load("run"), max_steps=3)


def test_a_failing_callback_loses_nothing(train):
    with pytest.raises(ZeroDivisionError):
        train(callbacks=[lambda step: 1 / (4 - step.step)])
    resumed = []
    assert_as_undisturbed(train, train(resume=True, callbacks=[resumed.append]))
    assert resumed[0].step == 5


def test_checkpoints_rotate_and_hold_no_pickle(stopped):
    assert checkpoints(stopped) == [6, 7]
    assert {path.suffix for path in stopped.glob("checkpoints/**/*") if path.is_file()} == {".json", ".safetensors"}
    with pytest.raises(snugfit.FolderError, match="no model yet"):
        snugfit.load(stopped)


def test_checkpoints_come_by_time_too(train):
    assert checkpoints(train(out="seldom").path) == []
    assert checkpoints(train(out="often", checkpoint_every="0.000001s").path) == [10]


@pytest.mark.parametrize("name", ["tensors-0000.safetensors", "state.json", "checksums.json"])
@pytest.mark.parametrize("harm", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\x01" + data[-8:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, stopped, capsys, name, harm):
    path = stopped / "checkpoints" / "step-00000007" / name
    path.write_bytes(harm(path.read_bytes()))
    run = train(resume=True)
    assert "Going back to step-00000006" in capsys.readouterr().err
    assert_as_undisturbed(train, run)


def test_a_moved_folder_resumes_even_without_its_record(train, stopped):
    moved = stopped.rename(stopped.with_name("elsewhere"))
    (moved / "run.json").write_text("{")
    assert_as_undisturbed(train, train(out="elsewhere", resume=True))


def test_a_read_only_folder_resumes_into_another(train, stopped):
    def state():
        return {path: (path.stat().st_mtime_ns, path.stat().st_nlink) for path in [stopped, *stopped.rglob("*")]}

    for path in state():
        path.chmod(0o555)
    before = state()
    assert_as_undisturbed(train, train(out="copy", resume_from=stopped))
    assert state() == before


@pytest.mark.parametrize("change", [{"micro_tokens": 20, "recompute": True, "offload": True}, {"speedups": False}])
def test_another_execution_is_equivalent(train, stopped, change):
    run, expected = train(resume=True, memory="20GiB", **change), train(out="undisturbed")
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(expected.path), rel=1e-5)
    assert tiny.record_of(run.path)["level"] == "equivalent"


@pytest.mark.parametrize("killed", [False, True])
def test_a_resume_starts_lower_only_after_a_kill_for_memory(train, tmp_path, monkeypatch, killed):
    with pytest.raises(ZeroDivisionError):
        train(micro_tokens=60, callbacks=[lambda step: 1 / 0])
    monkeypatch.setattr("snugfit.runtime.host.killed_since", lambda before: killed)
    execution = tiny.record_of(train(resume=True).path)["execution"]
    assert ((execution["micro_tokens"], execution["recompute"], execution["offload"]) != (60, False, False)) == killed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.01}, "--lr was 0.003 and is now 0.01"),
        ({"epochs": 3}, "--epochs was 2.0 and is now 3.0"),
        ({"text": "label", "label": "text"}, "--text was 'text'"),
        ({"rows": tiny.rows(47)}, r"training data has changed \(48 rows then, 47 rows now"),
        ({"rows": tiny.rows(seed=1)}, "still 48 rows, with other texts or labels"),
        ({"eval": tiny.rows(6)}, r"validation data has changed \(no file then"),
    ],
)
def test_a_changed_recipe_or_file_is_refused_by_name(train, stopped, change, message):
    with pytest.raises(snugfit.FolderError, match=message):
        train(resume=True, **change)
    assert checkpoints(stopped) == [6, 7]


def test_the_base_model_may_move_but_not_change(train, stopped, model, tmp_path):
    with pytest.raises(snugfit.FolderError, match="does not hold the weights"):
        train(resume=True, model=tiny.save_model(tmp_path / "other", initializer_range=0.2))
    assert_as_undisturbed(train, train(resume=True, model=shutil.copytree(model, tmp_path / "same")))


@contextmanager
def full_disk_after(number):
    """Yields callbacks. From that step on, no file can grow past 50 kB."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield [lambda step: step.step == number and resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_keeps_the_last_good_checkpoint_and_says_why(train, tmp_path, capsys):
    with (
        full_disk_after(3) as callbacks,
        pytest.raises(snugfit.TrainingError, match=r"Cannot save the model.*step 2 is"),
    ):
        train(checkpoint_every=2, callbacks=callbacks)
    assert "Cannot save step 4" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-00000002"]
    assert_as_undisturbed(train, train(resume=True))


def test_too_little_disk_is_refused_before_the_first_step(train, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10_000))
    with pytest.raises(snugfit.FolderError, match="Free some space"):
        train(callbacks=[pytest.fail])


def test_more_epochs_are_a_new_stage_with_its_own_schedule(train, tmp_path):
    first = train(checkpoint_every=2, metric="loss")
    before, weights = tiny.log_of(first.path), tiny.weights_of(first.path)
    assert tiny.weights_of(train(resume=True, callbacks=[pytest.fail]).path) == weights
    shutil.copytree(first.path, tmp_path / "twin")
    with pytest.raises(snugfit.Stopped):
        train(resume=True, epochs=4, callbacks=send_at(13))
    assert tiny.weights_of(first.path) == weights
    run, twin = train(resume=True, epochs=4), train(out="twin", resume=True, epochs=4)
    log = tiny.log_of(run.path)
    assert log[:10] == before
    assert [line["lr"] for line in log[10:]] == [line["lr"] for line in before]
    assert weights != tiny.weights_of(run.path) == tiny.weights_of(twin.path)
    with pytest.raises(snugfit.SettingsError, match="already trained for 20 steps"):
        train(resume=True, epochs=1)


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with RunFolder(tmp_path / "run").claimed(), pytest.raises(snugfit.FolderError, match="Another run is using"):
        train(overwrite=True)


def test_overwrite_keeps_the_users_files_and_the_old_model_until_the_new_is_whole(train):
    old = train(checkpoint_every=5)
    weights, mine = (
        tiny.weights_of(old.path),
        [old.path / name for name in ("a.txt", "model/README.md", "checkpoints/b")],
    )
    for path in mine:
        path.write_text("mine")
    with pytest.raises(snugfit.Stopped):
        train(overwrite=True, seed=1, callbacks=send_at(2))
    assert (tiny.weights_of(old.path), checkpoints(old.path)) == (weights, [2])
    assert snugfit.load(old.path).predict("red")["label"] in tiny.COLOURS
    assert_as_undisturbed(train, train(resume=True), seed=1)
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_overwrite_refuses_a_model_folder_that_is_not_snugfits(train, model, tmp_path):
    shutil.copytree(model, tmp_path / "run" / "model")
    with pytest.raises(snugfit.FolderError, match="snugfit did not write"):
        train(overwrite=True)


def assert_as_stored(scores, run):
    """Up to format 6 an interval was the bootstrap's alone, which today's contains."""
    stored = dict(run.metrics["test"])
    if tiny.record_of(run.path)["format_version"] <= 6:
        stored |= {name: min(scores[name], value) for name, value in stored.items() if name.endswith("_low")}
        stored |= {name: max(scores[name], value) for name, value in stored.items() if name.endswith("_high")}
    assert scores == pytest.approx(stored)


@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.glob("format-*")))
def test_runs_stored_by_every_release_still_open(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
    finished = snugfit.load("finished", device="cpu")
    assert_as_stored(finished.evaluate("colours.csv"), finished)
    resumed = snugfit.train("colours.csv", test="colours.csv", out="stopped", resume=True)
    assert tiny.losses_of(resumed.path) == pytest.approx(tiny.losses_of(finished.path), rel=1e-4)
    assert resumed.predict("red w1")["score"] == pytest.approx(finished.predict("red w1")["score"], rel=1e-3)


@pytest.mark.parametrize("version", sorted(path.parent.name for path in FIXTURES.glob("format-*/sharded-stopped")))
def test_stored_checkpoints_in_parts_still_open(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
    assert list(Path("sharded-stopped").glob("checkpoints/step-*/parts"))
    resumed = snugfit.train("colours.csv", out="sharded-stopped", resume=True, processes=1)
    assert tiny.losses_of(resumed.path) == pytest.approx(tiny.losses_of(Path("finished")), rel=1e-4)


@pytest.mark.parametrize("version", sorted(path.parent.name for path in FIXTURES.glob("format-*/chat-base")))
def test_stored_lora_chat_runs_still_open(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
    finished = snugfit.load("chat-finished", device="cpu")
    assert finished.evaluate("words.csv")["loss"] == pytest.approx(finished.metrics["test"]["loss"])
    resumed = snugfit.train("words.csv", test="words.csv", out="chat-stopped", resume=True)
    assert tiny.losses_of(resumed.path) == pytest.approx(tiny.losses_of(finished.path), rel=1e-4)
    assert resumed.metrics["test"]["loss_before"] == finished.metrics["test"]["loss_before"]
    before = finished.metrics["eval"]["loss"]
    further = snugfit.train("words.csv", out="chat-finished", resume=True, epochs=4)
    assert len(tiny.log_of(further.path)) == 12
    assert further.metrics["eval"]["loss"] <= before * (1 + 1e-5)


@pytest.mark.parametrize(
    "data", sorted(FIXTURES.glob("format-*/*.jsonl")), ids=lambda path: path.parent.name + path.stem
)
def test_stored_runs_that_mark_spans_still_open(data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data.parent, tmp_path / "copy"))
    finished = snugfit.load(f"{data.stem}-finished", device="cpu")
    assert_as_stored(finished.evaluate(data.name), finished)
    resumed = snugfit.train(data.name, out=f"{data.stem}-stopped", resume=True)
    assert tiny.losses_of(resumed.path) == pytest.approx(tiny.losses_of(finished.path), rel=1e-4)


@pytest.mark.parametrize("task", ["embedding", "reranking"])
@pytest.mark.parametrize("version", sorted(path.parent.name for path in FIXTURES.glob("format-*/searches.csv")))
def test_stored_search_runs_still_open(version, task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
    finished = snugfit.load(f"{task}-finished", device="cpu")
    assert finished.evaluate("searches.csv")["ndcg@10"] == pytest.approx(finished.metrics["test"]["ndcg@10"])
    resumed = snugfit.train("searches.csv", out=f"{task}-stopped", resume=True)
    assert tiny.losses_of(resumed.path) == pytest.approx(tiny.losses_of(finished.path), rel=1e-4)


@pytest.mark.parametrize("task", ["preference", "reward", "grpo"])
@pytest.mark.parametrize("version", sorted(path.parent.name for path in FIXTURES.glob("format-*/preferences.csv")))
def test_stored_alignment_runs_still_open(version, task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
    own, score = ({"reward": tiny_language.vowels}, "mean_reward") if task == "grpo" else ({}, "margin")
    finished = snugfit.load(f"{task}-finished", device="cpu")
    expected = pytest.approx(finished.metrics["test"][score], rel=1e-3, abs=1e-6)
    assert finished.evaluate("preferences.csv", **own)[score] == expected
    resumed = snugfit.train("preferences.csv", out=f"{task}-stopped", resume=True, **own)
    assert tiny.losses_of(resumed.path) == pytest.approx(tiny.losses_of(finished.path), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(("name", "score"), [("images", "accuracy"), ("speech", "loss")])
@pytest.mark.parametrize("version", sorted(path.parent.name for path in FIXTURES.glob("format-*/images.csv")))
def test_stored_runs_on_images_and_audio_still_open(version, name, score, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
    finished = snugfit.load(f"{name}-finished", device="cpu")
    assert finished.evaluate(f"{name}.csv")[score] == pytest.approx(finished.metrics["test"][score], rel=1e-4)
    resumed = snugfit.train(f"{name}.csv", out=f"{name}-stopped", resume=True)
    assert tiny.losses_of(resumed.path) == pytest.approx(tiny.losses_of(finished.path), rel=1e-3)
    assert tiny.record_of(resumed.path)["speedups"] == tiny.record_of(finished.path)["speedups"]


def test_a_later_format_is_refused(train, stopped):
    record = stopped / "run.json"
    record.write_text(record.read_text().replace(f'"format_version": {FORMAT}', '"format_version": 99'))
    with pytest.raises(snugfit.FolderError, match="Upgrade snugfit"):
        train(resume=True)


def test_a_failure_while_scoring_the_test_file_keeps_the_model(train, data):
    with pytest.raises(snugfit.DataError, match="colours"):
        train(test=data, callbacks=[lambda step: data.unlink(missing_ok=True)])
    assert "test" in train(test=tiny.rows(), resume=True, callbacks=[pytest.fail]).metrics
