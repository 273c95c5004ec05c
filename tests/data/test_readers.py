import csv
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import DataError, Recipe
from snugfit.data.formats.readers import read_table
from snugfit.tasks.labels.schema import infer_schema
from tests import tiny

ROWS = [
    {"text": 'She said "yes", then left', "label": "NA"},
    {"text": "NA", "label": "null"},
    {"text": "007", "label": "007"},
    {"text": "two\nlines; café", "label": "NA"},
    {"text": "null", "label": "None"},
]


def read(source, **options):
    return [row for _, row in read_table(source, **options).scan()]


def write(path, rows, encoding="utf-8", before="", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(before)
        csv.writer(file, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, encoding, delimiter):
    assert read(write(tmp_path / "a.csv", ROWS, encoding, delimiter=delimiter)) == ROWS


@pytest.mark.parametrize("before", ["\n\n", "sep=,\n", "Support tickets\n\n", "Export,\n,\n"])
def test_what_spreadsheets_put_above_a_table_is_not_data(tmp_path, before):
    assert read(write(tmp_path / "a.csv", ROWS, before=before)) == ROWS


def test_every_kind_of_source_gives_the_same_rows(tmp_path):
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    lines = "".join(json.dumps(row) + "\n" for row in ROWS)
    (tmp_path / "a.jsonl").write_text(lines)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1))
    frame = pandas.DataFrame(ROWS)
    frame.to_parquet(tmp_path / "a.parquet")
    for source in [
        *tmp_path.iterdir(),
        ROWS,
        iter(ROWS),
        frame,
        frame.to_dict("list"),
        datasets.Dataset.from_list(ROWS),
    ]:
        assert read(source) == ROWS


def test_a_data_sets_numbered_classes_take_their_names():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    assert [row["label"] for row in read(dataset)] == ["good", "bad"]
    with pytest.raises(DataError, match=r"data\['train'\]"):
        read(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize("texts", [['"Go" he said', "plain"], ['"opens', "between", 'closes"']])
def test_unescaped_quotes_in_a_tsv_lose_no_row(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    assert [row["text"] for row in read(tmp_path / "a.tsv")] == texts


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("What a lovely day,joy\nI hate queues so much,anger\nSun at last,joy\n", 3),
        ("nice,1\nbad,0\n", 2),
        ("What a lovely day,n/a\nSun at last,1.5\nRain again,0.5\n", 3),
        ("utt,kind\nWhat a lovely day,joy\nSun at last,joy\n", 2),
        ("0,1\nWhat a lovely day,0\nSun at last,1\n", 2),
    ],
)
def test_a_header_is_told_from_data(tmp_path, content, rows):
    (tmp_path / "a.csv").write_text(content)
    assert len(read(tmp_path / "a.csv")) == rows
    assert len(read(tmp_path / "a.csv", header=False)) == content.count("\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"text,label\n", "is empty"),
        ("a.csv", b"text,label\nfine,a\ntoo, many,b\n", "line 3, has 3 cells"),
        ("a.csv", b'text,label\nfine,a\n"never closed,b\nlost,a\n', "line 3: a quoted cell"),
        ("a.csv", "text,label\ncafé,a\n".encode() + b"caf\xe9,b\n", "line 3, is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n"b"\n', "line 2, is a str"),
        ("a.xlsx", b"PK\x03\x04....", "Save the table as CSV"),
        ("a.parquet", b"PAR1 cut short", "as Parquet"),
        ("a.csv.gz", b"\x1f\x8b cut short", "Cannot read"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


CELLS = st.text(st.sampled_from("ab ,;|\t\"\n'é😀"), max_size=8).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t|"), st.sampled_from([0, 1]))
def test_any_written_table_reads_back(tmp_path_factory, cells, delimiter, quoting):
    rows = [{"text": text, "label": label} for text, label in cells]
    assert read(write(tmp_path_factory.mktemp("t") / "a.csv", rows, delimiter=delimiter, quoting=quoting)) == rows


@pytest.mark.parametrize(
    ("name", "task", "texts", "labels", "rows"),
    [
        ("tweeteval-emotion/train.csv", "classification", 1, 4, 3257),
        ("mrpc/train.tsv", "classification", 2, 2, 3668),
        ("mrpc-sample/train.csv", "classification", 2, 2, 6),
        ("stsb/*train.csv", "regression", 2, 1, 5749),
        ("banking77/train.csv", "classification", 1, 77, 10_003),
        ("goemotions/train.tsv", "multi-label", 1, 28, 10_000),
    ],
)
def test_real_files_need_no_flags(shared, name, task, texts, labels, rows):
    table = read_table(next(shared.glob(name)))
    schema = infer_schema(table, Recipe())
    assert (schema.task, len(schema.text_columns), len(schema.labels)) == (task, texts, labels)
    assert len(tiny.examples(table, schema)[0]) == rows
