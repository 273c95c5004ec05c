import csv
import json
import signal
import statistics

import numpy as np
import pytest
from safetensors.torch import load_file
from sklearn import metrics as reference

import snugfit
from snugfit import metrics
from snugfit.config.search_space import space_of
from snugfit.data import split
from snugfit.runs.record import unpack_rows
from snugfit.sweeping.runner import SweepRunner
from tests import tiny, tiny_language


@pytest.fixture
def sweep(model, tmp_path):
    def run(rows=None, out="sweep", **settings):
        fixed = {"model": model, "batch_size": 8, "epochs": 2, "lr": 3e-3}
        fixed = {name: value for name, value in fixed.items() if name not in settings.get("search", ())}
        return snugfit.sweep(rows or tiny.rows(), out=tmp_path / out, device="cpu", quiet=True, **fixed | settings)

    return run


def held_out(folder):
    return unpack_rows(tiny.record_of(folder)["held_out"]).tolist()


def test_the_best_trial_wins_and_alone_meets_the_test_file(sweep, train):
    test = tiny.rows(30, seed=1)
    done = sweep(search={"lr": [3e-3, 1e-3, 1e-7, 1e30]}, epochs=6, test=test, metric="loss")
    assert [trial["state"] for trial in done.trials] == ["finished", "finished", "pruned", "failed"]
    assert len(tiny.log_of(done.path / "trial-3")) == 5
    assert done.settings == {"lr": 3e-3}
    alone = train(epochs=6, test=test, metric="loss", device="cpu")
    assert (tiny.weights_of(done.best.path), done.best.metrics) == (tiny.weights_of(alone.path), alone.metrics)
    assert [path.parent.name for path in sorted(done.path.glob("*/model"))] == ["best", "trial-1"]
    assert "test" not in snugfit.Run(done.path / "trial-1").metrics
    assert snugfit.load(done.path).predict("red w1") == alone.predict("red w1")
    assert snugfit.report(done.path / "trial-1", done.path / "trial-2", out=done.path / "both.html").exists()


def test_a_stopped_sweep_goes_on_as_an_unbroken_one(sweep):
    settings, steps = {"search": {"lr": (1e-4, 1e-2), "batch_size": [8, 16]}, "trials": 6}, []
    whole = sweep(out="whole", **settings)
    with pytest.raises(snugfit.Stopped):
        sweep(callbacks=[lambda _: steps.append(1) or (len(steps) == 22 and signal.raise_signal(15))], **settings)
    with pytest.raises(snugfit.FolderError, match="data has changed"):
        sweep(tiny.rows(seed=3), resume=True, **settings)
    with pytest.raises(snugfit.FolderError, match="a different --epochs"):
        sweep(resume=True, epochs=3, **settings)
    resumed = sweep(resume=True, **settings)
    assert [(t["settings"], t["score"]) for t in resumed.trials] == [(t["settings"], t["score"]) for t in whole.trials]
    assert len({json.dumps(trial["settings"]) for trial in whole.trials}) == 6
    assert len(sweep(overwrite=True, **settings | {"trials": 1}).trials) == 1
    assert not (resumed.path / "trial-2").exists()


def test_the_time_limit_stops_a_trial_that_a_resume_finishes(cli, data, model):
    command = ["sweep", data, "--model", model, "--epochs", 2, "--trials", 3, "--quiet"]
    code, _, err = cli(*command, "--time", "0.01s")
    assert (code, "time limit was reached" in err) == (0, True)
    done = json.loads(cli(*command, "--resume", "--json")[1])
    first = tiny.record_of(data.parent / done["path"] / "trial-1")["recipe"]
    assert done["trials"][0]["settings"] == {
        name: first[name] for name in ("lr", "batch_size", "warmup", "head_factor")
    }
    assert (len(done["trials"]), done["finished"]) == (3, True)
    assert "best" in cli(*command, "--resume")[1]


def test_with_only_a_time_limit_trials_go_on_until_it_is_near(sweep, monkeypatch):
    monkeypatch.setattr(SweepRunner, "seconds_left", property(lambda self: 3600 * (len(self.ledger.trials) < 4) or -1))
    done = sweep(search={"lr": (1e-4, 1e-2)}, time="1h")
    assert [trial["state"] == "running" for trial in done.trials] == [False, False, False, True]
    assert done.best


