"""Every format, saved in the ways that people save it, against the rows that went in."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit import DataError, Recipe
from snugfit.data.checks import limits
from snugfit.data.formats.readers import read_table
from snugfit.data.load import load_data
from snugfit.data.schema.outline import Outline
from tests import tiny

ROWS = [
    ("Le café était très bon", "good"),
    ('She said "no, thanks"; twice', "bad"),
    ("It's fine, I suppose", "good"),
    ("NA", "bad"),
    ("Cold and late again", "bad"),
]
DICTS = [{"text": text, "label": label} for text, label in ROWS]
SENTENCES = [
    [("Ann", "B-PER"), ("Lee", "I-PER"), ("Bo", "B-PER"), ("met", "O"), ('"', "O"), (",", "O")],
    [("#", "O"), ("in", "O"), ("São", "B-LOC"), ("Tomé", "I-LOC"), ("Island", "I-LOC"), ('"', "O")],
    [("Rome", "B-LOC")],
]
ENTITIES = [[("Ann Lee", "PER"), ("Bo", "PER")], [("São Tomé Island", "LOC")], [("Rome", "LOC")]]


def scan(source, **recipe):
    found = load_data(source, None, None, Recipe(**recipe), Outline, None)
    assert not [finding for finding in found.findings if finding.level == "error"]
    return found.training


def rows_in(source, **recipe):
    found = scan(source, **recipe)
    return found.schema, [row for part in found.examples() for row in zip(part.texts, part.targets, strict=True)]


def labelled(source, **recipe):
    schema, rows = rows_in(source, **recipe)
    return [(text, schema.labels[target]) for (text,), target in rows]


def entities(source, **recipe):
    schema, rows = rows_in(source, **recipe)
    assert schema.task == "tagging"
    return [[(text[start:end], kind) for start, end, kind in found] for (text,), (found, _) in rows]


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def saved(folder, name, content):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


TABLE = [("text", "label"), *ROWS]
CLEAN = as_csv(TABLE)
STUDIO = [
    {
        "id": n,
        "data": {"review": text},
        "annotations": [{"id": n, "result": [{"from_name": "choice", "value": {"choices": [label]}}]}],
    }
    for n, (text, label) in enumerate(ROWS)
]
SAVINGS = {
    "single-quotes.csv": as_csv(TABLE, quotechar="'"),
    "all-single-quotes.csv": as_csv(TABLE, quotechar="'", quoting=csv.QUOTE_ALL),
    "backslashes.csv": as_csv(TABLE, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    "spaces.txt": as_csv(TABLE, delimiter=" "),
    "hive.txt": as_csv(TABLE, delimiter="\x01"),
    "no-header.csv": as_csv(ROWS),
    "old-mac.csv": as_csv(TABLE, lineterminator="\r").encode("mac-roman"),
    "titles.csv": as_csv([("", "Survey", "", ""), ("", "2026", "", ""), [""] * 4, *(("", *row, "") for row in TABLE)]),
    "title-own-names.csv": as_csv([("Our survey",), ("what", "verdict"), *ROWS]),
    "joined.csv": as_csv([*TABLE[:3], TABLE[0], *TABLE[3:]]),
    "gzip.csv.gz": gzip.compress(CLEAN.encode("utf-16")),
    "bzip.csv.bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(as_lines(DICTS).encode()),
    "list.txt": json.dumps(DICTS),
    "wrapped.json": json.dumps({"version": 1, "data": DICTS}, indent=2),
    "jq.json": "".join(json.dumps(row, indent=2) + "\n" for row in DICTS),
    "columns.json": json.dumps({name: [row[name] for row in DICTS] for name in DICTS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in DICTS)) for name in DICTS[0]}),
    "pandas-index.json": json.dumps(dict(enumerate(DICTS))),
    "pandas-values.json": json.dumps(ROWS),
    "late-backslash.csv": as_csv(TABLE[:2]) + "\n" * 2**18 + as_csv(ROWS[1:], doublequote=False, escapechar="\\"),
    "pandas-split.json": json.dumps({"columns": TABLE[0], "data": ROWS}),
    "nested.jsonl": as_lines({"review": {"text": t, "stars": {"id": 1}}, "meta": {"label": y}} for t, y in ROWS),
    "label-studio.json": json.dumps([*STUDIO, {"id": 9, "data": {"review": "Not done"}, "annotations": []}]),
    "doccano.jsonl": as_lines({"id": n, "text": t, "label": y} for n, (t, y) in enumerate(ROWS)),
    "prodigy.jsonl": as_lines({"text": t, "accept": [y], "answer": "accept", "_task_hash": 1} for t, y in ROWS),
    "fasttext.txt": "".join(f"__label__{label} {text}\n" for text, label in ROWS),
    "fasttext.train": "".join(f"{text}\t__label__{label}\r\n\r\n" for text, label in ROWS),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_every_saving_gives_the_clean_files_rows(tmp_path, name):
    assert labelled(saved(tmp_path, name, SAVINGS[name])) == ROWS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Это очень хороший фильм"), ("gbk", "这部电影非常好看"), ("cp1250", "Bardzo mi się podobał ten żółty")],
)
def test_legacy_encodings_are_found_or_given(tmp_path, encoding, text):
    rows = [(f"{text} {n}", "ab"[n % 2]) for n in range(6)]
    path = saved(tmp_path, "a.csv", as_csv([TABLE[0], *rows]).encode(encoding))
    assert labelled(path) == labelled(path, encoding=encoding) == rows
    assert labelled(saved(tmp_path, "b.csv", CLEAN), encoding=encoding) == ROWS


@pytest.mark.parametrize("separator", "\x01\x1f")
def test_control_characters_do_not_make_ascii_binary(tmp_path, separator):
    assert labelled(saved(tmp_path, "a.txt", as_csv([TABLE[0], *ROWS[1:]], delimiter=separator))) == ROWS[1:]


@pytest.mark.parametrize(("encoding", "given"), [("utf-8", None), ("utf-8", "cp1251"), ("cp1252", None)])
def test_the_first_accent_may_come_late(tmp_path, encoding, given):
    text = as_csv([TABLE[0], *[("plain " * 500, "bad")] * 1000, ROWS[0]])
    table = read_table(saved(tmp_path, "a.csv", text.encode(encoding)), encoding=given)
    assert list(table.scan())[-1][1] == DICTS[0]


def test_a_late_line_that_is_not_utf8_is_named(tmp_path):
    start = as_csv([TABLE[0], *[("café " * 500, "bad")] * 1000]).encode()
    with pytest.raises(DataError, match="line 1002, is not UTF-8"):
        scan(saved(tmp_path, "a.csv", start + b"caf\xe9,good\n"))


def test_decimal_commas_between_semicolons_are_numbers(tmp_path):
    schema, rows = rows_in(saved(tmp_path, "a.csv", "Sehr gut so;4,5\nNicht so gut;1,25\nGanz in Ordnung;3,0\n"))
    assert (schema.task, [target[0] for _, target in rows]) == ("regression", [4.5, 1.25, 3])


@pytest.mark.parametrize("cell", ["B1000000", "CV1000000", "XFD1048576"])
def test_a_stray_space_far_from_the_table_is_ignored_or_named(tmp_path, cell):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in TABLE:
        book.active.append(row)
    book.active[cell] = " "
    book.save(path := tmp_path / "a.xlsx")
    if cell[0] == "B":
        assert labelled(path) == ROWS
    else:
        with pytest.raises(DataError, match=r"(?i)delete"):
            read_table(path)


def test_numbers_stay_as_written_in_flat_and_in_nested_rows(tmp_path):
    lines = '{"text": 1.50, "label": 1e3}\n{"text": 1.50, "label": [1e3]}\n{"text": "é", "label": null}\n'
    assert [cells for _, cells in read_table(saved(tmp_path, "a.jsonl", lines)).scan()] == [
        {"text": "1.50", "label": "1e3"},
        {"text": "1.50", "label": ["1e3"]},
        {"text": "é", "label": ""},
    ]


def test_a_workbook_is_read_by_sheet(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    for name, rows in (("Data", [["Scan"], [], *TABLE]), ("Other", [TABLE[0], ("one", 1.0), ("two", 2)])):
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([None, *row])
    book.save(path := tmp_path / "a.xlsx")
    assert labelled(path) == ROWS
    assert "only the sheet 'Data' is read" in snugfit.check(path).findings[0].message
    assert labelled(f"{path}#Other") == [("one", "1"), ("two", "2")]
    with pytest.raises(DataError, match="Did you mean 'Other'"):
        read_table(f"{path}#Othr")


def test_arrow_in_each_form_and_a_data_set_by_name(tmp_path, monkeypatch):
    datasets, feather = pytest.importorskip("datasets"), pytest.importorskip("pyarrow.feather")
    dataset = datasets.Dataset.from_list(DICTS)
    feather.write_feather(dataset.data.table, tmp_path / "a.feather")
    assert labelled(tmp_path / "a.feather") == labelled(dataset.data.table) == ROWS
    dataset = dataset.class_encode_column("label")
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    assert labelled(tmp_path / "saved") == labelled(dataset.to_iterable_dataset()) == ROWS
    splits = {"train": dataset, "test": dataset.select([0, 1])}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("someone/reviews", "en"): splits}[name])
    monkeypatch.chdir(tmp_path)
    assert (labelled("someone/reviews:en"), labelled("someone/reviews:en#test")) == (ROWS, ROWS[:2])
    with pytest.raises(DataError, match="no such dataset"):
        read_table("someone/else")
    for mistyped in ("saved/x", "savd", "reviews.csv"):
        with pytest.raises(DataError, match="Check the path"):
            read_table(mistyped)


def test_several_files_are_one_table_and_keep_their_places(tmp_path, cli):
    paths = [saved(tmp_path, "p1.csv", as_csv(TABLE[:3])), saved(tmp_path, "p2.csv", as_csv([TABLE[0], *ROWS[2:]]))]
    assert labelled(str(tmp_path / "p*.csv")) == labelled(paths) == ROWS
    saved(tmp_path, "p3.csv", "label,text\n,No label here\n")
    assert "p3.csv, line 2: the label" in cli("check", "p1.csv", "p2.csv", "p3.csv")[1]
    saved(tmp_path, "p4.csv", "review,stars\nFine,3\n")
    assert "p4.csv has the columns" in cli("check", "p*.csv")[2]


def test_a_folder_for_each_class(tmp_path):
    for number, (text, label) in enumerate(ROWS):
        saved(tmp_path, f"train/{label}/{number}.txt", f"{text}\r\n".encode("utf-16" if number else "utf-8"))
    saved(tmp_path, "train/good/.DS_Store", b"\0\1")
    assert sorted(labelled(tmp_path / "train")) == sorted(ROWS)
    with pytest.raises(DataError, match="Give one of 'train'"):
        read_table(tmp_path)


def test_texts_beside_a_file_of_labels(tmp_path):
    texts = saved(tmp_path, "train_text.txt", "".join(f"{text}\n" for text, _ in ROWS) + "\n")
    other = saved(tmp_path, "verdicts.lst", "\r\n".join(label for _, label in ROWS))
    assert labelled(texts, label=str(other)) == ROWS
    beside = other.rename(tmp_path / "train_labels.txt")
    assert labelled(texts) == ROWS
    beside.write_text("good\nbad\n")
    with pytest.raises(DataError, match=r"has 5 lines and .* has 2"):
        scan(texts)


def test_standard_input_trains_and_predicts(cli, model, monkeypatch):
    def piping(text, *arguments):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(text.encode()), isatty=lambda: False))
        return cli(*arguments)

    assert piping(as_lines(tiny.rows()), "train", "-", "--model", model, "--max-steps", 2, "--device", "cpu")[0] == 0
    for text, inputs in [
        ("red, w1\nblue, w2\n", [{"text": "red, w1"}, {"text": "blue, w2"}]),
        ("id,text\n7,red\n", [{"id": "7", "text": "red"}]),
        ('{"text": "red", "by": {"id": 7}}\n', [{"text": "red", "by": '{"id": "7"}'}]),
    ]:
        assert [
            json.loads(line)["input"] for line in piping(text, "predict", "runs/data", "-")[1].splitlines()
        ] == inputs


def conll(line="{word}\t{tag}", gap="", sentences=SENTENCES):
    blocks = [[line.format(word=w, tag=t, n=n) + "\n" for n, (w, t) in enumerate(s, 1)] for s in sentences]
    return f"{gap}\n".join(map("".join, blocks))


def retagged(*tags):
    left = iter(" ".join(tags).split())
    return [[(word, next(left)) for word, _ in sentence] for sentence in SENTENCES]


TEXTS = [" ".join(word for word, _ in sentence) for sentence in SENTENCES]
SPANS = [
    [(text.index(found), text.index(found) + len(found), kind, found) for found, kind in marked]
    for text, marked in zip(TEXTS, ENTITIES, strict=True)
]
MARKED = list(zip(TEXTS, SPANS, strict=True))
LISTS = [[list(column) for column in zip(*sentence, strict=True)] for sentence in SENTENCES]
TAGGED = {
    "lone-tab.conll": conll(gap="\t"),
    "crlf.txt": "\ufeff\r\n" + conll(gap="\n").replace("\n", "\r\n"),
    "conll2003.train": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}"),
    "numbered.iob2": "# sent_id = 1\n" + conll("{n}\t{word}\t{tag}\t-", gap="\n# text = a b"),
    "iob1.txt": conll(sentences=retagged("I-PER I-PER B-PER O O O", "O O I-LOC I-LOC I-LOC O", "I-LOC")),
    "bioes.txt": conll(sentences=retagged("B-PER E-PER S-PER O O O", "O O B-LOC I-LOC E-LOC O", "S-LOC")),
    "bilou.txt": conll(sentences=retagged("B-PER L-PER U-PER O O O", "O O B-LOC I-LOC L-LOC O", "U-LOC")),
    "header.tsv": "word\ttag\n" + conll(),
    "excel.tsv": "\t\n".join(as_csv(sentence, delimiter="\t") for sentence in SENTENCES),
    "excel.csv": ",\n".join(map(as_csv, SENTENCES)),
    "kaggle.csv": as_csv(
        [("Sentence #", "Word", "POS", "Tag")]
        + [(f"Sentence: {n}" * (not at), w, "NN", t) for n, s in enumerate(SENTENCES) for at, (w, t) in enumerate(s)]
    ),
    "lists.jsonl": as_lines({"id": 1, "tokens": words, "pos_tags": words, "ner_tags": tags} for words, tags in LISTS),
    "words.jsonl": as_lines({"sentence_id": n, "words": w, "labels": t} for n, s in enumerate(SENTENCES) for w, t in s),
    "lists.csv": as_csv([("tokens", "tags"), *LISTS]),
    "numpy.csv": as_csv([("tokens", "tags"), *([f"[{' '.join(map(repr, c))}]" for c in row] for row in LISTS)]),
    "joined.csv": as_csv([("sentence", "word_labels"), *((" ".join(words), ",".join(tags)) for words, tags in LISTS)]),
    "doccano.jsonl": as_lines({"text": text, "label": [span[:3] for span in spans]} for text, spans in MARKED),
    "doccano-relations.jsonl": as_lines(
        {"text": text, "entities": [{"label": k, "start_offset": a, "end_offset": b} for a, b, k, _ in spans]}
        for text, spans in MARKED
    ),
    "spacy.json": json.dumps([[text, {"entities": [span[:3] for span in spans]}] for text, spans in MARKED]),
    "prodigy.jsonl": as_lines(
        {"text": text, "answer": answer, "spans": [{"start": a, "end": b, "label": k} for a, b, k, _ in spans]}
        for text, spans in MARKED
        for answer in ("accept", "reject")
    ),
    # A browser counts the emoji as two characters.
    "label-studio.json": json.dumps(
        [
            {
                "data": {"text": f"😀 {text}"},
                "annotations": [
                    {
                        "result": [
                            {"value": {"start": a + 3, "end": b + 3, "text": t, "labels": [k]}} for a, b, k, t in s
                        ]
                    }
                ],
            }
            for text, s in MARKED
        ]
    ),
    "label-studio.csv": as_csv(
        [("text", "label")]
        + [(text, json.dumps([{"start": a, "end": b, "labels": [k]} for a, b, k, _ in s])) for text, s in MARKED]
    ),
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_layout_gives_the_same_entities(tmp_path, name):
    assert entities(saved(tmp_path, name, TAGGED[name])) == ENTITIES


def test_numbered_tags_need_their_names(tmp_path):
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    rows = [{"tokens": words, "ner_tags": [*map(names.index, tags)]} for words, tags in LISTS]
    assert entities(rows, label_names=names) == ENTITIES
    with pytest.raises(DataError, match="--label-names"):
        scan(rows)
    datasets = pytest.importorskip("datasets")
    named = datasets.Dataset.from_list(rows).cast_column(
        "ner_tags", datasets.Sequence(datasets.ClassLabel(names=names))
    )
    named.to_parquet(tmp_path / "a.parquet")
    assert entities(tmp_path / "a.parquet") == ENTITIES


def test_classes_that_look_like_tags_stay_classes(tmp_path):
    rows = [(f"很好{n}", f"L_{n % 2}") for n in range(6)]
    assert labelled(saved(tmp_path, "a.tsv", as_csv([TABLE[0], *rows], delimiter="\t"))) == rows


def test_tags_with_no_prefix_need_a_name_that_says_so(tmp_path):
    text = "word\ttag\nAnn\tPER\nLee\tPER\nran\tO\n\nRome\tLOC\n"
    assert entities(saved(tmp_path, "a.conll", text)) == [[("Ann Lee", "PER")], [("Rome", "LOC")]]
    with pytest.raises(DataError, match=r"ends in \.conll"):
        scan(saved(tmp_path, "a.txt", text), task="tagging")


def test_parts_of_speech_tag_each_word_alone(tmp_path):
    lines = [
        "# text = a",
        *(f"{n}\t{w}\t_\t{t}" + "\t_" * 6 for n, w, t in [("1-2", "x", "_"), (1, "a", "X"), (2, "b", "X")]),
    ]
    assert entities(saved(tmp_path, "a.conllu", "\n".join(lines))) == [[("a", "X"), ("b", "X")]]


ASKED = [(f"Who is number {n}?", f"Not Annabel, but {name} is.", name) for n, name in enumerate(["Ann", "Bo", "Cy"])]
QUESTIONS = {
    "plain.csv": as_csv([("question", "context", "answer", "answer_start"), *((*row, 17) for row in ASKED)]),
    "hub.jsonl": as_lines(
        {"question": q, "context": c, "answers": {"text": [a], "answer_start": [17]}} for q, c, a in ASKED
    ),
    "moved.jsonl": as_lines(
        {"question": q, "context": c, "answers": [{"text": a, "answer_start": 3}]} for q, c, a in ASKED
    ),
    "flat.csv": as_csv(
        [("question", "context", "answers.text", "answers.answer_start"), *((q, c, [a], [17]) for q, c, a in ASKED)]
    ),
    "articles.json": json.dumps(
        [
            {"paragraphs": [{"context": c, "qas": [{"question": q, "answers": [{"text": a, "answer_start": 17}]}]}]}
            for q, c, a in ASKED
        ]
    ),
    "pandas.csv": as_csv(
        [("context", "question", "answers")]
        + [
            (c, q, f"{{'text': array([{a!r}], dtype=object), 'answer_start': array([17], dtype=int32)}}")
            for q, c, a in ASKED
        ]
    ),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_every_layout_gives_the_same_answers(tmp_path, name):
    schema, rows = rows_in(saved(tmp_path, name, QUESTIONS[name]))
    assert (schema.task, rows) == ("extractive-qa", [((q, c), [[17, a]]) for q, c, a in ASKED])


TEXT = st.text(st.sampled_from("ab ,;|\t\"\n'\\é😀北"), max_size=10).map(lambda text: f"x {text}.")


@given(
    st.lists(st.tuples(TEXT, st.sampled_from(["a", "b c", "007", "NA"])), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([{}, {"quoting": csv.QUOTE_ALL}, {"quoting": csv.QUOTE_ALL, "quotechar": "'"}]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([[], [["Export"]], [["Export", ""], ["", ""]]]),
    st.booleans(),
)
def test_a_random_table_in_a_random_dialect_reads_back(
    tmp_path_factory, rows, separator, quoting, encoding, ending, titles, packed
):
    text = as_csv([*titles, TABLE[0], *rows], delimiter=separator, lineterminator=ending, **quoting).encode(encoding)
    table = read_table(saved(tmp_path_factory.mktemp("t"), "a.csv", gzip.compress(text) if packed else text))
    assert [tuple(cells.values()) for _, cells in table.scan()] == rows


@given(
    st.lists(st.fixed_dictionaries({"text": TEXT, "label": TEXT}), min_size=1, max_size=5), st.sampled_from([None, 2])
)
def test_a_json_list_reads_back_wherever_its_buffer_ends(tmp_path_factory, rows, indent):
    padded = " " * (2**20 - 7 * len(rows[0]["text"])) + json.dumps(rows, indent=indent)[1:]
    assert [cells for _, cells in read_table(saved(tmp_path_factory.mktemp("t"), "a.json", f"[{{}},{padded}")).scan()][
        1:
    ] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", lambda: f'text,label\n"{"a" * (limits.CELL + 1)}",x\n', "line 2: a cell is longer than the limit"),
        ("a.jsonl", lambda: as_lines([{"text": "a" * (limits.CELL + 1)}]), "line 1: a cell is longer than the limit"),
        ("a.csv.gz", lambda: gzip.compress(b"a" * (limits.ROW + 9), 1), "a line is longer than the limit"),
        ("a.csv.gz", lambda: gzip.compress(b"text,label\n" + b"\n" * 10**7, 1), "nearly all blank"),
        ("a.jsonl.gz", lambda: gzip.compress(b" \r\n" * 10**7, 1), "nearly all blank"),
        ("a.csv", lambda: "a," * limits.COLUMNS + "b\n", "more columns than the limit"),
        ("a.jsonl", lambda: '{"text": ' + "[" * 70 + "]" * 70 + "}\n", "nested deeper than the limit"),
        ("a.json", lambda: "[" * 100_000, "nested deeper than the limit"),
        ("a.csv", lambda: "text,label\n" + "".join(f"a b,x{n}\n" for n in range(60_000)), "labels than the limit"),
        ("a.json", lambda: json.dumps(DICTS)[:-1], "the list is not closed"),
        ("a.json", lambda: json.dumps({"train": DICTS, "test": DICTS}), "data.json#train"),
        ("a.dat", lambda: b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "neither text nor a table"),
    ],
)
def test_what_is_past_a_limit_or_no_table_is_refused(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        scan(saved(tmp_path, name, content()))
