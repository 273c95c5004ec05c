from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import DataError, Recipe
from snugfit.data.formats.readers import read_table
from snugfit.data.split import hold_out
from snugfit.data.store.tokens import tokenize
from snugfit.tasks.labels.schema import infer_schema
from tests import tiny


def infer_task(columns, **recipe):
    count = len(next(iter(columns.values())))
    table = read_table({"words": [f"some words in row {n}" for n in range(count)], **columns})
    schema = infer_schema(table, Recipe(**recipe))
    return schema, tiny.examples(table, schema)[1]


@pytest.mark.parametrize(
    ("cells", "task", "labels"),
    [
        (["joy", " anger", "joy "], "classification", ("anger", "joy")),
        ([1, 2, 4, 10], "classification", ("1", "2", "4", "10")),
        ([1.0, "2.0", "1", 2], "classification", ("1", "2")),
        (["007", "7", "NA", "null"], "classification", ("007", "7", "NA", "null")),
        (["caf\xe9", "cafe\u0301", "tea"], "classification", ("caf\xe9", "tea")),
        ([True, False], "classification", ("False", "True")),
        (["Arts, Culture", "Sport", "Food, Drink"], "classification", ("Arts, Culture", "Food, Drink", "Sport")),
        (list(range(77)) * 3, "classification", tuple(map(str, range(77)))),
        ([0.5, 3.8, 4.0], "regression", ("label",)),
        (["0,5", "3,8", "4"], "regression", ("label",)),
        ([1000 * n for n in range(30)], "regression", ("label",)),
        ([["a"], ["a", "b"], []], "multi-label", ("a", "b")),
        (["['a']", "['a', 'b']", "[]"], "multi-label", ("a", "b")),
        (["a", "a|b", "b", ""], "multi-label", ("a", "b")),
        (["0", "0,2", "2", "1"], "multi-label", ("0", "1", "2")),
    ],
)
def test_task_and_labels_are_inferred(cells, task, labels):
    schema, _ = infer_task({"label": cells})
    assert (schema.task, schema.labels, schema.text_columns) == (task, labels, ("words",))


def test_spaces_join_labels_only_if_the_words_are_labels_too():
    assert infer_task({"label": ["a", "b", "a b"]}, task="multi-label")[0].labels == ("a", "b")
    assert infer_task({"label": ["good", "very good"]}, task="multi-label")[0].labels == ("good", "very good")


def test_columns_are_found_by_what_they_hold():
    days = [f"2026-01-0{n} 10:00" for n in range(1, 7)]
    schema, _ = infer_task({"n": list(range(6)), "when": days, "kind": list("ababab"), "user_id": [1, 1, 2, 2, 3, 3]})
    assert (schema.text_columns, schema.label_columns) == (("words",), ("kind",))


def test_flag_columns_are_one_multi_label_target():
    schema, targets = infer_task({"toxic": [1, 0, 1], "spam": [0, 0, 1]})
    assert (schema.task, schema.labels) == ("multi-label", ("toxic", "spam"))
    assert targets == [[True, False], [False, False], [True, True]]


def test_a_named_pair_keeps_its_order_in_any_file():
    table = read_table({"hypothesis": ["c", "d"], "label": [0, 1], "premise": ["a", "b"]})
    assert infer_schema(table, Recipe()).text_columns == ("premise", "hypothesis")


def test_columns_can_be_given_by_number():
    schema, _ = infer_task({"a": list("xyxy"), "b": list("ppqq")}, text=[1, "a"], label=3)
    assert (schema.text_columns, schema.label_columns) == (("words", "a"), ("b",))


@pytest.mark.parametrize(("cells", "targets"), [([2, 0], [2, 0]), ([3, 1], [2, 0]), (["high", "low"], [2, 0])])
def test_label_names_name_numbered_labels(tmp_path, cells, targets):
    (tmp_path / "names.txt").write_text("\ufefflow\r\nmiddle\r\nhigh\r\n")
    schema, found = infer_task({"label": cells}, label_names=tmp_path / "names.txt")
    assert (schema.labels, found) == (("low", "middle", "high"), targets)


@pytest.mark.parametrize(
    ("columns", "recipe", "message"),
    [
        ({"a": list("xyxy"), "b": list("ppqq")}, {}, "could be 'a', 'b'. Name one with --label"),
        ({"shop.category": list("xyxy"), "b": list("ppqq")}, {}, "could be 'shop.category', 'b'"),
        ({"label": ["a", None, "b"]}, {}, "row 2: the label .* is empty or NaN"),
        ({"label": [1.5, 2.5, 0.1, float("nan")]}, {}, "row 4: the label .* is empty or NaN"),
        ({"label": ["a", "b", "NaN"]}, {}, "row 3: the label .* is empty or NaN"),
        ({"label": [0.1, 0.2, 0.3, 0.4, "n/a"]}, {}, "row 5: the label 'n/a' is not a number"),
        ({"label": [0, 5]}, {"label_names": ["a", "b"]}, "cannot cover"),
        ({"label": [[0, 1, 1], [1, 0, 0]]}, {}, "lists of 0 and 1"),
        ({"label": ["a", "b"]}, {"text": "label", "label": "label"}, "both --text and --label"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(columns, recipe, message):
    with pytest.raises(DataError, match=message):
        infer_task(columns, **recipe)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200), st.floats(0, 0.9), st.integers(0, 99))
def test_the_split_is_stratified_and_loses_nothing(strata, share, seed):
    kept, held = hold_out(strata, share, seed)
    assert sorted([*kept, *held]) == list(range(len(strata)))
    assert {strata[row] for row in kept} == set(strata)
    held_counts = Counter(strata[row] for row in held)
    assert all(abs(held_counts[stratum] - share * count) <= 1 for stratum, count in Counter(strata).items())


def test_the_split_follows_the_seed():
    first, again, other = (hold_out([0, 1] * 50, 0.25, seed)[1].tolist() for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) == 25


def test_only_rows_that_lose_tokens_count_as_truncated():
    tokens, truncated = tokenize(tiny.tokenizer(), [("w1",), ("w1 w2 w3",), ("w1 w2 w3 w4",)], max_length=5)
    assert (tokens.lengths.tolist(), truncated) == ([3, 5, 5], 1)


def test_a_third_column_follows_the_second_after_a_separator():
    tokens, _ = tokenize(tiny.tokenizer(segments=True), [("red", "green", "blue")], max_length=16)
    assert [tiny.VOCABULARY[n] for n in tokens.ids] == ["[CLS]", "red", "[SEP]", "green", "[SEP]", "blue", "[SEP]"]
    assert tokens.types.tolist() == [0, 0, 0, 1, 1, 1, 1]
