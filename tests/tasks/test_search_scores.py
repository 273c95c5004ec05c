"""Search and its scores, against plain computations of the same."""

import json
import math

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

import snugfit
from snugfit.metrics import ranking
from snugfit.models.sentence_model import SentenceModel
from snugfit.tasks.search import searching
from tests import tiny


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    tiny.save_model(folder)
    SentenceModel(query_prompt="w1 ", max_length=32).write(folder, 32)
    return snugfit.load(folder, device="cpu")


def judged_file(path, documents=150, queries=9):
    generator, texts = (
        np.random.default_rng(0),
        [row["positive"] for row in tiny.searches(80) + tiny.searches(80, seed=1)],
    )
    corpus = dict(enumerate([*dict.fromkeys(texts)][:documents]))
    grades = generator.integers(1, 4, (queries, documents)) * (generator.random((queries, documents)) < 0.1)
    relevant = {n: {int(d): int(row[d]) for d in np.flatnonzero(row)} for n, row in enumerate(grades)}
    asked = [row["query"] for row in tiny.searches(queries)]
    path.write_text(json.dumps({"queries": dict(enumerate(asked)), "corpus": corpus, "relevant_docs": relevant}))
    return asked, [*corpus.values()], grades


@pytest.mark.parametrize("block", [7, 2048])
def test_scores_are_those_of_a_plain_search_whatever_the_blocks(released, tmp_path, monkeypatch, block):
    monkeypatch.setattr(searching, "_DOCUMENTS", block)
    monkeypatch.setattr(searching, "_QUERIES", 4)
    queries, corpus, grades = judged_file(tmp_path / "judged.json")
    similar = released.embed(queries, as_query=True) @ released.embed(corpus).T
    found, hits = released.evaluate(tmp_path / "judged.json"), np.take_along_axis(grades, (-similar).argsort(1), 1) > 0
    assert found["ndcg@10"] == pytest.approx(ndcg_score(grades, similar, k=10))
    assert found["mrr@10"] == pytest.approx(np.mean(hits[:, :10].any(1) / (1 + hits.argmax(1))))
    for depth in (1, 10, 100):
        assert found[f"recall@{depth}"] == pytest.approx(np.mean(hits[:, :depth].sum(1) / hits.sum(1)))


def test_bm25_finds_a_shared_word_in_any_shard_and_gains_nothing_from_ties(released, tmp_path, monkeypatch):
    rows = [{"query": f"unused{n} red", "positive": f"w3 unused{n} blue"} for n in range(60)]
    assert released.evaluate(rows)["ndcg@10_baseline"] == 1
    monkeypatch.setattr(searching, "_SHARD_CHARACTERS", 200)
    assert released.evaluate(rows)["ndcg@10_baseline"] == 1
    corpus = {n: f"w{n} blue" for n in range(2000)}
    whole = {"queries": {"q": "red"}, "corpus": corpus, "relevant_docs": {"q": [0]}}
    (tmp_path / "unrelated.json").write_text(json.dumps(whole))
    assert released.evaluate(tmp_path / "unrelated.json")["recall@10_baseline"] == 0


def test_a_query_counts_once_with_the_positives_of_all_its_rows(released):
    rows = tiny.searches(20)
    spread = [*rows, *(row | {"query": rows[0]["query"]} for row in rows[5:8])]
    listed = [{"query": row["query"], "pos": [row["positive"]]} for row in rows]
    listed[0]["pos"] += [row["positive"] for row in rows[5:8]]
    assert released.evaluate(spread) == pytest.approx(released.evaluate(listed))


def test_a_slice_searches_the_whole_corpus(released):
    rows = [row | {"team": "ab"[n % 3 == 0]} for n, row in enumerate(tiny.searches(30))]
    found = released.evaluate(rows, slice_by="team")
    parts = [found[f"slice/team={name}/rows"] * found[f"slice/team={name}/ndcg@10"] for name in "ab"]
    assert sum(parts) / 30 == pytest.approx(found["ndcg@10"])


def test_scored_pairs_and_classes_take_the_query_prompt_for_both_sides(released):
    pairs = tiny.scored_pairs()
    first, second = (released.embed([row[name] for row in pairs], as_query=True) for name in ("sentence1", "sentence2"))
    expected = spearmanr((first * second).sum(1), [row["score"] for row in pairs]).statistic
    assert released.evaluate(pairs)["spearman"] == pytest.approx(expected, abs=1e-6)
    rows = [*{row["text"]: row for row in tiny.rows(30)}.values()]
    vectors, labels = released.embed([row["text"] for row in rows], as_query=True), np.array([r["label"] for r in rows])
    others = ~np.eye(len(rows), dtype=bool)
    same, similar = ((grid[others]).reshape(len(rows), -1) for grid in (labels[:, None] == labels, vectors @ vectors.T))
    found = released.evaluate(rows)
    assert found["ndcg@10"] == pytest.approx(ndcg_score(same, similar, k=10))
    assert found["recall@100"] == 1


def test_the_textbook_values():
    grades = np.zeros((2, ranking.DEPTH))
    grades[0, [1, 11]] = 2, 1
    found = ranking.by_query(grades, np.array([[2, 1, *[0] * 8], [1, *[0] * 9]]), np.array([2, 1]))
    assert found["ndcg@10"] == pytest.approx([(2 / math.log2(3)) / (2 + 1 / math.log2(3)), 0])
    assert [found[name].tolist() for name in ranking.NAMES[1:]] == [[0.5, 0], [0, 0], [0.5, 0], [1, 0]]
