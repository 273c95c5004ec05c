"""The general padding-free route and shared prefixes against the stock model: the same loss and the same gradient."""

import numpy as np
import pytest
import torch

import snugfit
from snugfit.batching import Cost, cut
from snugfit.data.store.sequences import NO_TARGET, Sequences, probe_of
from snugfit.data.store.tokens import Tokens
from snugfit.kernels.cpu import cpu_kernels
from snugfit.models.source import Head
from snugfit.speedups import prefixes
from snugfit.speedups.compiled import Compiled
from snugfit.speedups.families import family_of
from snugfit.speedups.fused import Fused
from snugfit.speedups.logits import LogitRule
from snugfit.speedups.networks import Packed, Padded
from snugfit.speedups.tuning import Target, choose_vocabulary
from snugfit.speedups.vocabulary import Vocabulary
from tests import tiny, tiny_architectures, tiny_language
from tests.speedups import test_speedups
from tests.speedups.test_language_parity import each_row_alone, rows_for, step, with_lora
from tests.speedups.test_speedups import LENGTHS, SPLITS, WHOLE, assert_same

CPU = torch.device("cpu")
# Windows are shorter than the rows, and caps low enough to matter.
DECODERS = {
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.05, "final_logit_softcapping": 0.7},
    "gemma3_text": {"sliding_window": 5, "num_key_value_heads": 1},
    "phi": {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attention_dropout": 0.1},
    "phi3": {"sliding_window": 5},
    "olmo2": {},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4, "embedding_multiplier": 2.0},
    "cohere2": {"sliding_window": 5},
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen3_moe": {},
    "mixtral": {"sliding_window": 5},
    "gpt_oss": {"sliding_window": 5},
    "deepseek_v3": {"v_head_dim": 8},
    "opt": {},
}


def decoder(kind, head=Head.CAUSAL, **changes):
    if kind in tiny.DECODERS:
        return tiny_language.model(kind, **changes)
    torch.manual_seed(0)
    config = tiny_architectures.config(kind, initializer_range=0.1, **DECODERS.get(kind, {}) | changes)
    return head.loader.from_config(config)


def ways(model, device, shares=False):
    family, where = family_of(model, Head.CAUSAL), torch.device(device)
    networks = [way(family, where, shares=shares) for way in (Packed, Fused)]
    if device == "cpu" and (kernels := cpu_kernels(256, "fp32")):
        networks.append(Compiled(family, where, kernels=kernels, shares=shares))
    return [Vocabulary(model, network, chunked=True, rule=LogitRule.of(model, where)) for network in networks]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", DECODERS)
def test_it_gives_the_loss_and_gradient_of_each_row_alone(kind, lora, device):
    model, rows = decoder(kind), rows_for("llama")
    model = (with_lora(model, Head.CAUSAL) if lora else model).to(device).eval()
    expected, before = each_row_alone(model, rows, 0.0, device), model.config._attn_implementation
    for way in ways(model, device):
        assert_same(step(way, rows, SPLITS[0]), expected)
    assert model.config._attn_implementation == before


@pytest.mark.parametrize("kind", ["phi", "gemma2"])
def test_dropout_is_the_stock_models_under_any_split(kind, device):
    model, rows = decoder(kind, attention_dropout=0.1).to(device), rows_for("llama")
    others, stock = ways(model.eval(), device), Vocabulary(model, Padded(model, torch.device(device)), chunked=False)
    without_dropout = step(stock, rows, WHOLE)
    model.train()
    expected = step(stock, rows, WHOLE)
    assert tiny.distance(expected[1], without_dropout[1]) > 0.05
    for way in others:
        assert not way.network.family.shares_prefixes
        for parts, recompute in zip(SPLITS, (True, False, False), strict=True):
            assert_same(step(way, rows, parts, recompute=recompute), expected)


def test_a_classifier_has_the_stock_gradient():
    model = decoder("gemma3_text", Head.LABELS, num_labels=3).train()
    expected = test_speedups.step(model, Padded(model, CPU), WHOLE)
    assert_same(test_speedups.step(model, Packed(family_of(model), CPU), SPLITS[0]), expected)


