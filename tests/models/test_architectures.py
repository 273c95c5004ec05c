"""Architectures with no tuned path train, or are refused before their first step."""

import pytest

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
        ("led", Head.SEQ2SEQ, False),
        ("albert", Head.MASKED, True),
        ("mpnet", Head.ANSWERS, False),
    ],
)
def test_it_trains_a_step_on_rows_over_its_limit(tmp_path, kind, head, lora):
    model = tiny_architectures.save_model(tmp_path / kind, head, kind)
    assert refusal_of(model, head, tmp_path / "run", lora=lora) is None


@pytest.mark.parametrize(("kind", "limit"), [("xlnet", None), ("longformer", 62), ("roberta", 62), ("bert", 64)])
def test_the_limit_allows_for_an_offset_and_for_none(kind, limit):
    assert positions.limit(tiny_architectures.config(kind)) == limit


def test_an_encoder_is_refused_as_a_decoder(tmp_path):
    model = tiny_architectures.save_model(tmp_path / "xlnet", Head.CAUSAL, "xlnet")
    assert "xlnet" in str(refusal_of(model, Head.CAUSAL, tmp_path / "run"))
