"""The public data sets, read with no flags, against the counts and scores that their makers give."""

import numpy as np
import pytest

import snugfit
from snugfit import metrics
from snugfit.data import tags
from snugfit.data.formats.readers import read_table
from tests import tiny, tiny_language

COUNTS = [
    ("tweeteval-emotion/train.csv", "classification", 3257, 4),
    ("tweeteval-emotion/validation.csv", "classification", 374, 4),
    ("tweeteval-emotion/test.csv", "classification", 1421, 4),
    ("mrpc/train.tsv", "classification", 3668, {"0": 1194, "1": 2474}),
    ("mrpc/dev.tsv", "classification", 408, {"0": 129, "1": 279}),
    ("mrpc-sample/train.csv", "classification", 6, {"equivalent": 3, "not_equivalent": 3}),
    *((f"stsb/stsb-en-{n}.csv", "regression", rows, 0) for n, rows in [("train", 5749), ("dev", 1500), ("test", 1379)]),
    ("banking77/train.csv", "classification", 10_003, 77),
    ("banking77/test.csv", "classification", 3080, 77),
    *(
        (f"goemotions/{n}.tsv", "multi-label", rows, 28)
        for n, rows in [("train", 10_000), ("dev", 5426), ("test", 5427)]
    ),
    ("squad/train-v1.1-first44.json", "extractive-qa", 11_877, {"unanswerable": 0, "answerable": 11_877}),
    ("squad/dev-v1.1.json", "extractive-qa", 10_570, {"unanswerable": 0, "answerable": 10_570}),
    ("squad/dev-v2.0-slice.json", "extractive-qa", 1494, {"unanswerable": 769, "answerable": 725}),
    *((f"xquad/xquad.{language}.json", "extractive-qa", 1190, 2) for language in ("en", "es", "zh")),
    *(
        (f"dialogsum/dialogsum.{n}.jsonl", "seq2seq", rows, 0)
        for n, rows in [("train", 3000), ("dev", 500), ("test", 500)]
    ),
    ("chat/gsm8k-train.jsonl", "chat", 2000, 0),
    ("chat/gsm8k-test.jsonl", "chat", 1319, 0),
    ("chat/self-instruct-seed-tasks.jsonl", "chat", 175, 0),
    ("chat/toy_chat_fine_tuning.jsonl", "chat", 5, 0),
]


@pytest.mark.parametrize(("name", "task", "rows", "labels"), COUNTS, ids=[name for name, *_ in COUNTS])
def test_rows_and_labels_are_counted_right(shared, name, task, rows, labels):
    found = snugfit.check(shared / name)
    assert (found.task, found.rows, found.labels if isinstance(labels, dict) else len(found.labels)) == (
        task,
        rows,
        labels,
    )
    assert not [one for one in found.findings if one.level == "error" or one.kind in ("moved-span", "merged-rows")]


@pytest.mark.parametrize(
    ("name", "rows", "entities"),
    [("wnut17train.conll", 3394, 1975), ("emerging.dev.conll", 1009, 836), ("emerging.test.annotated", 1287, 1079)],
)
def test_sentences_and_entities_are_counted_right(shared, name, rows, entities):
    found = snugfit.check(shared / "wnut17" / name)
    assert (found.task, found.rows, len(found.labels), sum(found.labels.values())) == ("tagging", rows, 6, entities)


def test_the_entity_scorer_gives_wnuts_published_score(shared):
    truth, found = (
        [tags.entities_in(cells["tags"]) for _, cells in read_table(shared / "wnut17" / name).scan()]
        for name in ("emerging.test.annotated", "reference/uh_ritual-test-predictions.txt")
    )
    types = sorted({kind for row in truth for _, _, kind in row})
    scores = metrics.entities(metrics.count_entities(truth, found, types), types)(np.ones(1287))
    names = ("entity_f1", "entity_precision", "entity_recall")
    assert [round(100 * scores[name], 4) for name in names] == [41.8632, 57.5365, 32.9008]


def test_the_classifiers_scorer_gives_tweetevals_score(shared):
    labels, folder = ["anger", "joy", "optimism", "sadness"], shared / "tweeteval-emotion"
    truth = np.array([labels.index(cells["label"]) for _, cells in read_table(folder / "test.csv").scan()])
    found = np.loadtxt(folder / "reference" / "roberta-retrained-test-predictions.txt", int)
    scores = metrics.classification(truth, found, labels)(np.ones(1421))
    assert [round(100 * scores[name], 4) for name in ("macro_f1", "accuracy")] == [79.8272, 83.3920]


@pytest.mark.parametrize(
    "name", [*(name for name, *_ in COUNTS if "train" in name or "zh" in name), "wnut17/wnut17train.conll"]
)
@pytest.mark.slow
def test_each_data_set_trains_as_it_is(shared, name, train, tmp_path):
    family = {"dialogsum": "t5", "chat": "llama"}.get(name.partition("/")[0])
    settings = (
        {"model": tiny_language.save_model(tmp_path / family, family, max_position_embeddings=1024)} if family else {}
    )
    run = train(shared / name, max_steps=1, sample=24, **settings)
    assert run.task == snugfit.check(shared / name, sample=2).task
    losses, record = tiny.log_of(run.path), tiny.record_of(run.path)
    assert (record["data"]["training"]["rows"], len(losses)) == (min(24, snugfit.check(shared / name).rows), 1)
    metric = record["recipe"]["metric"]
    assert run.metrics["eval"][metric] == pytest.approx(losses[0]["eval"][metric], rel=1e-4, nan_ok=True)
    # An untrained model spreads its chances evenly, so its loss is the logarithm of the number of outputs.
    if run.task in ("classification", "tagging"):
        assert losses[0]["loss"] == pytest.approx(np.log(len(run.labels)), rel=0.35)
    if run.task == "multi-label":  # Its head starts at each label's frequency, and a row has about 1.2 labels.
        share = 1.2 / len(run.labels)
        entropy = -share * np.log(share) - (1 - share) * np.log(1 - share)
        assert losses[0]["loss"] == pytest.approx(entropy, rel=0.35)