@pytest.mark.parametrize(
    "kind", ["mamba", "jamba", "lfm2_moe", "qwen3_next", "recurrent_gemma", "llama4_text", "bloom"]
)
def test_other_kinds_of_layer_stay_padded(kind):
    with torch.device("meta"):
        assert family_of(Head.CAUSAL.loader.from_config(tiny_architectures.config(kind)), Head.CAUSAL) is None


def test_a_model_that_mixes_tokens_outside_attention_fails_the_comparison():
    model, tokens = decoder("olmo2"), tiny.tokens([16, 7])
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    way = choose_vocabulary(model, Head.CAUSAL, probe_of(Sequences(tokens, tokens)), Target(CPU), True, training=True)
    assert isinstance(way.network, Padded)


def rows_with_prefixes():
    """Prefixes within prefixes, two equal rows, one that is the start of another, and targets in shared tokens."""
    base = tiny.tokens([40]).ids
    shared = zip([12, 20, 0, 20, 7, 12, 20], [15, 31, 4, 31, 7, 13, 22], [50, 51, 52, 51, 0, 53, 54], strict=True)
    inputs = Tokens.of([[*base[:common], *range(own, own + length - common)] for common, length, own in shared])
    assert len(inputs.lengths) == len(LENGTHS)
    return Sequences(inputs, inputs).with_ids(inputs.ids, np.where(inputs.positions % 3, inputs.ids[::-1], NO_TARGET))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "gemma2", "qwen3_moe"])
def test_a_shared_prefix_is_computed_once_and_changes_no_gradient(kind, device):
    rates = ["attn_pdrop", "embd_pdrop", "resid_pdrop"] if kind == "gpt2" else ["attention_dropout"]
    model, rows, read = decoder(kind, **dict.fromkeys(rates, 0.0)).to(device), rows_with_prefixes(), []
    expected, others = each_row_alone(model.eval(), rows, 0.0, device), ways(model, device, shares=True)
    model.train().get_input_embeddings().register_forward_hook(lambda module, given, out: read.append(len(out)))
    starts = {row[:end].tobytes() for row in rows.inputs.rows() for end in range(1, len(row) + 1)}
    for way in others:
        read.clear()
        assert_same(step(way, rows, WHOLE), expected)
        assert read == [len(starts) + 1]  # The second of two equal rows computes its last token again.
        assert_same(step(way, rows, SPLITS[0], recompute=True), expected)


def test_rows_with_a_long_prefix_share_a_micro_batch():
    tokens = Tokens.of([[*range(100), *[row] * 10] for row in range(8)])
    assert prefixes.common_to_all(tokens, np.arange(8)) == 100
    assert [len(part) for part in cut(tokens.lengths[:, None], Cost(shared=90), 200)] == [5, 3]


@pytest.mark.parametrize("kind", ["gemma2", "olmoe"])
def test_a_run_with_a_system_prompt_equals_the_stock_models(tmp_path, train, kind):
    changes = DECODERS.get(kind, {"output_router_logits": True}) | {"max_position_embeddings": 256}
    model = tiny_architectures.save_model(tmp_path / kind, Head.CAUSAL, kind, **changes)
    system = {"role": "system", "content": "Translate each colour into German, and say nothing else at all."}
    turns = ([("user", row["prompt"]), ("assistant", row["completion"])] for row in tiny_language.pairs(16))
    rows = [{"messages": [system, *({"role": role, "content": text} for role, text in own)]} for own in turns]
    fast, stock = (train(rows, f"{on}", model=model, speedups=on, epochs=1, eval_size=0) for on in (True, False))
    assert {"packing", "chunked loss", "shared prefixes"} <= set(tiny.record_of(fast.path)["speedups"])
    assert tiny.losses_of(fast.path) == pytest.approx(tiny.losses_of(stock.path), rel=1e-4)
    kinds = {finding.kind for finding in snugfit.check(rows, model=model).findings}
    assert ("balance-loss" in kinds) == (kind == "olmoe")
