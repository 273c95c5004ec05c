"""`--keep all`, and the out-of-scope score."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import snugfit
from snugfit.tasks.labels.scope import Scope
from snugfit.tasks.labels.windows import in_windows
from tests import tiny, tiny_language

FILLER = [word for word in tiny.rows(1)[0]["text"].split() if word not in tiny.COLOURS][:2]


def documents(count, seed=0):
    """The colour is in the middle, where no truncation keeps it."""
    generator = random.Random(seed)
    sides = ([" ".join(generator.choices(FILLER, k=generator.randint(9, 14))) for _ in "ab"] for _ in range(count))
    return [
        {"text": f"{before} {colour} {after}", "label": colour}
        for (before, after), colour in zip(sides, tiny.COLOURS * count, strict=False)
    ]


def test_windows_hold_every_token_once_between_the_special_ones(model):
    tokenizer, texts = AutoTokenizer.from_pretrained(model), [(documents(1)[0]["text"],), ("red",), ("",)]
    tokens, owners = in_windows(tokenizer, texts, 8)
    assert tokens.lengths.max() <= 8
    for row, (text,) in enumerate(texts):
        first, *inner, last = tokenizer(text)["input_ids"]
        own = [window.tolist() for window, owner in zip(tokens.rows(), owners, strict=True) if owner == row]
        assert [token for window in own for token in window[1:-1]] == inner
        assert {(window[0], window[-1]) for window in own} == {(first, last)}
        assert len(own) == max(1, -(-len(inner) // 6))


def test_all_windows_find_what_truncation_loses(train, model):
    given = {"max_length": 10, "test": documents(30, seed=1), "epochs": 15, "batch_size": 16}
    assert train(documents(90), "cut", keep="head-tail", **given).metrics["test"]["accuracy"] < 0.6
    run = train(documents(90), keep="all", eval=given["test"], **given)
    assert run.metrics["test"]["accuracy"] > 0.9
    assert run.metrics["eval"]["accuracy"] == run.metrics["test"]["accuracy"]
    stock = AutoModelForSequenceClassification.from_pretrained(run.path / "model")
    windows = in_windows(AutoTokenizer.from_pretrained(model), [(text := given["test"][0]["text"],)], 10)[0].rows()
    logits = torch.cat([stock(torch.tensor(window[None]).long()).logits for window in windows])
    assert list(run.predict(text)["probabilities"].values()) == pytest.approx(
        logits.mean(0).softmax(0).tolist(), abs=1e-5
    )


def test_windows_are_refused_where_they_cannot_work(train, tmp_path):
    with pytest.raises(snugfit.SettingsError, match="one text column"):
        train([row | {"other": row["text"]} for row in tiny.rows()], text=["text", "other"], keep="all")
    with pytest.raises(snugfit.SettingsError, match="needs a task with labels"):
        train(tiny_language.pairs(), model=tiny_language.save_model(tmp_path / "t5", "t5"), keep="all")


def test_the_distance_is_mahalanobis_to_the_nearest_class():
    generator = np.random.default_rng(0)
    targets = generator.integers(3, size=500)
    points = generator.normal(size=(500, 4)) @ generator.normal(size=(4, 4)) + 5 * np.eye(4)[targets]
    scope = Scope.of([(points[:200], targets[:200]), (points[200:], targets[200:])], classes=4)
    means = np.stack([points[targets == target].mean(0) for target in range(3)])
    spread = np.cov((points - means[targets]).T, bias=True)
    inverse, gaps = np.linalg.inv(spread + 0.01 * np.trace(spread) / 4 * np.eye(4)), points[:, None] - means
    expected = np.sqrt(np.einsum("nci,ij,ncj->nc", gaps, inverse, gaps).min(1))
    assert scope.distances(points) == pytest.approx(expected, rel=1e-4, abs=1e-3)
    assert scope.beside(expected).scores(points) == pytest.approx(expected.argsort().argsort() / 499, abs=0.006)


@pytest.mark.parametrize("more", [{}, {"keep": "all", "max_length": 8, "lora": True}])
def test_a_text_with_no_colour_is_out_of_scope(train, more):
    run = train(tiny.rows(150), out_of_scope=True, epochs=10, **more | ({"lr": 1e-2} if more else {}))
    usual = [row["text"] for row in tiny.rows(60, seed=5)]
    others = [" ".join(word for word in text.split() if word not in tiny.COLOURS) for text in usual]
    inside, outside = (np.array([one["out_of_scope"] for one in run.predict(texts)]) for texts in (usual, others))
    assert 0.3 < inside.mean() < 0.7
    assert (outside[:, None] > inside).mean() > 0.8
    served = run._predictor.schema.spec.response(run.predict(others[0]), run._predictor.schema, 1)
    assert served[0]["out_of_scope"] == pytest.approx(outside[0], abs=0.01)
    (run.path / "model" / "scope.npz").write_bytes(b"")
    with pytest.raises(snugfit.ModelError, match=r"scope\.npz is missing or damaged"):
        snugfit.load(run.path)


def test_a_stock_decoder_gives_the_embedding_that_the_packed_one_does(train, tmp_path):
    given = {"model": tiny.save_model(tmp_path / "base", "qwen3"), "out_of_scope": True, "max_steps": 1, "lr": 1e-30}
    ways = {"packed": {}, "padded": {"speedups": False}, "fixed": {"fixed_shapes": True}}
    first, *others = (Scope.read(train(out=name, **given, **way).path / "model") for name, way in ways.items())
    for other in others:
        assert other.usual == pytest.approx(first.usual, rel=1e-3)
