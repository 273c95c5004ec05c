"""The report, likely label errors, calibration and abstaining."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from transformers import pipeline

import snugfit
from snugfit import metrics
from snugfit.config import Recipe
from snugfit.metrics import calibration, confusions
from snugfit.metrics.assessment import worst_rows
from snugfit.reporting import verdict
from snugfit.reporting.stored import StoredRun
from snugfit.runs.ledger import Ledger
from tests import tiny
from tests.reporting.rows import noisy


def listed(run):
    with (run.path / "label-errors.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_report_has_its_tasks_parts_and_no_markup_of_the_users(runs, model):
    parts = {"classifier": "Confusion", "multi-label": "Scores by label", "regressor": "Residuals", "tagger": "<mark"}
    for name, folder in runs.items():
        page = (folder / "report.html").read_text()
        assert page.index("95% interval") < page.index("Memory in GiB") < page.index("Worst errors")
        assert parts.get(name, "Expected") in page
        assert "&lt;script&gt;alert(1)&lt;/script&gt; {{7*7}}" in page
        assert not any(text in page for text in ("<img", "<b>red", "<script>alert", model, str(folder)))


def test_the_report_needs_no_torch_and_spares_a_file_of_the_users(runs, tmp_path, cli):
    code = f"import sys, snugfit; snugfit.report({str(runs['tagger'])!r}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    (tmp_path / "mine.html").write_text("mine")
    assert cli("report", runs["tagger"], "--out", "mine.html")[0] == cli("report", tmp_path)[0] == 2
    assert (tmp_path / "mine.html").read_text() == "mine"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse the name")
def test_a_file_name_that_is_no_valid_text_loses_nothing(train, tmp_path):
    run = train(tiny.write_csv(tmp_path / "caf\udce9.csv", noisy(96)[0]), epochs=4, quiet=True)
    assert tiny.record_of(run.path)["files"] == {"training": "caf\ufffd.csv"}
    assert listed(run)[0]["file"] == "caf\ufffd.csv"


def test_a_report_can_be_made_while_the_run_goes_on(train, tmp_path):
    pages = []
    train(callbacks=[lambda step: pages.append(snugfit.report(tmp_path / "run").read_text())], max_steps=3)
    assert all(f"{n} of 3 steps; running" in page and "no final score" in page for n, page in enumerate(pages, 1))


@pytest.mark.parametrize("folder", sorted((Path(__file__).parents[1] / "fixtures").glob("format-*/*ed")), ids=str)
def test_every_stored_run_has_a_report(folder, tmp_path):
    assert ("95% interval" in snugfit.report(folder, out=tmp_path / "a.html").read_text()) == (
        "finished" in folder.name
    )


def test_flipped_labels_lead_the_list_also_after_a_resume(train, tmp_path):
    rows, flipped = noisy(200)
    rows[flipped[0]]["text"] = "=1+1 " + rows[flipped[0]]["text"]
    data, settings = tiny.write_csv(tmp_path / "a.csv", rows), {"eval_size": 0, "epochs": 4}
    found = listed(train(data, **settings))
    assert {int(row["line"]) - 2 for row in found[:20]} == set(flipped)
    assert any(row["text"].startswith("'=1+1") for row in found)
    with pytest.raises(ZeroDivisionError):
        train(data, "failed", callbacks=[lambda step: 1 / (step.step - 40)], **settings)
    resumed = listed(train(data, "failed", resume=True, **settings))
    assert [float(row["relative_loss"]) for row in resumed] == pytest.approx(
        [float(row["relative_loss"]) for row in found], abs=1e-3
    )


@pytest.mark.parametrize("temperature", [0.5, 2.5])
def test_the_temperature_that_made_the_labels_is_found(temperature):
    generator = np.random.default_rng(0)
    logits = 2 * generator.normal(size=(20_000, 4))
    targets = (logits / temperature + generator.gumbel(size=logits.shape)).argmax(1)
    assert calibration.best_temperature(logits, targets) == pytest.approx(temperature, rel=0.03)


def test_calibration_is_in_the_weights_and_lowers_the_error(train):
    settings = {"eval": noisy(300, 1, 0.3)[0], "test": noisy(300, 2, 0.3)[0], "epochs": 20}
    run, plain = train(**settings), train(out="plain", calibrate=False, **settings)
    charts = [StoredRun.open(one).details["test"]["charts"] for one in (run, plain)]
    after, before = (calibration.expected_error(found["calibration"]) for found in charts)
    assert after < before / 2
    assert calibration.expected_error(charts[0]["uncalibrated"]) == pytest.approx(before, abs=1e-3)
    assert run.metrics["test"] == pytest.approx(plain.metrics["test"])
    [stock] = pipeline("text-classification", str(run.path / "model"), device="cpu")("red w1")
    assert stock["score"] == pytest.approx(run.predict("red w1")["score"], abs=1e-2)


@pytest.mark.parametrize(("temperature", "least", "most"), [(1, 0, 2), (2, 20, 20), (0.5, 20, 20)])
def test_cross_validation_shows_a_gain_only_where_there_is_one(temperature, least, most):
    generator, gains = np.random.default_rng(0), 0
    for logits in 2 * generator.normal(size=(20, 400, 4)):
        targets = (logits + generator.gumbel(size=logits.shape)).argmax(1)
        gains += calibration.cross_validate(temperature * logits, targets).shows_gain
    assert least <= gains <= most


def test_without_a_gain_only_a_run_of_an_earlier_release_is_calibrated(train, monkeypatch, capsys):
    monkeypatch.setattr(calibration, "cross_validate", lambda *_: calibration.CrossValidation(0.5, 0.6, 0, 0.1, 0.2))
    settings = {"eval": tiny.rows(120, 1), "test": tiny.rows(30, 2), "max_steps": 4}
    run, plain = train(**settings), train(out="plain", calibrate=False, **settings)
    said = "not calibrated: cross-validation on the validation rows showed no clear gain (log loss 0.500 to 0.600"
    assert capsys.readouterr().err.count(said) == 1
    assert said in (run.path / "report.html").read_text()
    assert "not calibrated: it was turned off" in (plain.path / "report.html").read_text()
    assert run.predict("red w1") == plain.predict("red w1")
    with pytest.raises(ZeroDivisionError):
        train(out="earlier", data_version=2, callbacks=[lambda step: 1 / (step.step - 2)], **settings)
    assert "uncalibrated" in StoredRun.open(train(out="earlier", resume=True, **settings)).scored["charts"]


def test_stopped_runs_and_sweeps_of_format_6_keep_their_rule(tmp_path):
    assert StoredRun.open(Path(__file__).parents[1] / "fixtures/format-6/stopped").record.recipe.data_version == 2
    for stored, version in {5: 1, 6: 2, 7: 3}.items():
        Ledger({}, {}, {}, {}, format_version=stored).write(tmp_path)
        assert Recipe(**Ledger.read(tmp_path).recipe).data_version == version


def test_label_errors_are_not_padded(train):
    run = train(noisy(200)[0], eval_size=0, epochs=4)
    assert 20 <= len(listed(run)) < 100
    assert min(float(row["relative_loss"]) for row in listed(run)) >= 1.2
    unlearnt = train(out="unlearnt", max_steps=1, batch_size=1)  # Its one loss is the usual one.
    assert listed(unlearnt) == []
    assert "None found" in (unlearnt.path / "report.html").read_text()


def test_an_earlier_runs_padding_is_left_out(tmp_path):
    folder = Path(__file__).parents[1] / "fixtures/format-6/finished"
    losses = [case["relative_loss"] for case in StoredRun.open(folder).details["label_errors"]]
    page = snugfit.report(folder, out=tmp_path / "a.html").read_text()
    assert page.count("times the usual loss") == sum(loss >= 1.2 for loss in losses) < len(losses)


@pytest.mark.parametrize("size", [30, 3000, 20_000])
def test_every_listed_pair_keeps_a_row_and_the_rows_are_bounded(size):
    generator = np.random.default_rng(0)
    targets, answers = generator.integers(size, size=(2, 100_000))
    faults = generator.random(len(targets)) * (targets != answers)
    kept = confusions.kept_rows(faults, targets, answers, size)
    assert kept[:200] == worst_rows(faults)
    assert (np.diff(faults[kept]) <= 0).all()
    assert 2000 <= len(kept) <= min(5000, max(size, 1600)) + 400
    counts, pairs = confusions.counted(targets, answers, size), {*zip(targets[kept], answers[kept], strict=True)}
    scores = metrics.classification(targets, answers, range(size))(np.ones(len(targets)))
    worst = sorted((n for n in range(size) if f"f1/{n}" in scores), key=lambda n: scores[f"f1/{n}"])
    usual = confusions.taken_for(counts)
    assert {(n, usual[n][0]) for n in worst[: confusions.MOST_LABELS] if n in usual} <= pairs
    assert {(true, found) for true, found, _ in confusions.commonest(counts)} <= pairs


def test_predict_abstains_to_reach_a_precision(train, cli):
    def rows(seed):
        """A third of the texts name no colour."""
        return [row | {"text": f"w1 w{n % 40}"} if n % 9 < 3 else row for n, row in enumerate(tiny.rows(180, seed))]

    run, new = train(rows(0), eval=rows(1), epochs=5), rows(2)
    given = [
        (found["label"], row["label"]) for found, row in zip(run.predict(new, min_precision=0.97), new, strict=True)
    ]
    answered = [found == true for found, true in given if found is not None]
    assert run.metrics["eval"]["accuracy"] < 0.85 < 0.95 < np.mean(answered)
    assert len(answered) > 100
    assert None not in [found["label"] for found in run.predict(new, min_precision=0.5)]
    _, out, err = cli("predict", run.path, "--input", "w1 w2", "--min-precision", 0.97)
    assert '"label": null' in out and "get no label" in err
    _, _, err = cli("predict", run.path, "--input", "w1 w2", "--min-precision", 0.5)
    assert "every row gets a label" in err and "0.000" not in err
    assert cli("predict", run.path, "--input", "w1", "--min-precision", 97)[0] == 2


def test_the_paired_test_is_a_bootstrap_of_the_same_rows(train):
    test = tiny.rows(90, seed=1)
    runs = [train(out=str(steps), test=test, max_steps=steps) for steps in (1, 40)]
    weak, strong = map(StoredRun.open, runs)
    right = [
        [found["label"] == row["label"] for found, row in zip(run.predict(test), test, strict=True)] for run in runs
    ]
    gaps = np.subtract(right[1], right[0], dtype=float)
    samples = metrics.resampled(lambda weights: {"gap": np.average(gaps, weights=weights)}, len(test))["gap"]
    expected = metrics.intervals.of_difference("accuracy", gaps.mean(), samples, len(test))
    found = verdict.difference(weak, strong, "test", "accuracy")
    assert [found.value, found.low, found.high] == pytest.approx([gaps.mean(), *expected[:2]], abs=1e-5)
    assert (found.verdict, found.p) == ("better", pytest.approx(2 / 1001))
    same = verdict.difference(strong, strong, "test", "accuracy")
    assert (same.p, same.low < 0 < same.high) == (1, True)
    other = StoredRun.open(train(out="other", test=tiny.rows(90, seed=2), max_steps=1))
    assert verdict.difference(weak, other, "test", "accuracy") is None


def test_overfitting_and_leakage_are_in_the_verdict(train):
    rows = noisy(48, share=0.3)[0]
    run = train(rows, eval=[*noisy(60, 1, 0.4)[0], rows[0]], epochs=25)
    leading = (run.path / "report.html").read_text().partition("<h2>")[0]
    assert "Overfitting" in leading
    assert "overlap with the training data" in leading
