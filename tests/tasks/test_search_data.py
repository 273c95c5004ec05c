"""The layouts of search data, what `check` finds in them, and the files that keep their other tasks."""

import json

import pytest

import snugfit
from snugfit import DataError
from snugfit.config import Recipe
from snugfit.data.load import load_data
from snugfit.data.schema.outline import Outline
from tests import tiny
from tests.data.tables import each, sentence

QUERIES = {"1": "where is the tent", "2": "who has the rope", "3": "is the map in Perth", "4": "unjudged question"}
CORPUS = {"a": "The tent is in Quito", "b": "Ann has the rope", "c": "The map is lost", "d": "Not of any note"}
JUDGED = [
    (("where is the tent",), [["The tent is in Quito"], [], [1.0]]),
    (("who has the rope",), [["Ann has the rope", "The map is lost"], [], [1.0, 1.0]]),
]


def beir(folder, corpus=CORPUS, **splits):
    (folder / "qrels").mkdir(parents=True)
    titled = [{"_id": key, "title": text[:3], "text": text[4:]} for key, text in corpus.items()]
    tiny.write_lines(folder / "corpus.jsonl", titled)
    tiny.write_lines(folder / "queries.jsonl", [{"_id": key, "text": text} for key, text in QUERIES.items()])
    for name, lines in splits.items():
        text = "\r\n".join(["query-id corpus-id score", *lines, ""]).replace(" ", "\t")
        (folder / "qrels" / f"{name}.tsv").write_text(text, newline="")
    return folder


def loaded(data, **settings):
    return load_data(data, None, None, Recipe(**settings), Outline, None)


def rows_of(scan):
    return [row for part in scan.examples() for row in zip(part.texts, part.targets, strict=True)]


def kinds(found):
    return {finding.kind: finding for finding in found.findings}


def test_every_layout_gives_the_same_queries(tmp_path):
    lists = [{"query": query, "pos": judged[0], "neg": []} for (query,), judged in JUDGED]
    objects = [
        {"question": row["query"], "positive_ctxs": [{"title": t[:3], "text": t[4:]} for t in row["pos"]]}
        for row in lists
    ]
    whole = {"queries": QUERIES, "corpus": CORPUS, "relevant_docs": {"1": ["a"], "2": ["b", "c"]}, "mode": "text"}
    (tmp_path / "one.json").write_text(json.dumps(whole))
    (tmp_path / "spread.json").write_text(json.dumps(whole, indent=2), encoding="utf-8-sig")
    folder = beir(tmp_path / "beir", train=["1 a 1", "2 b 1", "2 c 1"])
    with_corpus = [
        folder,
        f"{folder}#train",
        folder / "qrels/train.tsv",
        tmp_path / "one.json",
        tmp_path / "spread.json",
    ]
    for data in [lists, objects, tiny.write_csv(tmp_path / "lists.csv", lists), *with_corpus]:
        scan = loaded(data).training
        assert (scan.schema.task, rows_of(scan)) == ("embedding", JUDGED)
        assert sorted(scan.corpus.texts()) == sorted([*CORPUS.values()][: 3 + (data in with_corpus)])


def test_a_beir_folder_gives_its_splits_and_grades(tmp_path):
    folder = beir(tmp_path, train=["1 a 2", "1 d 0", "2 b 1"], dev=["3 c 1"], test=["2 b 1", "3 a 1"])
    found = loaded(folder)
    assert rows_of(found.training)[0][1] == [[CORPUS["a"]], [CORPUS["d"]], [2.0]]
    assert (found.evaluation.size, found.test.size) == (1, 2)
    checked = snugfit.check(folder)
    assert (checked.rows, checked.labels) == (2, {"positives": 2, "negatives": 1})
    assert (kinds(checked)["seen-documents"].count, kinds(checked)["overlap"].count) == (2, 1)


@pytest.mark.parametrize(
    "text",
    [
        "score,checked,doc_id,qid\n1,x,a,1\n1,y,b,2\n1,x,c,2\n",
        "1 0 a 1\n2 0 b 1\n2 0 c 1\n",
        "1\ta\t1\n2\tb\t1\n2\tc\t1",
    ],
)
def test_judgments_in_other_forms_give_the_same_queries(tmp_path, text):
    (beir(tmp_path) / "qrels/train.txt").write_text(text)
    assert rows_of(loaded(tmp_path).training) == JUDGED


