"""What tables mean to a generative model, and the token cache."""

import json

import numpy as np
import pytest

import snugfit
from snugfit import Recipe
from snugfit.data.examples import Examples
from snugfit.data.formats.readers import read_table
from snugfit.data.schema import Schema
from snugfit.data.schema.infer_task import infer_task
from snugfit.data.schema.outline import Outline
from snugfit.data.schema.sample import Sample
from snugfit.data.store import cache
from snugfit.models.source import ModelSource
from snugfit.tasks.language.masked_lm import MaskedLm
from snugfit.tasks.language.problem import Limits
from snugfit.utils.rng import RngKey
from tests import tiny, tiny_language

T5, DECODER, ENCODER, UNNAMED = (
    Outline("encoder-decoder", "summarize: "),
    Outline("decoder"),
    Outline("encoder"),
    Outline(),
)
ASKED = [
    {
        "id": "1",
        "question": "Who {x}?",
        "answers": [{"text": "Ann", "answer_start": 0}, {"text": "Ann B", "answer_start": 0}],
    },
    {"id": "2", "question": "Why?", "answers": [], "plausible_answers": [{"text": "ran"}], "is_impossible": True},
]
SQUAD = {"version": "v2.0", "data": [{"title": "t", "paragraphs": [{"context": "Ann B ran.", "qas": ASKED}]}]}


def read(source, outline=UNNAMED, **recipe):
    table = read_table(source)
    schema = infer_task(table, Sample.of(table), Recipe(**recipe), lambda: outline)
    schema = None if schema.labels else schema
    return schema, schema and Examples.of(list(zip(*tiny.examples(table, schema), strict=True)))


def prose(*columns, count=8):
    return [{column: f"{column} is some text with number {n} in it" for column in columns} for n in range(count)]


@pytest.mark.parametrize("indent", [None, 2])
def test_squad_gives_the_usual_prompt_and_every_reference(tmp_path, indent):
    (path := tmp_path / "squad.json").write_text(json.dumps(SQUAD, indent=indent))
    schema, examples = read(path, T5)
    assert (schema.task, schema.kind) == ("seq2seq", "squad")
    assert examples.texts == [("question: Who {x}? context: Ann B ran.",), ("question: Why? context: Ann B ran.",)]
    assert examples.targets.tolist() == [("Ann", "Ann B"), ()]


def test_a_prompt_is_filled_once_and_its_mistakes_are_named():
    rows = [{"a": "{b}", "b": "x", "target": "y"}]
    assert read(rows, prompt='{{a}} {a} {"k": 1} {b}')[1].texts == [('{a} {b} {"k": 1} x',)]
    with pytest.raises(snugfit.DataError, match="no column 'c'"):
        read(rows, prompt="{c}")
    with pytest.raises(snugfit.SettingsError, match="names no column"):
        read(rows, prompt="summarize: ")


@pytest.mark.parametrize(
    ("rows", "outline", "expected"),
    [
        (prose("source", "target"), T5, ("seq2seq", ("source",), ("target",), "translations")),
        (prose("en", "de"), T5, ("seq2seq", ("en",), ("de",), "translations")),
        (prose("question", "answer"), UNNAMED, ("chat", ("question",), ("answer",), "free")),
        (prose("question", "answer"), T5, ("seq2seq", ("question",), ("answer",), "free")),
        (
            prose("article", "summary1", "summary2"),
            UNNAMED,
            ("seq2seq", ("article",), ("summary1", "summary2"), "summaries"),
        ),
        (prose("text"), DECODER, ("causal-lm", ("text",), (), None)),
        (
            [row | {"category": "a"} for row in prose("instruction", "response")],
            DECODER,
            ("chat", ("instruction",), ("response",), "free"),
        ),
        ([{"translation": row} for row in prose("en", "de")], T5, ("seq2seq", ("en",), ("de",), "translations")),
        (
            [{"text": row["text"], "target": f"it is all about {row['label']} things"} for row in tiny.rows()],
            UNNAMED,
            None,
        ),
        (
            [{"question": f"q{n}", "answers": [str(n), "x"]} for n in range(8)],
            T5,
            ("seq2seq", ("question",), ("answers",), "answers"),
        ),
        (tiny.rows(), DECODER, None),
        (tiny.rows(), T5, None),
        ([row | {"label": n % 2} for n, row in enumerate(prose("question", "answer"))], DECODER, None),
        ([{"text": row["text"], "target": row["label"]} for row in tiny.rows()], T5, None),
        ([row | {"stars": n % 2} for n, row in enumerate(prose("prompt", "response"))], DECODER, None),
        ([row | {"overall": n % 2} for n, row in enumerate(prose("review", "summary"))], UNNAMED, None),
        ([{"prompt": row["text"], "target": row["label"]} for row in tiny.rows()], DECODER, None),
    ],
)
def test_the_task_follows_the_table_and_the_model(rows, outline, expected):
    schema = read(rows, outline)[0]
    assert (schema and (schema.task, schema.text_columns, schema.label_columns, schema.kind)) == expected


