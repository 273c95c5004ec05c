"""Embedding models and rerankers, from a table to a saved model and its uses."""

import json
import shutil

import numpy as np
import pytest
from pyarrow import parquet

import snugfit
from snugfit import FolderError, ModelError, SettingsError
from snugfit.runs.record import unpack_rows
from snugfit.tasks.search.objective import GroupObjective
from tests import tiny
from tests.tasks.test_search_losses import embedder, st
from tests.tasks.test_search_scores import judged_file

TEXTS = ["w1 red", "w2 w3 w4 blue w5", " ".join(["w7"] * 90), "green"]
LISTS = [{"query": r["query"], "pos": [r["positive"]], "neg": [*r.values()][2:]} for r in tiny.searches(24, 9)]
FORMS = {
    "pairs": (tiny.searches(), {"task": "embedding", "hard_negatives": 2, "matryoshka": 8}),
    "lists": (LISTS, {"task": "embedding", "lora": True}),
    "scores": (tiny.scored_pairs(), {"task": "embedding"}),
    "classes": (tiny.rows(), {"task": "embedding"}),
    "reranked pairs": (tiny.searches(12), {"task": "reranking", "batch_size": 4}),
    "reranked lists": (LISTS, {"task": "reranking", "loss": "pointwise", "lora": True}),
    "reranked scores": (tiny.scored_pairs(), {"task": "reranking"}),
}


def stop_at(number):
    return [lambda step: 1 / (step.step - number)]


@pytest.mark.parametrize("form", FORMS)
def test_a_resume_gives_the_same_bits_and_a_split_the_same_losses(train, form):
    rows, settings = FORMS[form]
    settings = settings | {"test": rows[:10], "device": "cpu"}
    whole = train(rows, "whole", **settings)
    with pytest.raises(ZeroDivisionError):
        train(rows, callbacks=stop_at(4), **settings)
    run = train(rows, resume=True, **settings)
    assert tiny.weights_of(run.path) == tiny.weights_of(whole.path)
    assert run.metrics == whole.metrics
    cut = train(rows, "cut", micro_tokens=30, **settings)
    assert tiny.losses_of(cut.path) == pytest.approx(tiny.losses_of(whole.path), rel=2e-3)
    metric = "spearman" if "scores" in form else "ndcg@10"
    assert tiny.record_of(run.path)["recipe"]["metric"] == metric
    assert {f"{metric}_{kind}" for kind in ("low", "baseline", "before")} <= {*run.metrics["eval"]} & {
        *run.metrics["test"]
    }
    assert run.evaluate(rows[:10]).items() <= run.metrics["test"].items()


@pytest.mark.parametrize("form", ["pairs", "scores", "classes"])
def test_an_embedding_model_learns(train, form):
    rows, settings = FORMS[form]
    scores = train(rows, test=rows, epochs=12, eval_size=0, **settings).metrics["test"]
    metric = "spearman" if form == "scores" else "ndcg@10"
    assert scores[metric] > max(0.8, scores[f"{metric}_before"] + 0.1)


def test_a_reranker_learns(train):
    scores = train(LISTS, task="reranking", test=LISTS, epochs=20, eval_size=0).metrics["test"]
    assert scores["recall@1"] == 1 > scores["recall@1_before"] + 0.3


