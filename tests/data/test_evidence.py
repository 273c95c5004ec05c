"""The reading with the most evidence is chosen, a close second is named, and advice works when it is followed."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit import DataError
from tests.data.tables import CLEAN, PAIRS, checked, each, sentence, turns, write_rows

EXTRAS = {
    "id": lambda n: 5000 + 7 * n,
    "pageno": lambda n: str(81000 + n // 2),
    "uuid": lambda n: f"{n * 2654435761:032x}",
    "project": lambda n: "spring batch of the second team",
    "revision": lambda n: 3,
    "annotator": lambda n: ["a1", "a2", "a3"][n % 3],
    "reviewed_by": lambda n: ["first", "second"][n % 2],
    "day": lambda n: f"2025-03-{1 + n % 5:02}",
    "created_at": lambda n: f"2025-03-01T10:{n:02}:00Z",
    "remarks": lambda n: "",
    "spare": lambda n: None,
    "meta": lambda n: {"shard": n % 2, "checked": {"twice": bool(n % 3)}},
    "audit": lambda n: [{"step": n % 2, "tool": "import"}],
}


def reading(data, **settings):
    found = snugfit.check(data, **settings)
    errors = [finding.message for finding in found.findings if finding.level == "error"]
    # An object that is the whole row is unwrapped.
    texts, labels = (
        [name.removeprefix("translation.") for name in names] for names in (found.text_columns, found.label_columns)
    )
    return found.task, texts, labels, found.rows, found.labels, errors


def notes(found):
    return " ".join(finding.message for finding in found.findings if finding.kind == "assumption")


@pytest.mark.parametrize("name", CLEAN)
@settings(max_examples=15)
@given(extras=st.sets(st.sampled_from(sorted(EXTRAS)), max_size=5), order=st.randoms(use_true_random=False))
def test_unused_columns_and_their_order_change_nothing(name, extras, order):
    clean = CLEAN[name]
    expected = reading(clean.rows)
    assert expected[:4] == (clean.task, clean.texts, clean.labels, len(PAIRS))
    assert expected[-1] == []
    columns = [*clean.rows[0], *sorted(extras)]
    order.shuffle(columns)
    rows = [{key: row[key] if key in row else EXTRAS[key](n) for key in columns} for n, row in enumerate(clean.rows)]
    assert reading(rows) == expected


@pytest.mark.parametrize("name", CLEAN)
def test_all_unused_columns_at_once_change_nothing(name, tmp_path):
    rows = [{key: cell(n) for key, cell in EXTRAS.items()} | row for n, row in enumerate(CLEAN[name].rows)]
    assert reading(write_rows(tmp_path / "rows.jsonl", rows)) == reading(CLEAN[name].rows)


def test_a_list_of_keywords_without_spaces_is_no_second_text():
    things, events = ["帐篷", "炉子", "绳子", "靴子", "地图"], ["下周开始打折", "已经全部售完"]
    rows = [
        {"label": n, "sentence": thing + event, "keywords": f"{thing},{event[-2:]},户外"}
        for thing in things
        for n, event in enumerate(events)
    ]
    assert reading(rows)[:3] == ("classification", ["sentence"], ["label"])


def test_targets_in_a_second_file_decide_the_task(tmp_path):
    (tmp_path / "trip.en").write_text("".join(f"{sentence(*pair)}\n" for pair in PAIRS))
    (tmp_path / "trip.nl").write_text("".join(f"De {a} ging vorige week naar {b}\n" for a, b in PAIRS))
    (tmp_path / "trip.town").write_text("".join(f"{town}\n" for _, town in PAIRS))
    for ending, task in (("nl", "seq2seq"), ("town", "classification")):
        found = snugfit.check(tmp_path / "trip.en", label=str(tmp_path / f"trip.{ending}"))
        assert (found.task, found.rows) == (task, len(PAIRS))


DOUBTFUL = {
    "a topic beside an answer": each(
        lambda n, a, b: {"desk": a, "ask": f"Where is my {a} for {b}?", "answer": sentence(a, b)}
    ),
    "two named labels": each(lambda n, a, b: {"text": sentence(a, b), "label": a, "category": b}),
    "few different summaries": each(lambda n, a, b: {"article": sentence(a, b) * 3, "summary": f"New {a} sent."}),
    "either direction": CLEAN["translations"].rows,
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_second_reading_is_named_with_flags_that_pick_it(name, tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", DOUBTFUL[name])
    first = snugfit.check(path)
    advised = re.findall(r"--task (\S+) --label ([\w.]*\w)", notes(first))
    assert advised
    for task, label in advised:
        other = checked(capsys, path, f"--task {task} --label {label}")
        assert (other["task"], other["label_columns"]) == (task, [label]) != (first.task, first.label_columns)
        assert not [finding for finding in other["findings"] if finding["level"] == "error"]


def test_two_texts_without_a_label_are_refused_with_tasks_that_take_them(tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", each(lambda n, a, b: {"x": sentence(a, b), "z": f"A {a} for {b} now"}))
    with pytest.raises(DataError, match="--task seq2seq") as caught:
        snugfit.check(path)
    for task in re.findall(r"seq2seq|\w+-lm", str(caught.value)):
        assert checked(capsys, path, f"--task {task}")["task"] == task


def shared(thing, town):
    return {"from": "gpt", "value": sentence(thing, town)}


PREFERENCES = {
    "texts": each(
        lambda n, a, b: {"prompt": f"Where is {a} {n}?", "chosen": sentence(a, b), "rejected": f"No {a} {n}"}
    ),
    "whole conversations": each(lambda n, a, b: {"chosen": turns(a, b), "rejected": turns(a, "bed")}),
    "whole texts": each(lambda n, a, b: {"chosen": sentence(a, b), "rejected": sentence(b, a)}),
    "ShareGPT": each(
        lambda n, a, b: {
            "conversations": [{"from": "human", "value": f"Where is the {a}?"}],
            "chosen": shared(a, b),
            "rejected": shared(b, a),
        }
    ),
}


@pytest.mark.parametrize("name", PREFERENCES)
def test_preference_pairs_are_found_and_the_advice_trains_on_the_chosen_alone(name, tmp_path, capsys):
    path = write_rows(tmp_path / "pairs.jsonl", PREFERENCES[name])
    assert snugfit.check(path).task == "preference"
    with pytest.raises(DataError, match="preference pairs") as caught:
        snugfit.check(path, label="chosen")
    found = checked(capsys, path, re.search(r"give (--.*)\.$", str(caught.value))[1])
    used = found["text_columns"] + found["label_columns"]
    assert "chosen" in used and "rejected" not in used
    assert not [finding for finding in found["findings"] if finding["level"] == "error"]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (lambda n, a, b: {"file": f"films/{a} {n}.MP4", "label": a}, "holds videos"),
        (lambda n, a, b: {"image": f"https://example.com/{n}.png?size=2", "caption": sentence(a, b)}, "holds images"),
        (lambda n, a, b: {"path": f"clips/{n}.wav"}, "holds audio"),
    ],
)
def test_data_for_other_tasks_is_named(row, named):
    with pytest.raises(DataError, match=named):
        snugfit.check(each(row))


def test_a_folder_of_videos_is_named(tmp_path):
    for name in ("cats/1.mp4", "cats/2.mp4", "dogs/1.mp4", "dogs/2.mp4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(40))
    with pytest.raises(DataError, match="videos"):
        snugfit.check(tmp_path)


def test_text_beside_images_is_trained_with_a_warning():
    found = snugfit.check(each(lambda n, a, b: {"photo": f"{n}.jpg", "text": sentence(a, b), "label": b}))
    assert found.text_columns == ["text"]
    assert [finding.level for finding in found.findings if finding.kind == "unused-media"] == ["warning"]


def test_queries_and_passages_with_a_label_are_classified():
    rows = each(lambda n, a, b: {"query": f"a {a} for {b}", "passage": sentence(a, b), "label": n % 2})
    assert reading(rows)[:3] == ("classification", ["query", "passage"], ["label"])