@pytest.mark.parametrize("columns", [("question", "answer"), ("text",)])
def test_an_encoder_is_not_taught_to_write(columns):
    with pytest.raises(snugfit.DataError, match="Cannot tell which column"):
        read(prose(*columns), ENCODER)


@pytest.mark.parametrize("outline", [T5, DECODER, UNNAMED])
def test_a_named_column_of_classes_stays_one_whatever_stands_beside_it(outline):
    rows = [row | {"verdict": "ab"[n % 2]} for n, row in enumerate(prose("prompt", "summary"))]
    assert read(rows, outline, label="verdict")[0] is None


def test_a_missing_target_names_its_line(tmp_path):
    rows = prose("source", "target")
    rows[4]["target"] = " "
    with pytest.raises(snugfit.DataError, match="line 6: the target in column 'target' is missing"):
        read(tiny.write_csv(tmp_path / "pairs.csv", rows), T5)


@pytest.mark.parametrize(
    ("name", "outline", "task", "rows", "prompt", "references"),
    [
        ("squad/dev-v2.0-slice.json", T5, "seq2seq", 1494, "question: {question} context: {context}", 4),
        ("dialogsum/dialogsum.dev.jsonl", T5, "seq2seq", 500, "summarize: {dialogue}", 1),
        ("dialogsum/dialogsum.test.jsonl", UNNAMED, "seq2seq", 500, "summarize: {dialogue}", 3),
        ("dialogsum/dialogsum.train.jsonl", UNNAMED, "seq2seq", 3000, "summarize: {dialogue}", 1),
        ("chat/gsm8k-test.jsonl", UNNAMED, "chat", 1319, None, 1),
        ("chat/self-instruct-seed-tasks.jsonl", UNNAMED, "chat", 175, None, 1),
        ("chat/toy_chat_fine_tuning.jsonl", UNNAMED, "chat", 5, None, 1),
    ],
)
def test_real_files_need_no_flags(shared, name, outline, task, rows, prompt, references):
    schema, examples = read(shared / name, outline)
    assert (schema.task, len(examples.texts), schema.prompt, len(examples.targets[0])) == (
        task,
        rows,
        prompt,
        references,
    )


def test_masks_are_keyed_and_have_berts_shares():
    source = ModelSource("tiny", tiny.config("bert"), tiny_language.tokenizer("<s> $A </s>"))
    task = MaskedLm(source, Schema("masked-lm", ("text",), (), ()), Limits(102))
    rows = task.encode(read([{"text": "abcdefghij" * 10}] * 200 + [{"text": "a"}], task="masked-lm")[1]).sequences
    slots, some = np.arange(201), np.array([7, 200, 3])
    whole = task.batch(rows, RngKey(1, 4, slots))
    assert whole.counts.tolist() == task.counts(rows).tolist() == [15] * 200 + [1]
    assert (whole.targets.ids[whole.places] == rows.inputs.ids[whole.places]).all()
    assert not np.isin(whole.targets.ids, [0, 2]).any()
    shown, original = whole.inputs.ids[whole.places], rows.inputs.ids[whole.places]
    assert [(shown == task.mask).mean(), (shown == original).mean()] == pytest.approx([0.8, 0.1], abs=0.02)
    assert (task.batch(rows.take(some), RngKey(1, 4, some)).inputs.ids == whole.take(some).inputs.ids).all()
    assert (task.batch(rows, RngKey(1, 5, slots)).inputs.ids != whole.inputs.ids).any()
    assert (task.batch(rows.take(some), None).inputs.ids == task.batch(rows, None).take(some).inputs.ids).all()


@pytest.mark.parametrize("family", ["t5", "bert"])
def test_tokens_come_from_the_cache_only_when_nothing_has_changed(train, tmp_path, monkeypatch, capsys, family):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))
    rows, model = (
        (tiny.rows(), {})
        if family == "bert"
        else (tiny_language.pairs(), {"model": tiny_language.save_model(tmp_path / "t5", "t5")})
    )

    def run(rows, **settings):
        found = train(rows, max_steps=1, overwrite=True, **model, **settings)
        return "from the cache" in capsys.readouterr().err, tiny.losses_of(found.path)

    hit, expected = run(rows)
    assert not hit
    assert run(rows) == (True, expected)
    [entry] = cache.folder().iterdir()
    entry /= "ids"
    entry.write_bytes(entry.read_bytes()[:30] + b"damage" + entry.read_bytes()[36:])
    assert run(rows) == (False, expected)
    assert not run(rows[1:])[0]
    assert not run(rows, max_length=6)[0]
    monkeypatch.setenv("SNUGFIT_CACHE", str(entry))
    assert run(rows) == (False, expected)