@pytest.mark.parametrize(
    ("family", "own", "settings"),
    [
        ("bert", {"query_prompt": "w1 ", "document_prompt": "w2 ", "lowers": True}, {"lora": True}),
        ("modernbert", {"pooling": "cls", "normalises": False}, {"max_length": 16}),
        ("qwen3", {"pooling": "lasttoken"}, {"query_prompt": "w9 "}),
        ("electra", {}, {}),
        ("roberta", None, {}),
    ],
)
def test_sentence_transformers_gives_the_same_embeddings(train, tmp_path, family, own, settings):
    base = tiny.save_model(tmp_path / "base", family) if own is None else embedder(tmp_path / "base", family, **own)
    run = train(tiny.searches(), model=base, max_steps=2, **settings)
    stock, texts = st.SentenceTransformer(str(run.path / "model"), device="cpu"), [*TEXTS, "RED"]
    assert ("packing" in tiny.record_of(run.path)["speedups"]) == (family != "electra")
    assert run.embed(texts) == pytest.approx(stock.encode_document(texts), abs=1e-5)
    assert run.embed(texts) == pytest.approx(stock.encode(texts), abs=1e-5)
    assert run.embed(texts, as_query=True) == pytest.approx(stock.encode_query(texts), abs=1e-5)
    stock.save(str(tmp_path / "again"))
    assert snugfit.load(tmp_path / "again").embed(texts, as_query=True) == pytest.approx(
        stock.encode_query(texts), abs=1e-5
    )
    if "lora" in settings:
        moved = shutil.copytree(run.path / "adapter", tmp_path / "moved")
        assert snugfit.load(moved).embed(texts) == pytest.approx(run.embed(texts), abs=1e-5)


def test_cross_encoder_gives_the_same_scores(train, tmp_path):
    run = train(LISTS, task="reranking", max_steps=2)
    expected = st.CrossEncoder(str(run.path / "model"), device="cpu").rank("w1 red", TEXTS)
    released = shutil.copytree(run.path / "model", tmp_path / "released", ignore=lambda *_: ["snugfit.json"])
    for model in (run, snugfit.load(released)):
        found = model.rank("w1 red", TEXTS)
        assert [one["index"] for one in found] == [one["corpus_id"] for one in expected]
        assert [one["score"] for one in found] == pytest.approx([one["score"] for one in expected], abs=1e-5)
    assert snugfit.load(released).task == "regression"
    assert snugfit.load(released).evaluate(LISTS)["ndcg@10"] == run.evaluate(LISTS)["ndcg@10"]
    assert run.predict([("w1 red", found[0]["text"])])[0]["score"] == pytest.approx(found[0]["score"], abs=1e-6)


def test_e5_takes_the_prompts_of_its_card(train, tmp_path):
    run = train(tiny.searches(), model=tiny.save_model(tmp_path / "e5-small-v2"), max_steps=1)
    stored = json.loads((run.path / "model/config_sentence_transformers.json").read_text())
    assert stored["prompts"] == {"query": "query: ", "document": "passage: "}


def test_mined_negatives_are_the_nearest_under_the_margin_and_outlast_their_file(train, tmp_path, monkeypatch):
    rows, base, taken = tiny.searches(), embedder(tmp_path / "base"), []
    forward = GroupObjective.loss
    monkeypatch.setattr(GroupObjective, "loss", lambda self, *a: taken.append(self.members.copy()) or forward(self, *a))
    settings = {"model": base, "hard_negatives": 3, "eval_size": 0, "device": "cpu"}
    whole, start = train(rows, "whole", **settings), snugfit.load(base)
    similar = start.embed([row["query"] for row in rows]) @ start.embed([row["positive"] for row in rows]).T
    allowed = np.where(similar <= 0.95 * similar.diagonal()[:, None], similar, -np.inf)
    expected = np.where(np.isfinite(-np.sort(-allowed)[:, :3]), len(rows) + (-allowed).argsort(1)[:, :3], -1)
    assert (expected >= 0).mean() > 0.3
    assert taken[-1][:, 2:].tolist() == expected.tolist()
    with pytest.raises(ZeroDivisionError):
        train(rows, callbacks=stop_at(4), **settings)
    (tmp_path / "run/checkpoints/precomputed.npz").write_bytes(b"PK cut short")
    assert tiny.weights_of(train(rows, resume=True, **settings).path) == tiny.weights_of(whole.path)


