"""Preference data in each of its layouts."""

import pytest

import snugfit
from snugfit import Recipe
from snugfit.data.conversations import Conversation
from snugfit.data.load import load_data
from snugfit.data.schema.outline import Outline
from tests import tiny, tiny_language

ROWS = [(f"Where is parcel {n}?", f"It left on day {n}, I am glad to say.", f"Lost number {n}.") for n in range(12)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def transcript(prompt, answer=""):
    return f"\n\nHuman: {prompt}\n\nAssistant: {answer}".rstrip()


PAIRS = {
    "texts": lambda p, c, r: {"prompt": p, "chosen": c, "rejected": r, "chosen_rating": 4, "rejected_model": "old"},
    "messages": lambda p, c, r: {"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]},
    "implicit messages": lambda p, c, r: {"chosen": [user(p), assistant(c)], "rejected": [user(p), assistant(r)]},
    "UltraFeedback": lambda p, c, r: {"prompt": p, **PAIRS["implicit messages"](p, c, r)},
    "implicit texts": lambda p, c, r: {"chosen": f"{p} {c}", "rejected": f"{p} {r}"},
    "transcripts": lambda p, c, r: {"chosen": transcript(p, c), "rejected": transcript(p, r)},
    "a transcript as prompt": lambda p, c, r: {"prompt": transcript(p), "chosen": f" {c}", "rejected": f" {r}"},
    "Alpaca": lambda p, c, r: {"instruction": p, "input": "", "output": c, "chosen": c, "rejected": r},
    "ShareGPT": lambda p, c, r: {
        "conversations": [{"from": "human", "value": p}],
        **{side: {"from": "gpt", "value": text} for side, text in (("chosen", c), ("rejected", r))},
    },
}
UNPAIRED = {
    "texts": lambda p, a, label: {"prompt": p, "completion": a, "label": label},
    "messages": lambda p, a, label: {"prompt": [user(p)], "completion": [assistant(a)], "label": label},
    "a conversation": lambda p, a, label: {"messages": [user(p), assistant(a)], "label": label},
}


def read(rows, **settings):
    scan = load_data(rows, None, None, Recipe(**settings), Outline, None).training
    part = next(scan.examples())
    found = [
        (Conversation.from_text(text).turns, *target) for (text,), target in zip(part.texts, part.targets, strict=True)
    ]
    return scan.schema, found


@pytest.mark.parametrize("layout", PAIRS)
def test_every_layout_of_pairs_gives_the_same_rows(layout):
    rows = [PAIRS[layout](*row) for row in ROWS]
    schema, found = read(rows)
    assert schema.task == "preference"
    assert found == [([user(p)], [assistant(c)], [assistant(r)]) for p, c, r in ROWS]
    assert read(rows, task=schema.task, text=schema.text_columns, label=schema.label_columns) == (schema, found)


@pytest.mark.parametrize("layout", UNPAIRED)
def test_labelled_answers_are_for_kto(layout):
    rows = [
        UNPAIRED[layout](p, answer, label)
        for p, *answers in ROWS
        for answer, label in zip(answers, (True, False), strict=True)
    ]
    schema, found = read(rows)
    assert (schema.task, schema.kind) == ("preference", "unpaired")
    (prompt, chosen, rejected), _ = ROWS[:2]
    assert found[:2] == [([user(prompt)], [assistant(chosen)], None), ([user(prompt)], None, [assistant(rejected)])]
    assert read(rows, task=schema.task, text=schema.text_columns, label=schema.label_columns) == (schema, found)


def test_a_classifiers_file_keeps_its_task_with_a_note():
    rows = [{"prompt": p, "response": (c, r)[n % 2], "label": not n % 2} for n, (p, c, r) in enumerate(ROWS)]
    found = snugfit.check(rows)
    assert found.task == "classification"
    assert any("--task preference --label response --label label" in one.message for one in found.findings)
    assert (
        snugfit.check(rows, method="kto").task
        == snugfit.check(rows, task="preference", label=["response", "label"]).task
    )


def test_check_finds_equal_blank_and_reversed_pairs_and_who_wins(tmp_path):
    (prompt, chosen, rejected), model = ROWS[0], tiny_language.save_model(tmp_path / "base", "llama")
    odd = [("A?", "Same", "Same"), ("B?", "", "Text"), ("C?", "Text", " "), (prompt, rejected, chosen)]
    path = tiny.write_lines(tmp_path / "pairs.jsonl", [PAIRS["texts"](*row) for row in ROWS + odd])
    found = snugfit.check(path, model=model)
    lines = {one.kind: one.lines for one in found.findings}
    assert [lines[kind] for kind in ("equal-answers", "blank-chosen", "blank-rejected")] == [[13], [14], [15]]
    assert lines["reversed-pairs"] == [1, 16]
    assert "longer-wins" in lines and "duplicates" not in lines
    assert "16 pairs for 15 prompts; the longer answer wins 84%" in str(found)
    assert found.example.endswith(f"⟦{chosen}</s> (chosen)⟧ ⟦{rejected}</s> (rejected)⟧")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]},
            "differ before their answers",
        ),
        ({"chosen": [user("a")], "rejected": [user("a"), assistant("d")]}, "no assistant turn"),
    ],
)
def test_a_row_that_is_no_pair_is_an_error(row, cause):
    rows = [*(PAIRS["implicit messages"](*given) for given in ROWS), row]
    [error] = [one for one in snugfit.check(rows).findings if one.level == "error"]
    assert cause in error.message and error.lines == [13]


def test_the_real_sets_are_read_as_their_notes_say(shared):
    pandalm = snugfit.check(shared / "pandalm" / "train.jsonl")
    assert (pandalm.task, pandalm.rows, pandalm.labels["longer"]) == ("preference", 701, 471)
    assert {one.kind: one.count for one in pandalm.findings}["blank-rejected"] == 26
    polite = snugfit.check(shared / "politeness-pairs" / "instruction-data-with-preference.json")
    assert (polite.text_columns, polite.label_columns) == (["instruction", "input"], ["chosen", "rejected"])
    assert {one.kind: one.count for one in polite.findings}["equal-answers"] == 6
