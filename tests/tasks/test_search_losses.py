"""A step of an embedding model or a reranker, against sentence-transformers' own loss and gradient."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from snugfit.models.sentence_model import SentenceModel
from tests import tiny

st = pytest.importorskip("sentence_transformers")
from sentence_transformers.cross_encoder import losses as pair_losses  # noqa: E402
from sentence_transformers.sentence_transformer import losses  # noqa: E402

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ONE_STEP = {"optimizer": "sgd", "lr": 1.0, "max_steps": 1, "warmup": 0, "clip_norm": 0, "weight_decay": 0}
ONE_STEP |= {"eval_size": 0, "batch_size": 64, "precision": "fp32", "quiet": True}


def embedder(folder, family="bert", **settings):
    tiny.save_model(folder, family, **NO_DROPOUT if family in ("bert", "mpnet") else {})
    SentenceModel(**{"max_length": 32} | settings).write(folder, 32)
    return str(folder)


def assert_same_step(run, base, loss, stock):
    """With SGD at a rate of 1, the update is the gradient."""
    loss.backward()
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (base, run.path / "model"))
    found = torch.cat([(before[name] - after[name]).flatten() for name, _ in stock.named_parameters()])
    assert tiny.losses_of(run.path) == pytest.approx([loss.item()], rel=1e-5)
    assert tiny.distance(found, tiny.gradient(stock)) < 2e-4


def features(model, rows, columns, prompts=("", "", "", "")):
    return [
        model.preprocess([prompt + row[name] for row in rows]) for name, prompt in zip(columns, prompts, strict=False)
    ]


@pytest.mark.parametrize(
    ("family", "own", "negatives", "settings"),
    [
        ("bert", {}, 0, {}),
        ("bert", {"pooling": "cls", "normalises": False}, 2, {"micro_tokens": 60}),
        ("mpnet", {"query_prompt": "w1 ", "document_prompt": "w2 w3 "}, 1, {"matryoshka": "16,8", "recompute": True}),
        ("bert", {"pooling": "lasttoken"}, 1, {"speedups": False, "micro_tokens": 100}),
    ],
)
def test_in_batch_negatives(train, tmp_path, family, own, negatives, settings):
    base, rows = embedder(tmp_path / "base", family, **own), tiny.searches(12, negatives)
    run, model = train(rows, model=base, **ONE_STEP, **settings), st.SentenceTransformer(base, device="cpu")
    loss = losses.MultipleNegativesRankingLoss(model)
    loss = losses.MatryoshkaLoss(model, loss, [32, 16, 8]) if "matryoshka" in settings else loss
    prompts = [own.get("query_prompt", ""), *[own.get("document_prompt", "")] * 3]
    assert_same_step(run, base, loss(features(model, rows, rows[0], prompts), None), model[0].auto_model)


@pytest.mark.parametrize("settings", [{}, {"micro_tokens": 40, "matryoshka": 8}])
def test_cosent(train, tmp_path, settings):
    base, rows = embedder(tmp_path / "base"), tiny.scored_pairs(12)
    run = train(rows, task="embedding", model=base, **ONE_STEP, **settings)
    loss = losses.CoSENTLoss(model := st.SentenceTransformer(base, device="cpu"))
    loss = losses.MatryoshkaLoss(model, loss, [32, 8]) if settings else loss
    found = loss(features(model, rows, ["sentence1", "sentence2"]), torch.tensor([row["score"] for row in rows]))
    assert_same_step(run, base, found, model[0].auto_model)


def test_known_positives_and_duplicates_are_no_negatives(train, tmp_path):
    a, b, c, d, e = ("w1 w2", "w3 red", "w4 w5 blue", "w6 green", "w7 w8")
    rows = [(a, b, e), (a, c, e), (d, b, a), (e, d, "")]
    negatives = [[d, e], [d, e], [c, e, a], [b, c, a]]
    base, table = (
        embedder(tmp_path / "base"),
        [dict(zip(("anchor", "positive", "negative"), row, strict=True)) for row in rows],
    )
    model, expected = st.SentenceTransformer(base, device="cpu"), []
    for (query, positive, _), others in zip(rows, negatives, strict=True):
        vectors = model.encode([query, positive, *others], convert_to_tensor=True)
        expected.append(-float((20 * vectors[1:] @ vectors[0]).log_softmax(0)[0]))
    assert tiny.losses_of(train(table, model=base, **ONE_STEP).path) == pytest.approx([np.mean(expected)], rel=1e-4)


@pytest.mark.parametrize("loss", ["listwise", "pointwise"])
def test_a_reranker(train, tmp_path, loss):
    base, rows = tmp_path / "base", tiny.searches(6, negatives=2)
    torch.manual_seed(0)
    tiny.AutoModelForSequenceClassification.from_config(
        tiny.config("bert", num_labels=1, **NO_DROPOUT)
    ).save_pretrained(base)
    tiny.tokenizer(segments=True).save_pretrained(base)
    rows[0]["negative_1"] = ""
    run = train(rows, model=base, loss=loss, micro_tokens=80, **ONE_STEP)
    assert run.task == "reranking"
    model, queries = st.CrossEncoder(str(base), device="cpu"), [row["query"] for row in rows]
    lists = [[*filter(None, [*row.values()][1:])] for row in rows]
    labels = [torch.eye(len(own))[0] for own in lists]
    if loss == "listwise":  # ListNet takes the softmax of its labels.
        found = pair_losses.ListNetLoss(model)([queries, lists], [100 * own for own in labels])
    else:
        pairs = [(query, text) for query, own in zip(queries, lists, strict=True) for text in own]
        found = pair_losses.BinaryCrossEntropyLoss(model)([*map(list, zip(*pairs, strict=True))], torch.cat(labels))
    assert_same_step(run, base, found, model.model)