@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_a_resume_may_drop_a_test_file_with_words_of_its_own(train, task):
    rows, settings = tiny.searches(30), {"task": task, "max_steps": 3, "device": "cpu"}
    whole = train(rows[:12], "whole", test=rows[20:], speedups=False, **settings)
    with pytest.raises(ZeroDivisionError):
        train(rows[:12], test=rows[20:], callbacks=stop_at(2), **settings)
    run = train(rows[:12], resume=True, **settings)
    record, expected = tiny.record_of(run.path), tiny.record_of(whole.path)["before"]
    assert "row slicing" in record["speedups"]
    assert record["before"] == {split: pytest.approx(scores, rel=1e-4) for split, scores in expected.items()}
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(whole.path), rel=1e-3)


def test_folds_give_each_query_the_score_of_its_positive(model, tmp_path):
    done = snugfit.sweep(LISTS[:8], model=model, folds=2, max_steps=1, out=tmp_path / "sweep", device="cpu")
    found = [json.loads(line) for line in (tmp_path / "sweep/out-of-fold.jsonl").read_text().splitlines()]
    assert [row["input"]["pos"] for row in found] == [row["pos"][0] for row in LISTS[:8]]
    assert all(-1 <= row["score"] <= 1 for row in found)
    assert done.summary["eval"]["ndcg@10"]["runs"] == 2


def test_every_given_negative_is_used_in_time(train, monkeypatch):
    taken, loss = set(), GroupObjective.loss
    monkeypatch.setattr(GroupObjective, "loss", lambda self, *a: taken.update(self.members[0]) or loss(self, *a))
    train(LISTS[:4], eval_size=0, epochs=8)
    assert len(taken) == 2 + 9


def test_a_split_keeps_a_query_on_one_side_and_the_report_shows_the_changes(train):
    rows = [row | {"query": f"w{n % 20} red"} for n, row in enumerate(tiny.searches(60))]
    rows[0]["query"] = rows[20]["query"] = rows[40]["query"] = "<b>w0</b>"
    run = train(rows, test=[*rows, *tiny.searches(8, seed=5)], epochs=6, eval_size=0.2, matryoshka=8)
    held = unpack_rows(tiny.record_of(run.path)["held_out"])
    assert len(held) == 3 * len({n % 20 for n in held}) == 12
    scores, page = run.metrics["test"], (run.path / "report.html").read_text()
    assert (scores["slice/documents=seen/rows"], scores["slice/documents=unseen/rows"]) == (16, 12)
    assert scores["slice/documents=seen/ndcg@10"] > scores["slice/documents=seen/ndcg@10_before"]
    assert scores["slice/dimensions=8/ndcg@10"] != scores["ndcg@10"]
    for words in ("Queries that gained and lost most", "BM25", "Before training it was", "documents=unseen"):
        assert words in page
    assert "<b>w0" not in page


def test_a_large_corpus_is_searched_in_part_during_training_and_whole_at_the_end(train, tmp_path):
    queries, corpus, grades = judged_file(path := tmp_path / "judged.json")
    run = train(path, max_steps=2, eval_size=0.2)
    held = unpack_rows(tiny.record_of(run.path)["held_out"])
    found = (-run.embed([queries[n] for n in held]) @ run.embed(corpus).T).argsort(1)[:, :100]
    recall = ((np.take_along_axis(grades[held], found, 1) > 0).sum(1) / (grades[held] > 0).sum(1)).mean()
    assert run.metrics["eval"]["recall@100"] == pytest.approx(recall)
    assert recall < tiny.log_of(run.path)[-1]["eval"]["recall@100"] == 1
    whole = json.loads(path.read_text())
    path.write_text(json.dumps(whole | {"corpus": whole["corpus"] | {"new": "w1 w1"}}))
    with pytest.raises(FolderError, match="another corpus"):
        train(path, max_steps=3, resume=True)


