"""Rows that cannot be used stop a run, unless it is told to leave them out."""

import json
from pathlib import Path

import pytest

import snugfit
from snugfit import DataError
from tests import tiny
from tests.data.tables import CLEAN, write_rows

FAULTS = {
    "named classes": {"label": ""},
    "numbers": {"weight": "heavy"},
    "tags": {"ner_tags": ["O"]},
    "spans": {"entities": [{"span": [70, 75], "type": "TOWN"}]},
    "questions": {"answers": {"text": ["Atlantis"], "answer_start": [3]}},
    "conversations": {"messages": [{"role": "user"}, 5]},
}


def skipped(findings):
    return [(Path(one.file).name, one.count, list(one.lines)) for one in findings if one.kind == "skipped-rows"]


@pytest.mark.parametrize("name", FAULTS)
def test_the_flag_that_is_offered_gives_the_clean_files_reading(name, tmp_path):
    rows = CLEAN[name].rows
    path = write_rows(tmp_path / "rows.jsonl", [*rows[:4], rows[0] | FAULTS[name], *rows[4:]])
    [error] = [finding for finding in snugfit.check(path).findings if finding.level == "error"]
    assert "--skip-bad-rows" in error.message
    found, clean = snugfit.check(path, skip_bad_rows=True), snugfit.check(rows)
    assert (found.task, found.rows, found.labels, found.lengths) == (clean.task, 24, clean.labels, clean.lengths)
    assert skipped(found.findings) == [("rows.jsonl", 1, [5])]
    assert not [finding for finding in found.findings if finding.level == "error"]


def with_unlabelled(rows):
    return [rows[0], rows[1] | {"label": ""}, *rows[1:]]


def test_training_without_bad_rows_is_training_on_the_clean_files(train, tmp_path):
    rows, test = tiny.rows(), tiny.rows(12, seed=1)
    files = {
        "rows": write_rows(tmp_path / "a.jsonl", with_unlabelled(rows)),
        "test": write_rows(tmp_path / "b.jsonl", [*with_unlabelled(test), test[0] | {"label": "mauve"}]),
    }
    with pytest.raises(DataError, match=r"skip.bad.rows"):
        train(**files)
    run, clean = train(**files, skip_bad_rows=True), train(rows, "clean", test=test)
    assert tiny.losses_of(run.path) == tiny.losses_of(clean.path)
    assert run.metrics == clean.metrics
    assert "a.jsonl" in str(tiny.record_of(run.path)) and "line 2" in str(tiny.record_of(run.path))


def test_folds_predict_each_kept_row_under_its_own_number(model, tmp_path):
    rows = [row | {"day": f"2025-01-{1 + n % 20:02}"} for n, row in enumerate(with_unlabelled(tiny.rows(24)))]
    settings = {"model": model, "max_steps": 2, "batch_size": 8, "device": "cpu", "skip_bad_rows": True}
    snugfit.sweep(write_rows(tmp_path / "a.jsonl", rows), folds=2, out=tmp_path / "folds", **settings)
    [file] = (tmp_path / "folds").glob("out-of-fold.jsonl")
    found = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(row["row"], row["input"]["text"]) for row in found] == [
        (n + 1, rows[n]["text"]) for n in range(25) if n != 1
    ]


def test_a_bad_date_to_split_by_is_skipped(tmp_path):
    rows = [row | {"day": f"2025-01-{1 + n:02}" if n != 20 else "soon"} for n, row in enumerate(tiny.rows(24))]
    found = snugfit.check(write_rows(tmp_path / "a.jsonl", rows), split_by="day", skip_bad_rows=True)
    assert (found.rows, skipped(found.findings)) == (23, [("a.jsonl", 1, [21])])


def test_a_file_of_only_bad_rows_is_refused():
    rows = [row | FAULTS["questions"] for row in CLEAN["questions"].rows]
    assert "skip" not in snugfit.check(rows).findings[0].message
    with pytest.raises(DataError, match="No row"):
        snugfit.check(rows, skip_bad_rows=True)


@pytest.mark.parametrize(
    ("more", "code"), [([], 0), ([{"text": "No label", "label": ""}], 3), ([{"text": "", "label": "Perth"}], 3)]
)
def test_strict_fails_on_an_error_or_a_warning(more, code, cli, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", CLEAN["named classes"].rows * 2 + more)
    assert (cli("check", path)[0], cli("check", path, "--strict")[0]) == (0, code)
    assert cli("check", path, "--strict", "--json")[0] == code


def test_a_check_fits_a_screen_whatever_the_labels():
    rows = [{"text": f"Row number {n} of many", "label": f"{'a long name ' * 30}{n % 900}"} for n in range(2000)]
    shown = str(snugfit.check(rows))
    assert sum(1 + len(line) // 120 for line in shown.splitlines()) <= 40