def test_models_are_searched_and_the_winner_is_repeated(sweep, model, tmp_path):
    models = [model, tiny.save_model(tmp_path / "other", "distilbert")]
    done = sweep(search={"model": models}, seeds=3)
    assert [tiny.record_of(done.path / trial["name"])["recipe"]["model"] for trial in done.trials] == models
    runs = [done.path / name for name in ("best", "seed-43", "seed-44")]
    scores = [snugfit.Run(run).metrics["eval"]["macro_f1"] for run in runs]
    spread = {"mean": statistics.mean(scores), "std": statistics.stdev(scores), "runs": 3}
    assert done.summary["eval"]["macro_f1"] == pytest.approx(spread)
    assert held_out(runs[0]) == held_out(runs[1]) == held_out(runs[2])
    assert len({tiny.weights_of(run) for run in runs}) == 3


@pytest.mark.parametrize("sample", [None, 30])
def test_each_row_is_predicted_by_the_fold_that_did_not_train_on_it(sweep, sample):
    rows = [{"id": f"=A{n}", **row} for n, row in enumerate(tiny.rows())]
    done = sweep(rows, folds=3, sample=sample, text="text")
    found = [json.loads(line) for line in (done.path / "out-of-fold.jsonl").read_text().splitlines()]
    assert (done.trials, len({one["row"] for one in found})) == ([], sample or 48)
    for fold in (1, 2, 3):
        run, own = snugfit.load(done.path / f"fold-{fold}"), [one for one in found if one["fold"] == fold]
        assert [one["input"] for one in own] == [rows[one["row"] - 1] for one in own]
        right = np.mean([one["label"] == one["input"]["label"] for one in own])
        assert right == pytest.approx(run.metrics["eval"]["accuracy"])
        assert sample or [one["row"] - 1 for one in own] == held_out(run.path)
    with (done.path / "out-of-fold.csv").open() as file:
        assert [row["id"] for row in csv.DictReader(file)] == [f"'=A{one['row'] - 1}" for one in found]


def test_folds_of_other_tasks(sweep, tmp_path):
    base = tiny_language.save_model(tmp_path / "base", "t5")
    for out, rows, more in (
        ("a", tiny.tagged(), {}),
        ("b", tiny.questions(), {}),
        ("c", tiny_language.pairs(), {"model": base}),
    ):
        done = sweep(rows, out, folds=2, epochs=1, **more)
        assert len((done.path / "out-of-fold.jsonl").read_text().splitlines()) == len(rows)


def test_folds_keep_groups_whole_and_classes_even():
    strata, groups = np.arange(600) % 3, np.arange(600) % 300
    folds = split.folds_of(strata, 4, 0, groups)
    assert (folds[:300] == folds[300:]).all()
    assert np.bincount(4 * strata + folds).tolist() == [50] * 12


def test_a_space_is_read_from_flags_or_python():
    wanted = {"lr": {"low": 1e-5, "high": 1e-3}, "batch_size": {"choices": [8, 16]}, "lora": {"choices": [True, False]}}
    assert space_of(["lr=1e-5..1e-3", "batch-size=8, 16", "lora=true,false"]) == wanted
    assert space_of({"lr": (1e-5, 1e-3), "batch_size": [8, 16], "lora": (True, False)}) == wanted
    assert space_of("model=../a,../b") == {"model": {"choices": ["../a", "../b"]}}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--search rl=1,2", "Unknown setting"),
        ("--search lr", "no values"),
        ("--search lr=1..0.1", "the lower first"),
        ("--search optimizer=adamw,adamx", "cannot be 'adamx'"),
        ("--search eval-size=0.1,0.2", "must be the same in every trial"),
        ("--search lr=0.1,0.2 --lr 0.1", "is also in --search"),
        ("--folds 1", "from 2"),
        ("--folds 99", "Use fewer folds"),
        ("--folds 2 --eval colours.csv", "Leave out --eval"),
        ("--eval-size 0", "validation rows"),
        ("--metric kappa", "--label-names"),
        ("--metric absent.py:score", "Cannot load the metric"),
        ("--time soon", "such as 90s"),
    ],
)
def test_mistakes_stop_before_training(cli, data, model, flags, said):
    code, _, err = cli("sweep", data, "--model", model, "--out", "out", *flags.split())
    assert (code, said in err) == (2, True), err
    assert not (data.parent / "out").exists()