def test_judgments_that_cannot_be_used_are_named(tmp_path):
    found = snugfit.check(beir(tmp_path / "one", train=["1 a 1", "1 z 1", "9 a 1", "2 b 0", "3 c 1"]))
    said = " ".join(finding.message for finding in found.findings if finding.level == "warning")
    assert "lack, which are left out: 2 (lines 3, 4)" in said
    assert "no relevant document, which are left out: 1 (line 5)" in said
    with pytest.raises(DataError, match="line 3: the score 'high'"):
        snugfit.check(beir(tmp_path / "two", train=["1 a 1", "2 b high"]))
    with pytest.raises(DataError, match=r"The first has '1\.0' and 'a'"):
        snugfit.check(beir(tmp_path / "floats", train=["1.0 a 1", "2.0 b 1"]))
    with pytest.raises(DataError, match=r"none for 'train'.*#test"):
        snugfit.check(beir(tmp_path / "three", test=["1 a 1"]))
    assert snugfit.check(f"{tmp_path / 'three'}#test").rows == 1


def test_check_finds_faults_of_rows():
    rows = tiny.searches(12, negatives=1)
    rows += [rows[0], rows[1] | {"positive": "w1 w2 another"}, rows[2] | {"negative_0": rows[2]["positive"].upper()}]
    rows += [{"query": "w5 w6", "positive": "w5 w6"}, {"query": "w7 w8", "positive": " "}, {"positive": "w1 w9"}]
    found = {kind: finding.lines for kind, finding in kinds(snugfit.check(rows)).items()}
    assert found == {
        "duplicates": [1, 13],
        "contradictory-documents": [15],
        "query-as-positive": [16],
        "missing-label": [17],
        "empty-query": [18],
    }


@pytest.mark.parametrize(
    ("further", "task"),
    [
        (lambda n, a, b: {"label": n % 2}, "classification"),
        (lambda n, a, b: {"relevance": n % 3}, "classification"),
        (lambda n, a, b: {"score": n / 7}, "regression"),
        (lambda n, a, b: {"answer": f"It is in {b}, with {n} others."}, "chat"),
        (lambda n, a, b: {"answer": n % 2 == 0}, "classification"),
        (lambda n, a, b: {"source": "ab"[n % 2]}, "embedding"),
        (lambda n, a, b: {"negative": sentence(b, a), "category": a}, "embedding"),
    ],
)
def test_a_target_beside_a_query_and_a_passage_keeps_its_task(further, task):
    rows = each(lambda n, a, b: {"query": f"Where is {a} {n}?", "passage": sentence(a, b)} | further(n, a, b))
    assert snugfit.check(rows).task == task
    assert task == "embedding" or loaded(rows, data_version=4).training.schema.task == task


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (tiny.scored_pairs(), {}, ("scores", ("sentence1", "sentence2"), ("score",))),
        (
            [row | {"relevant": ["no", "yes"][n % 2]} for n, row in enumerate(tiny.searches())],
            {},
            ("scores", ("query", "positive"), ("relevant",)),
        ),
        (tiny.rows(), {}, ("classes", ("text",), ("label",))),
        (each(lambda n, a, b: {"q": f"Is the {a} in {b}?", "a": sentence(a, b)}), {}, ("retrieval", ("q",), ("a",))),
        (tiny.searches(), {"text": ["positive", "query"]}, ("retrieval", ("positive", "query"), ())),
        (tiny.searches(negatives=2), {"label": "positive", "text": "query"}, ("retrieval", ("query",), ("positive",))),
        (tiny.searches(negatives=2), {}, ("retrieval", ("query",), ("positive", "negative_0", "negative_1"))),
    ],
)
def test_a_named_task_takes_each_form_and_a_resume_reads_it_alike(rows, settings, expected):
    schema = loaded(rows, task="embedding", **settings).training.schema
    assert (schema.kind, schema.text_columns, schema.label_columns) == expected
    again = loaded(rows, task="embedding", text=schema.text_columns, label=schema.label_columns or None)
    assert again.training.schema == schema


def test_forms_that_cannot_be_searched_are_refused():
    with pytest.raises(DataError, match="a reranker needs a query and a document"):
        snugfit.check(tiny.rows(), task="reranking")
    with pytest.raises(DataError, match="Cannot tell what to search for"):
        snugfit.check([{"text": row["text"]} for row in tiny.rows()], task="embedding")
    with pytest.raises(DataError, match="no form of search data"):
        snugfit.check([row | {"label": "abc"[n % 3]} for n, row in enumerate(tiny.searches())], task="embedding")


def test_scifact_is_read_whole(shared):
    found = snugfit.check(shared / "scifact")
    assert (found.task, found.rows, found.labels["positives"]) == ("embedding", 809, 919)
    assert (kinds(found)["seen-documents"].count, kinds(found)["overlap"].count) == (196, 2)
    assert "5,183 documents" in str(found)
