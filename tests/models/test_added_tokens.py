"""Tokens that the tokenizer has and the embedding lacks."""

import pytest
import torch
import transformers

from tests import tiny, tiny_language


def with_added(folder, family):
    base = tiny_language.save_model(folder, family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["white", "weiss"])
    tokenizer.save_pretrained(base)
    return base, len(tokenizer)


def embedding(folder, family):
    return tiny_language.head_of(family).loader.from_pretrained(folder).get_input_embeddings().weight.detach()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "flan-t5", "bert"])
def test_they_get_rows_that_are_trained(train, tmp_path, family, lora):
    base, size = with_added(tmp_path / "base", family)
    rows, settings = tiny_language.rows_for(family)
    settings |= {"model": base, "lora": lora, "max_steps": 3, "precision": "fp32", "weight_decay": 0}
    train(rows, out="still", **settings | {"lr": 1e-9})
    train(rows, **settings)
    old, start, end = (embedding(folder, family) for folder in (base, tmp_path / "still/model", tmp_path / "run/model"))
    assert len(end) == size == len(old) + 2
    assert ((end - start)[-2:].norm(dim=1) > 1e-3).all()
    assert torch.equal(end[:-2], old) == lora
    if lora:
        train(rows, out="next", **settings | {"model": str(tmp_path / "run/adapter"), "lr": 1e-9})
        torch.testing.assert_close(embedding(tmp_path / "next/model", family), end)


@pytest.mark.parametrize("family", ["llama", "gpt2", "flan-t5"])
def test_with_lora_the_speed_ups_change_no_loss_or_gradient(train, tmp_path, family):
    base, _ = with_added(tmp_path / "base", family)
    for out, settings in (("tuned", {}), ("stock", {"speedups": False})):
        train(tiny_language.pairs(), out=out, model=base, lora=True, max_steps=3, precision="fp32", **settings)
    for tuned, stock in zip(tiny.log_of(tmp_path / "tuned"), tiny.log_of(tmp_path / "stock"), strict=True):
        assert (tuned["loss"], tuned["grad_norm"]) == pytest.approx((stock["loss"], stock["grad_norm"]), rel=1e-4)