def test_embeddings_go_to_npy_and_parquet(train, cli, tmp_path):
    run = train(tiny.searches(), max_steps=1, query_prompt="w1 ")
    tiny.write_lines(
        tmp_path / "corpus.jsonl", [{"_id": n, "title": "w9", "text": text} for n, text in enumerate(TEXTS)]
    )
    for _ in range(2):
        assert cli("predict", run.path, "corpus.jsonl", "--out", "a.npy", "--as-query", "--dimensions", 8)[0] == 0
        assert cli("predict", run.path, "corpus.jsonl", "--out", "a.parquet")[0] == 0
    titled = [f"w9 {text}" for text in TEXTS]
    assert np.load("a.npy", "r") == pytest.approx(run.embed(titled, as_query=True, dimensions=8), abs=1e-6)
    assert np.linalg.norm(np.load("a.npy"), axis=1) == pytest.approx(1)
    table = parquet.read_table("a.parquet").to_pydict()
    assert table["text"] == TEXTS
    assert np.array(table["predicted_embedding"]) == pytest.approx(run.embed(titled), abs=1e-6)
    np.save("mine.npy", np.ones((2, 32), np.float32))
    assert "not replaced" in cli("predict", run.path, "corpus.jsonl", "--out", "mine.npy")[2]
    assert run.embed([]).shape == (0, 32)


def test_other_tasks_go_to_parquet_and_give_no_embeddings(train, cli, data):
    run = train(max_steps=1)
    assert cli("predict", run.path, data, "--out", "a.parquet")[0] == 0
    assert parquet.read_table("a.parquet")["predicted_score"].to_pylist() == [one["score"] for one in run.predict(data)]
    assert "only embeddings" in cli("predict", run.path, data, "--out", "a.npy")[2]
    for use in (lambda: run.embed("w1"), lambda: run.rank("w1", ["w2"])):
        with pytest.raises(SettingsError, match="classification model"):
            use()


@pytest.mark.slow
@pytest.mark.parametrize(("task", "int8"), [("embedding", False), ("embedding", True), ("reranking", False)])
def test_an_export_ranks_as_its_run_does(train, tmp_path, task, int8):
    own = {"query_prompt": "w1 "} if task == "embedding" else {}
    run = train(LISTS, task=task, test=LISTS[:8], **own)
    made = snugfit.export(run, tmp_path / "export", int8=int8)
    assert made.agreement == 1
    found, expected = ({one["index"]: one["score"] for one in m.rank("w2", TEXTS)} for m in (snugfit.load(made), run))
    assert found == pytest.approx(expected, abs=0.03 if int8 else 1e-5)


def test_check_and_plan_take_a_model(model):
    found = snugfit.check(tiny.searches(), model=model, max_length=8)
    assert found.example.count("[CLS]") == 2
    assert 0 < found.truncated <= 1
    small, large = (snugfit.plan(LISTS, model=model, device="cpu", estimate=True, batch_size=n) for n in (4, 24))
    assert large.steps < small.steps


@pytest.mark.parametrize(
    ("rows", "settings", "said"),
    [
        (tiny.searches(), {"matryoshka": 64}, "has 32 dimensions"),
        (tiny.searches(), {"batch_size": 1}, "Raise --batch-size"),
        (tiny.searches(), {"fixed_shapes": True}, "fixed shapes"),
        (tiny.searches(), {"task": "reranking", "loss": "focal"}, "listwise or pointwise"),
        (tiny.searches(), {"task": "reranking", "hard_negatives": 0}, "needs negatives"),
        (tiny.searches(), {"eval": tiny.scored_pairs()}, "form of the training data"),
        (tiny.scored_pairs(), {"task": "embedding", "hard_negatives": 2}, "not labels"),
        ([row | {"score": 1} for row in tiny.scored_pairs()], {"task": "embedding"}, "Every training pair"),
        (tiny.rows(), {"matryoshka": 8}, "needs the embedding task"),
    ],
)
def test_what_cannot_work_is_refused_before_training(train, tmp_path, rows, settings, said):
    with pytest.raises(snugfit.UserError, match=said):
        train(rows, **settings)
    assert not (tmp_path / "run").exists()


def test_a_module_that_would_change_the_embeddings_is_refused(train, tmp_path):
    modules = tmp_path / "base/modules.json"
    base, dense = embedder(tmp_path / "base"), {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    modules.write_text(json.dumps([*json.loads(modules.read_text()), dense]))
    with pytest.raises(ModelError, match="module 'Dense'"):
        train(tiny.searches(), model=base)