def test_auc_and_kappa_are_those_of_scikit_learn():
    generator = np.random.default_rng(0)
    truth, predicted = generator.integers(4, size=(2, 200))
    predicted[:100] = truth[:100]
    weights, marked = generator.integers(3, size=200).astype(float), truth[:, None] == np.arange(4)
    chances = (marked / 3 + generator.random((200, 4))).round(1)
    area = reference.roc_auc_score(marked, chances, sample_weight=weights)
    assert metrics.auc(marked, chances)(weights)["auc"] == pytest.approx(area)
    kappa = reference.cohen_kappa_score(truth, predicted, weights="quadratic", sample_weight=weights)
    assert metrics.kappa(truth, predicted)(weights)["kappa"] == pytest.approx(kappa)


def test_auc_or_kappa_picks_the_weights_and_is_reported(train):
    test, order = tiny.rows(30, seed=1), ["red", "green", "blue"]
    run = train(metric="kappa", label_names=order, test=test)
    found, truth = run.predict([row["text"] for row in test]), [row["label"] for row in test]
    kappa = reference.cohen_kappa_score(truth, [row["label"] for row in found], labels=order, weights="quadratic")
    assert run.metrics["test"]["kappa"] == pytest.approx(kappa)
    assert run.metrics["eval"]["kappa"] == max(
        line["eval"]["kappa"] for line in tiny.log_of(run.path) if "eval" in line
    )
    assert run.evaluate(test) == pytest.approx(run.metrics["test"])
    chances = [[*row["probabilities"].values()] for row in found]
    area = reference.roc_auc_score([*map(order.index, truth)], chances, multi_class="ovr")
    assert run.evaluate(test, metric="auc")["auc"] == pytest.approx(area)


def test_a_function_of_the_users_picks_the_weights(train, cli, data, model, tmp_path):
    def unsure(expected, predicted, probabilities):
        return -probabilities.max(1).mean()

    run = train(metric=unsure, epochs=4, calibrate=False)
    scores = [line["eval"]["unsure"] for line in tiny.log_of(run.path) if "eval" in line]
    assert run.metrics["eval"]["unsure"] == max(scores) > scores[-1]
    (tmp_path / "mine.py").write_text("from sklearn.metrics import accuracy_score as right")
    command = ["train", data, "--model", model, "--test", data, "--out", "flags", "--epochs", 2]
    assert "\nright " in cli(*command, "--metric", "mine.py:right")[1]
    scores = snugfit.Run(tmp_path / "flags").metrics["test"]
    assert scores["right"] == pytest.approx(scores["accuracy"])
    assert "again on each resume" in cli(*command, "--resume")[2]


def test_a_function_gets_the_answers_of_every_task(train, tmp_path):
    def same(expected, predicted):
        pairs = zip(expected, predicted, strict=True)
        return np.mean([b in a if isinstance(b, str) else a == b for a, b in pairs])

    run = train(tiny.questions(), out="answers", metric=same, test=tiny.questions(seed=1))
    assert run.metrics["test"]["same"] == pytest.approx(run.metrics["test"]["exact_match"])
    assert (
        train(tiny.tagged(), out="tags", metric=same, epochs=10, eval=tiny.tagged(), lr=1e-2).metrics["eval"]["same"]
        > 0.5
    )
    base = tiny_language.save_model(tmp_path / "base", "llama")
    scores = train(tiny_language.pairs(), model=base, metric=same).metrics["eval"]
    assert scores["same"] == pytest.approx(scores["exact_match"])


def test_a_failing_function_shows_before_the_first_step(train, tmp_path):
    with pytest.raises(snugfit.SettingsError, match=r"own_metric failed \(TypeError"):
        train(metric=lambda only: 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_starts_from_an_earlier_one_with_new_labels(train, lora):
    first = train(epochs=8)
    rows = [row for row in tiny.rows() if row["label"] != "green"] + [
        {"text": f"w{n} w1", "label": "ash"} for n in range(9)
    ]
    second = train(rows, out="second", model=first, max_steps=1, lr=1e-9, lora=lora)
    old, new = (load_file(run.path / "model" / "model.safetensors")["classifier.weight"] for run in (first, second))
    assert second.labels == ["ash", "blue", "red"]
    assert new[1:].numpy() == pytest.approx(old[[0, 2]].numpy(), abs=1e-6)
    assert [row["label"] for row in second.predict(["w2 red", "blue w3"])] == ["red", "blue"]
