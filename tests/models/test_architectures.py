"""Architectures with no tuned path train, or are refused before their first step."""

import pytest
import torch

from snugfit.data.store.tokens import Tokens
from snugfit.generation.steps import DecoderSteps
from snugfit.models import positions
from snugfit.models.source import Head
from tests import tiny_architectures
from tests.models.architectures import refusal_of


@pytest.mark.parametrize(
    ("kind", "head", "lora"),
    [
        ("xlnet", Head.LABELS, False),
        ("longformer", Head.LABELS, False),
        ("longformer", Head.TAGS, True),
        ("mamba", Head.CAUSAL, True),
        ("mamba2", Head.CAUSAL, True),
        ("xlnet", Head.TAGS, False),
        ("big_bird", Head.ANSWERS, True),
        ("phimoe", Head.CAUSAL, True),
        ("gemma4_text", Head.CAUSAL, False),
        ("t5gemma", Head.SEQ2SEQ, True),
        ("switch_transformers", Head.SEQ2SEQ, False),
        ("led", Head.SEQ2SEQ, False),
        ("albert", Head.MASKED, True),
        ("mpnet", Head.ANSWERS, False),
    ],
)
def test_it_trains_a_step_on_rows_over_its_limit(tmp_path, kind, head, lora):
    if kind not in tiny_architectures.LISTED[head]:
        pytest.skip(f"This version of transformers has no {kind}.")
    model = tiny_architectures.save_model(tmp_path / kind, head, kind)
    assert refusal_of(model, head, tmp_path / "run", lora=lora) is None


@pytest.mark.parametrize(("kind", "limit"), [("xlnet", None), ("longformer", 62), ("roberta", 62), ("bert", 64)])
def test_the_limit_allows_for_an_offset_and_for_none(kind, limit):
    assert positions.limit(tiny_architectures.config(kind)) == limit


def test_an_encoder_is_refused_as_a_decoder(tmp_path):
    model = tiny_architectures.save_model(tmp_path / "xlnet", Head.CAUSAL, "xlnet")
    assert "xlnet" in str(refusal_of(model, Head.CAUSAL, tmp_path / "run"))


@pytest.mark.parametrize("kind", ["rwkv", "openai-gpt"])
@torch.no_grad()
def test_a_model_with_no_cache_writes_from_each_whole_row(tmp_path, kind):
    model = Head.CAUSAL.loader.from_pretrained(tiny_architectures.save_model(tmp_path / kind, Head.CAUSAL, kind)).eval()
    steps = DecoderSteps(model, Tokens.of([[5, 6, 7, 8], [9]]), torch.device("cpu"))
    steps.advance(torch.tensor([1, 0, 1]), torch.tensor([10, 11, 12]))
    rows = [[9, 10], [5, 6, 7, 8, 11], [9, 12]]
    torch.testing.assert_close(steps.logits, torch.cat([model(torch.tensor([row])).logits[:, -1] for row in rows]))
