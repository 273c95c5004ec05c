"""A model meets later data: other labels, slices, required scores and thresholds."""

import itertools
import json
import random
import re

import numpy as np
import pytest

import snugfit
from snugfit.data.checks import near_duplicates
from tests import tiny

pytestmark = pytest.mark.xdist_group("next data")
NEW = [
    row | {"label": "pink" if n % 5 == 0 else row["label"], "site": "<b>/a=1" if n % 3 else ""}
    for n, row in enumerate(tiny.rows(30, seed=3))
]


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("colours")
    return snugfit.train(tiny.rows(96), model=model, out=out, epochs=8, batch_size=8, lr=3e-3, quiet=True)


def test_labels_that_would_be_lost_are_named_and_can_be_kept(run, train):
    later = [row for row in tiny.rows(seed=1) if row["label"] == "red"] + [row for row in NEW if row["label"] == "pink"]
    lossy = train(later, "lossy", model=run.path, max_steps=1)
    assert lossy.labels == ["pink", "red"]
    assert any(
        re.search("loses 2 .*'blue', 'green'.*--keep-labels", said) for said in tiny.record_of(lossy.path)["warnings"]
    )
    kept = train(later, model=run.path, max_steps=1, lr=1e-5, keep_labels=True)
    assert kept.labels == [*run.labels, "pink"]
    assert kept.evaluate(tiny.rows(seed=2))["accuracy"] == run.evaluate(tiny.rows(seed=2))["accuracy"] > 0.9
    assert not any("loses" in said for said in tiny.record_of(kept.path)["warnings"])
    assert train(later, max_steps=2, resume=True, model=run.path, lr=1e-5).labels == kept.labels
    assert train(later[:16], "one", model=run.path, max_steps=1, keep_labels=True).labels == run.labels
    with pytest.raises(snugfit.SettingsError, match="trained classifier"):
        train(later, "base", keep_labels=True)


def test_a_label_that_the_model_lacks_can_count_as_an_error(run, cli, tmp_path):
    path = tiny.write_csv(tmp_path / "new.csv", NEW)
    code, _, err = cli("evaluate", run.path, path)
    assert (code, "give --unknown-labels wrong" in err) == (2, True)
    scores = json.loads(cli("evaluate", run.path, path, "--unknown-labels", "wrong", "--json")[1])
    right = [found["label"] == row["label"] for found, row in zip(run.predict(NEW), NEW, strict=True)]
    assert (scores["accuracy"], scores["f1/pink"]) == (pytest.approx(np.mean(right)), 0)


def test_a_multi_label_model_misses_labels_that_it_lacks(train):
    topics = train([row | {"label": [row["label"], "any"]} for row in tiny.rows()], epochs=1)
    rows = [row | {"label": [row["label"], "any"]} for row in NEW]
    scores, found = topics.evaluate(rows, unknown_labels="wrong"), [one["labels"] for one in topics.predict(rows)]
    hits = sum(len({*own} & {*row["label"]}) for own, row in zip(found, rows, strict=True))
    assert (scores["micro_f1"], scores["f1/pink"]) == (pytest.approx(2 * hits / (60 + sum(map(len, found)))), 0)


def test_a_slice_has_the_scores_of_its_rows_alone(run, cli, tmp_path):
    scores = run.evaluate(NEW, unknown_labels="wrong", slice_by="site")
    for value, size in (("<b>/a=1", 20), ("", 10)):
        alone = run.evaluate([row for row in NEW if row["site"] == value], unknown_labels="wrong")
        assert scores[f"slice/site={value}/rows"] == size
        for name in ("accuracy", "macro_f1_low", "mcc_high", "accuracy_baseline"):
            assert scores[f"slice/site={value}/{name}"] == alone[name]
    path = tiny.write_csv(tmp_path / "new.csv", NEW)
    assert "site=<b>/a=1 (20 rows)" in cli("evaluate", run.path, path, "--unknown-labels=wrong", "--slice-by=site")[1]
    with pytest.raises(snugfit.DataError, match="more than 100"):
        run.evaluate([row | {"n": n} for n, row in enumerate(tiny.rows(101))], slice_by="n")


