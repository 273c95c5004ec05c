"""The report, likely label errors, calibration and abstaining."""

import csv
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from transformers import pipeline

import snugfit
from snugfit import metrics
from snugfit.metrics import calibration
from snugfit.reporting import verdict
from snugfit.reporting.stored import StoredRun
from tests import tiny, tiny_language

HOSTILE = "=1+1 <script>alert(1)</script> {{7*7}} <img src=x onerror=alert(2)>"


def noisy(count, seed=0, share=0.1):
    """Rows, and the places of those whose label is wrong."""
    rows = tiny.rows(count, seed)
    flipped = random.Random(seed).sample(range(count), int(share * count))
    for place in flipped:
        rows[place]["label"] = tiny.COLOURS[(place + 1) % 3]
    return rows, flipped


def listed(run):
    with (run.path / "label-errors.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model, device):
    """One of each kind, with markup in its texts and its labels."""
    folder = tmp_path_factory.mktemp("runs")
    labelled = [{"text": f"{HOSTILE} {row['text']}", "label": f"<b>{row['label']}"} for row in noisy(150)[0]]
    tables = {
        "classifier": labelled,
        "multi-label": [row | {"label": [row["label"], *["x"] * (n % 2)]} for n, row in enumerate(labelled)],
        "regressor": [row | {"label": n % 3 + n / 1000} for n, row in enumerate(labelled)],
        "tagger": [{"tokens": [HOSTILE, *row["tokens"]], "tags": ["O", *row["tags"]]} for row in tiny.tagged()],
        "answerer": [row | {"question": HOSTILE} for row in tiny.questions(unanswerable=0.3)],
        "t5": [{"prompt": f"{HOSTILE} w{n}", "completion": f"w{n % 9} w2"} for n in range(24)],
    }
    tables["llama"] = tables["t5"]
    for name, rows in tables.items():
        base = tiny_language.save_model(folder / f"base-{name}", name) if name in ("t5", "llama") else model
        snugfit.train(rows, test=rows[:20], model=base, device=device, out=folder / name, epochs=2, lr=1e-4, quiet=True)
    return {name: folder / name for name in tables}


def test_each_report_has_its_tasks_parts_and_no_markup_of_the_users(runs, model):
    parts = {"classifier": "Confusion", "multi-label": "Scores by label", "regressor": "Residuals", "tagger": "<mark"}
    for name, folder in runs.items():
        page = (folder / "report.html").read_text()
        assert page.index("95% interval") < page.index("Memory in GiB") < page.index("Worst errors")
        assert parts.get(name, "Expected") in page
        assert "&lt;script&gt;alert(1)&lt;/script&gt; {{7*7}}" in page
        assert not any(text in page for text in ("<img", "<b>red", "<script>alert", model, str(folder)))


def test_reports_open_in_a_browser_with_no_error_and_no_request(runs, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    pages = [
        *(folder / "report.html" for folder in runs.values()),
        snugfit.report(*runs.values(), out=tmp_path / "c.html"),
    ]
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page, events, requests = browser.new_page(viewport={"width": 380, "height": 800}), [], []
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda request: requests.append(request.url))
        for path in reversed(pages):
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
        shown = page.locator("#errors .case:visible")
        everything = shown.count()
        page.fill("#errors input", "W12")
        assert 0 < shown.count() < everything
        assert (events, requests) == ([], [path.as_uri() for path in reversed(pages)])


def test_the_report_needs_no_torch_and_spares_a_file_of_the_users(runs, tmp_path, cli):
    code = f"import sys, snugfit; snugfit.report({str(runs['tagger'])!r}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    (tmp_path / "mine.html").write_text("mine")
    assert cli("report", runs["tagger"], "--out", "mine.html")[0] == cli("report", tmp_path)[0] == 2
    assert (tmp_path / "mine.html").read_text() == "mine"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse the name")
def test_a_file_name_that_is_no_valid_text_loses_nothing(train, tmp_path):
    run = train(tiny.write_csv(tmp_path / "caf\udce9.csv", tiny.rows()), max_steps=1, quiet=True)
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
    assert "Every row gets a label" in err and "0.000" not in err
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
