"""`snugfit check`, the same checks in `train`, and the split."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.data.split import hold_out
from snugfit.data.store.tokens import tokenize
from snugfit.runs.record import unpack_rows
from tests import tiny, tiny_language

FAULTY = """text,label
one fine day,joy
"two
lines",anger
One  fine day,joy
so what now,joy
so what now,anger
 ,anger
at last it works,Joy
nobody labelled this,
nor this one,
"stray quote,joy
lost row,anger
another",anger
"""


def kinds_in(found):
    return {finding.kind: finding.lines for finding in found.findings}


def test_each_fault_is_found_with_its_lines(tmp_path, cli):
    (tmp_path / "a.csv").write_text(FAULTY)
    (tmp_path / "b.csv").write_text("text,label\nnew text,joy\nONE FINE DAY,joy\nodd,fear\n")
    code, out, _ = cli("check", "a.csv", "--eval", "b.csv", "--json")
    found = json.loads(out)
    assert (code, found["rows"], found["task"]) == (0, 10, "classification")
    assert (found["text_columns"], found["label_columns"]) == (["text"], ["label"])
    assert found["labels"] == {"Joy": 1, "anger": 4, "joy": 3}
    assert found["lengths"]["words"]["max"] == 5
    assert {finding["kind"]: finding["lines"] for finding in found["findings"]} == {
        "missing-label": [10, 11],
        "unknown-label": [4],
        "empty-text": [8],
        "merged-rows": [12],
        "similar-labels": [9],
        "rare-labels": [2, 3, 5, 6, 7, 8, 9, 12],
        "duplicates": [2, 5, 6, 7],
        "conflicting-labels": [6, 7],
        "overlap": [3],
        "absent-labels": [],
    }
    assert "Error: a.csv, line 10: the label" in cli("check", "a.csv")[1]


def test_train_runs_the_same_checks(train, tmp_path):
    rows = [*tiny.rows(), {"text": "w1 w2 w3", "label": "red"}, {"text": "w1 w2 w3", "label": "Red"}]
    warnings = tiny.record_of(train(rows, eval=rows[:6]).path)["warnings"]
    found = [finding.message for finding in snugfit.check(rows, eval=rows[:6]).findings if finding.level == "warning"]
    assert len(found) == 4
    assert set(found) <= set(warnings)
    with pytest.raises(snugfit.DataError, match=r"row 51: .* There are 2 such rows: rows 51, 52"):
        train([*rows, {"text": "a"}, {"text": "b"}], out="refused")
    assert not (tmp_path / "refused" / "run.json").exists()


def test_spans_that_miss_their_text_are_found():
    spans = [[[0, 3, "X"]], [[4, 40, "X"]], [[1, 3, "X"]], [[0, 7, "X"], [4, 7, "Y"]]]
    spans += [[{"start": 1, "end": 4, "label": "X", "text": text}] for text in ("Ann", "Bob")]
    found = snugfit.check([{"text": f"Ann Lee {n}", "spans": given} for n, given in enumerate(spans)])
    expected = {"missed-span": [2, 6], "span-inside-word": [3], "overlapping-spans": [4], "moved-span": [5]}
    assert expected.items() <= kinds_in(found).items()
    assert (found.rows, found.labels) == (6, {"X": 4})
    asked = tiny.questions(3)
    asked[1]["answers"][0]["text"], asked[2]["answers"][0]["answer_start"] = "pink", 0
    assert kinds_in(snugfit.check(asked)) == {"missed-span": [2], "moved-span": [3]}
    words = [
        {"tokens": ["a", "b"], "tags": tags} for tags in (["B-X", "I-X"], ["B-X"], ["O", "0"], *[["O", "B-X"]] * 20)
    ]
    assert {"bad-row": [2], "bad-tag": [3]}.items() <= kinds_in(snugfit.check(words)).items()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [1, 2, 3] * 10}, "taken as classes. If they are scores, give --task regression"),
        ({"price": [*range(0, 290, 10), 0]}, "taken as scores. If they are classes, give --task classification"),
        ({"label": ["a", "b", "a b"] * 10}, "separated by spaces, give --task multi-label"),
        ({"label": list("ab") * 15, "topic": list("xyz") * 10}, "give --task classification --label topic"),
        (
            {"price": [*np.arange(29) / 2, 190]},
            "190, is far above all others. If it is a total, remove that row (row 30)",
        ),
    ],
)
def test_a_doubtful_reading_is_said(columns, message):
    assert message in str(snugfit.check({"text": [f"row number {n}" for n in range(30)], **columns}))


def test_check_imports_no_torch(data):
    code = f"import sys, snugfit.cli; snugfit.cli.main(['check', {str(data)!r}]); sys.exit('torch' in sys.modules)"
    assert "48 rows" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def test_with_a_model_it_shows_what_is_cut_and_what_is_trained(model, tmp_path):
    rows = [{"text": "red w1 w2 w3", "label": "red"}, *[{"text": "blue", "label": "blue"}] * 3]
    found = snugfit.check(rows, model=model, max_length=5)
    assert (found.truncated, found.example) == (0.25, "[CLS] red w1 w2 [SEP] ⟦red⟧")
    assert "truncated" in kinds_in(found)
    tagged = [{"tokens": ["w1", "green", "w0"], "tags": ["O", "B-X", "I-X"]}]
    assert snugfit.check(tagged, model=model).example == "[CLS] w1 ⟦green B-X⟧ ⟦w0 I-X⟧ [SEP]"
    asked = [{"question": "w1", "context": "w2 red w3 w4", "answers": [{"text": "red w3", "answer_start": 3}]}]
    assert snugfit.check(asked, model=model).example == "[CLS] w1 [SEP] w2 ⟦red w3⟧ w4 [SEP]"
    for family in ("llama", "t5"):
        base = tiny_language.save_model(tmp_path / family, family)
        example = snugfit.check(
            [{"prompt": "w1 w2", "completion": "w3 w4"}], model=base, task={"t5": "seq2seq"}.get(family, "chat")
        ).example
        given, _, trained = example.partition("⟦")
        assert "w1 w2" in given
        assert trained.startswith("w3 w4")


@pytest.mark.parametrize(
    ("keep", "kept"), [("head", "w1 w2 w3 w4"), ("tail", "w6 w7 w8 w9"), ("head-tail", "w1 w2 w8 w9")]
)
def test_a_long_text_keeps_the_part_that_is_asked_for(keep, kept):
    text = " ".join(tiny.FILLER[1:10])
    for row, length, expected in [
        ((text,), 6, f"[CLS] {kept} [SEP]"),
        (("red", text), 8, f"[CLS] red [SEP] {kept} [SEP]"),
    ]:
        tokens, cut = tokenize(tiny.tokenizer(), [row], length, keep)
        assert (" ".join(tiny.VOCABULARY[n] for n in tokens.ids), cut) == (expected, 1)


def test_prediction_keeps_the_same_part_as_training(train):
    rows = [{"text": f"{'w1 ' * 20}{row['text']} {row['label']}", "label": row["label"]} for row in tiny.rows()]
    assert train(rows, test=rows, max_length=6, keep="head-tail", epochs=12).metrics["test"]["accuracy"] == 1


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40)), min_size=1, max_size=200), st.integers(0, 99))
def test_no_group_is_parted(rows, seed):
    strata, groups = np.array(rows).T
    kept, held = hold_out(strata, 0.25, seed, groups)
    assert sorted([*kept, *held]) == list(range(len(rows)))
    assert not set(groups[kept]) & set(groups[held])
    assert len(kept) > 0


def sides(run, rows, column):
    held = set(unpack_rows(tiny.record_of(run.path)["held_out"]).tolist())
    return [{row[column] for n, row in enumerate(rows) if (n in held) == side} for side in (False, True)]


def test_duplicates_passages_and_groups_stay_on_one_side(train):
    rows = [row | {"user": f"u{n % 8}"} for n, row in enumerate(tiny.rows(30) * 3)]
    asked = [row | {"question": word} for row in tiny.questions(20) for word in tiny.FILLER[:3]]
    for table, column, settings in [(rows, "text", {}), (asked, "context", {}), (rows, "user", {"split_by": "user"})]:
        kept, held = sides(train(table, out=column, max_steps=1, **settings), table, column)
        assert not kept & held
        assert 0.1 < len(held) / len(kept | held) < 0.4


@pytest.mark.parametrize("form", ["2026-{month:02}-15", "15/{month}/2026", "{month}/15/26 1:05 PM"])
def test_a_split_by_date_holds_out_the_latest_rows(train, form):
    rows = [row | {"day": form.format(month=1 + n * 5 % 12)} for n, row in enumerate(tiny.rows())]
    assert sides(train(rows, max_steps=1, split_by="day"), rows, "day")[1] == {
        form.format(month=n) for n in (10, 11, 12)
    }


@pytest.mark.parametrize(
    ("days", "message"),
    [
        (["01/02/2026", "03/02/2026"], "day or the month first"),
        (["2026-01-02"] * 5 + ["soon"], "row 6: 'soon' is not a date"),
        (["x"], "cannot split the data"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(train, days, message):
    with pytest.raises(snugfit.DataError, match=message):
        train([row | {"day": days[n % len(days)]} for n, row in enumerate(tiny.rows())], split_by="day")


def test_too_few_different_texts_still_get_an_evaluation_and_a_warning(train):
    run = train([{"text": colour, "label": colour} for colour in tiny.COLOURS * 8])
    assert "accuracy" in run.metrics["eval"]
    assert "too few different texts" in tiny.record_of(run.path)["warnings"][0]


def test_a_sample_is_a_seeded_part_of_the_file(train):
    def seen(**settings):
        rows = set()
        train(
            tiny.rows(300),
            sample=24,
            eval_size=0,
            overwrite=True,
            callbacks=[lambda s: rows.update(s.row_ids)],
            **settings,
        )
        return rows

    first = seen()
    assert len(first) == 24 < max(first)
    assert first == seen() != seen(seed=1)


def test_evaluations_in_training_are_capped_and_the_final_one_is_whole(train):
    held = tiny.rows(60, seed=1)
    run = train(eval=held, eval_cap=5, epochs=3)
    during = [line["eval"]["accuracy"] for line in tiny.log_of(run.path) if "eval" in line]
    assert [round(5 * score, 6) % 1 for score in during] == [0, 0, 0]
    assert run.metrics["eval"]["accuracy"] == run.evaluate(held)["accuracy"]
    whole = train(out="whole", eval=held, eval_cap=0, epochs=3)
    assert tiny.log_of(run.path)[-1]["eval"]["loss"] != pytest.approx(tiny.log_of(whole.path)[-1]["eval"]["loss"])