@pytest.mark.parametrize(
    ("required", "code", "said"),
    [
        (["accuracy=0.5", "f1/red=0.5"], 0, ""),
        (["accuracy=0.5", "accuracy_low=1"], 3, "accuracy_low is 0.9"),
        (["slice/label=red/accuracy=1.5"], 3, "must be at least 1.5"),
        (["acuracy=0.5"], 2, "Did you mean 'accuracy'"),
        (["accuracy"], 2, "as macro_f1=0.9"),
    ],
)
def test_required_scores_set_the_exit_status(run, cli, data, required, code, said):
    found, _, err = cli("evaluate", run.path, data, "--slice-by", "label", *(f"--require={one}" for one in required))
    assert (found, said in err) == (code, True), err


def test_an_error_is_required_to_be_low():
    from snugfit.cli.requirements import unmet

    assert unmet([("rmse", 2), ("rmse_high", 2)], {"rmse": 1.5, "rmse_high": 2.5}) == [
        "rmse_high is 2.5, and must be at most 2."
    ]


def test_a_report_pairs_runs_with_other_labels_on_a_new_file(run, train, cli, tmp_path):
    path, before = tiny.write_csv(tmp_path / "new.csv", NEW), (run.path / "metrics.json").read_bytes()
    other = train(NEW, "other", max_steps=1, lr=1e-9)
    assert cli("report", run.path, other.path, "--test", path, "--slice-by", "site")[0] == 0
    page, scores = (tmp_path / "comparison.html").read_text(), run.evaluate(path, unknown_labels="wrong")
    assert f"is better than other: macro_f1 {scores['macro_f1']:.3f} against" in page
    assert ("on the same 30 test rows" in page, "new.csv, 30 rows" in page) == (True, True)
    assert ("site=&lt;b&gt;/a=1" in page, "<b>/a" in page) == (True, False)
    page = snugfit.report(run, test=path, slice_by="site", out=tmp_path / "one.html").read_text()
    assert ("macro_f1 by slice" in page, "pink" in page) == (True, True)
    assert (run.path / "metrics.json").read_bytes() == before
    assert cli("report", run.path, "--slice-by", "site")[0] == 2


def test_a_score_threshold_withholds_exactly_the_rows_under_it(run, cli):
    texts = [row["text"] for row in NEW]
    scores = [found["score"] for found in run.predict(texts)]
    least = float(np.median(scores))
    assert [one["label"] is None for one in run.predict(texts, min_score=least)] == [one < least for one in scores]
    assert json.loads(cli("predict", run.path, "--input", texts[0], "--min-score", 1)[1])["label"] is None
    assert (
        "Warning: --min-precision 0.5 withholds nothing"
        in cli("predict", run.path, "--input", "red", "--min-precision", 0.5)[2]
    )


def test_near_duplicates_between_files_are_a_finding():
    rows = [{"text": f"Why was my card number {n} charged twice on the very same day", "label": n % 2} for n in (1, 2)]
    rows.append({"text": "我的卡在同一天被扣了两次款", "label": 0})
    test = [rows[0]["text"] + "?!", rows[1]["text"].upper(), "Why is my card late", "我的卡在同一天被扣了两次款吗"]
    findings = snugfit.check(rows, test=[{"text": text, "label": 1} for text in test]).findings
    assert {one.kind: one.lines for one in findings if one.kind in ("overlap", "near-duplicates")} == {
        "overlap": [2],
        "near-duplicates": [1, 4],
    }


def test_the_search_for_near_duplicates_misses_none():
    generator = random.Random(0)
    one, other = (
        [set(map(str, generator.sample(range(14), generator.randint(1, 12)))) for _ in range(90)] for _ in "ab"
    )
    similar = [5 * len(a & b) >= 4 * len(a | b) for a, b in itertools.product(one, other)]
    expected = np.reshape(similar, (90, 90)).any(1)
    assert 10 < expected.sum() < 80
    assert near_duplicates._matched(one, iter(other)).tolist() == expected.tolist()
