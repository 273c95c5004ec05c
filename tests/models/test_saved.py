"""What an export reads without transformers is what transformers reads."""

import pytest
from transformers import AutoConfig, AutoTokenizer

from snugfit.data.store.literals import TokenRules
from snugfit.data.store.tokens import tokenize
from snugfit.models.saved_config import KNOWN, SavedConfig
from snugfit.models.saved_source import SavedSource
from snugfit.models.saved_tokenizer import SavedTokenizer
from snugfit.models.shape import Shape
from snugfit.models.source import Head, ModelSource
from tests import tiny, tiny_language

TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson }}{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}{% endif %}"
    "{% generation %}{{ m.reasoning_content }}{{ m.content }}{% endgeneration %}{% endfor %}{{ add_generation_prompt }}"
)


@pytest.mark.parametrize("kind", KNOWN)
def test_a_config(kind, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    sources = (
        ModelSource("", AutoConfig.from_pretrained(tmp_path), None),
        SavedSource("", SavedConfig.read(tmp_path), None),
    )
    stock, own = (
        (
            one.outline,
            one.positions,
            one.config.id2label,
            Shape.of_config(one.config, Head.CAUSAL, one.config.hidden_size),
        )
        for one in sources
    )
    assert own == stock


def both(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder), SavedTokenizer.read(folder)


@pytest.mark.parametrize("keep", ["head", "tail", "head-tail"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_tokens(keep, side, tmp_path):
    tokenizer = tiny.tokenizer(segments=True)
    tokenizer.init_kwargs["truncation_side"] = tokenizer.truncation_side = side
    rows = [("", "red"), ("w1 [SEP] w2", "blue"), ("w1 w2 w3 w4 " * 4, "red w5 w6 " * 3)]
    found = []
    for one in both(tokenizer, tmp_path):
        tokens, cut = tokenize(one, TokenRules().literals(one).escape_rows(rows), 12, keep)
        found.append((tokens.ids.tolist(), tokens.types.tolist(), cut, one.decode(tokens.ids.tolist())))
    assert found[0] == found[1]


def test_a_chat_template(tmp_path):
    turns = [{"role": "system", "content": "a"}, {"role": "assistant", "content": "b", "reasoning_content": "c"}]
    options = {"tools": [{"name": "<é>"}], "tokenize": False, "add_generation_prompt": True}
    stock, own = both(tiny_language.tokenizer("<s> $A </s>", TEMPLATE), tmp_path)
    assert own.apply_chat_template(turns, **options) == stock.apply_chat_template(turns, **options)
    for name in ("all_special_ids", "eos_token_id", "mask_token", "sep_token_id"):
        assert getattr(own, name) == getattr(stock, name)
