"""What a report says: its opening, its warnings, and which of several runs is better."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit.reporting import comparison
from snugfit.reporting.stored import StoredRun
from snugfit.reporting.summary import summary_of
from snugfit.reporting.verdict import warnings_of
from tests.reporting.rows import altered

FIXTURES = Path(__file__).parents[1] / "fixtures"
GOOD = {"accuracy": 0.9, "macro_f1": 0.9, "macro_f1_low": 0.8} | {f"f1/<b>{n}": 0.9 for n in ("red", "green", "blue")}


def test_each_task_is_held_against_its_own_baseline(runs):
    against = {"regressor": "the mean", "tagger": "no entities", "answerer": "never answering"}
    against |= dict.fromkeys(["classifier", "multi-label"], "the most common label")
    for name, folder in runs.items():
        summary = summary_of(StoredRun.open(folder))
        assert "20 test rows" in summary
        assert against.get(name, "before training") in summary
        assert "overfit" in summary
        assert "next" in summary.lower()


@pytest.mark.parametrize(
    ("losses", "scores", "said"),
    [
        ([1, 0.5, 0.5], {}, ["gets 90.0% of 20 test rows right", "is clearly better", "no overfitting", "a pattern"]),
        ([1, 0.8, 0.5], {}, ["still falling", "more epochs"]),
        ([1, 0.5, 0.9], {}, ["overfit after step 2", "fewer epochs"]),
        ([-1, -2, -2], {}, ["no overfitting"]),
        ([1], {}, ["not validated often enough"]),
        ([1, 0.5], {"macro_f1_low": 0.0}, ["is not clearly better", "another learning rate"]),
        ([1, 0.5], {"f1/<b>red": 0.0}, ["the label that it never gets right"]),
    ],
)
def test_the_opening_follows_the_scores_and_the_curve(runs, losses, scores, said):
    summary = summary_of(altered(runs["classifier"], losses=losses, scores=GOOD | scores))
    assert [words for words in said if words not in summary] == []


def test_a_stopped_run_and_a_module_have_an_opening(tmp_path):
    assert summary_of(StoredRun.open(FIXTURES / "format-6/stopped")).endswith("same command with --resume.")
    rows, settings = list(torch.randn(32, 4)), {"loss": lambda net, x: net(x).pow(2).mean(), "epochs": 3, "quiet": True}
    cases = {"no baseline": {"eval": rows}, "train with eval=": {}, "resume=True": {"stop_after": 1e-3}}
    for place, (said, more) in enumerate(cases.items()):
        snugfit.fit(torch.nn.Linear(4, 1), rows, out=tmp_path / str(place), device="cpu", **settings, **more)
        page = (tmp_path / str(place) / "report.html").read_text()
        assert said in page
        assert "--test" not in page


def test_an_f1_of_0_and_a_calibration_that_did_harm_are_warned_of(runs):
    def said(scores, after):
        charts = {"calibration": [[0.9, 0.9 - after, 20]], "uncalibrated": [[0.9, 0.839, 20]]}
        return " ".join(warnings_of(altered(runs["classifier"], scores=GOOD | scores, charts=charts)))

    harmed = said({"f1/<b>red": 0.0, "f1/<b>blue": 0.0}, 0.104)
    assert "2 labels have an F1 of 0 on the test rows: '<b>blue', '<b>red'" in harmed
    assert "Calibration made the test rows worse: confidence is off by 10.4 percentage points, against 6.1" in harmed
    assert not any(words in said({}, 0.03) for words in ("F1 of 0", "Calibration"))


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/home/me/a/run", "/home/me/b/run", "/home/me/fast"], ["a/run", "b/run", "fast"]),
        (["/x/a/runs/run", "/x/b/runs/run"], ["a/runs/run", "b/runs/run"]),
        (["/a/run", "/x/a/run"], ["a/run", "x/a/run"]),
        (["/x/run", "/x/run"], ["run (1)", "run (2)"]),
    ],
)
def test_runs_are_named_apart(paths, names):
    run = StoredRun.open(FIXTURES / "format-6/finished")
    assert [one.name for one in comparison.named_apart([replace(run, path=Path(path)) for path in paths])] == names


def test_a_comparison_says_which_is_better_or_why_it_cannot(runs):
    def moved(name, gap):
        run = StoredRun.open(runs["classifier"])
        samples = {"macro_f1": [value + gap for value in run.scored["samples"]["macro_f1"]]}
        scores = {"macro_f1": run.scores["macro_f1"] + gap}
        return replace(altered(run.path, scores=scores, samples=samples, rows=2000), name=name)

    a, b, c = moved("a", 0), moved("b", 0.3), moved("c", 0.3)
    assert comparison.statements([a, b])[0].startswith("b is better than a: macro_f1")
    assert comparison.statements([b, a])[0].startswith("b is better than a: macro_f1")
    assert comparison.statements([b, c])[0].startswith("There is no clear difference between b and c")
    assert comparison.statements([a, b, c])[0] == "b has the best test macro_f1, but is not clearly better than c."
    assert comparison.statements([a, b, moved("d", 0)])[0] == "b has the best test macro_f1, and is clearly the best."
    for folder, reason in {
        runs["tagger"]: "their tasks differ",
        FIXTURES / "format-6/stopped": "stopped has not finished",
        FIXTURES / "format-6/finished": "they were scored on different rows",
        FIXTURES / "format-1/finished": "finished has no record of the rows",
    }.items():
        assert f"cannot be compared: {reason}" in comparison.statements([a, StoredRun.open(folder)])[0]


def test_an_earlier_run_names_its_data_too():
    data = comparison.data_of(StoredRun.open(FIXTURES / "format-6/finished"))
    assert data["Training"].startswith("colours.csv, 48 rows, hash ")
    assert data["Validation"] == "split off the training data"
