"""Language models on every path against the stock model: the same loss and the same gradient."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from snugfit import Recipe
from snugfit.batching import ForwardOptions
from snugfit.data.store.sequences import NO_TARGET, Sequences
from snugfit.models import quantized
from snugfit.models.adapters import adapt
from snugfit.models.source import Head
from snugfit.runtime import matmul
from snugfit.speedups import attention
from snugfit.speedups.families import family_of
from snugfit.speedups.fused import Fused
from snugfit.speedups.networks import Packed, Padded
from snugfit.speedups.vocabulary import Vocabulary
from snugfit.utils.rng import RngKey
from tests import tiny, tiny_language
from tests.speedups import test_speedups
from tests.speedups.test_speedups import LENGTHS, SPLITS, WHOLE, assert_same
from tests.tiny_language import FAMILIES, head_of

# Some are short enough for the cross-attention that projects no keys, and some are not.
TARGET_LENGTHS = [3, 14, 2, 5, 1, 11, 4]


def with_lora(model, head):
    adapt(model, head, Recipe(lora=True, lora_rank=4))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def build(family, lora, device):
    model = tiny_language.model(family)
    return (with_lora(model, head_of(family)) if lora else model).to(device)


def rows_for(family):
    inputs = tiny.tokens(TARGET_LENGTHS if family in tiny.SEQ2SEQ else LENGTHS)
    targets = inputs.ids[::-1].copy()
    targets[1] = 1  # The padding token, which may be the stop token too.
    if family in tiny.SEQ2SEQ:
        return Sequences(inputs, inputs, tiny.tokens(LENGTHS)).with_ids(inputs.ids, targets)
    return Sequences(inputs, inputs).with_ids(inputs.ids, np.where(inputs.positions % 3 == 1, targets, NO_TARGET))


def ways(model, family, device):
    stock, tuned = Padded(model, torch.device(device)), family_of(model, head_of(family))
    assert (tuned is None) == (family in ("bart", "electra"))
    networks = [stock, *(way(tuned, torch.device(device)) for way in (Fused, Packed) if tuned)]
    return [Vocabulary(model, stock, chunked=False), *(Vocabulary(model, way, chunked=True) for way in networks)]


def clear(model):
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None


def step(way, rows, parts, smoothing=0.0, recompute=False):
    clear(way.model)
    total, options = 0.0, ForwardOptions(recompute, chunk=5, factor=1 / rows.counts.sum())
    for part in map(np.array, parts):
        rng_key = RngKey(1, 5, part) if way.model.training else None
        loss = way.losses(rows.take(part), smoothing, rng_key, options, summed=True)[0].sum() * options.factor
        loss.backward()
        total += loss.item()
    return total, tiny.gradient(way.model)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_chunked_loss_follows_whatever_gradient_reaches_it(family, device):
    model, rows, gradients = build(family, False, device).eval(), rows_for(family), []
    for way in ways(model, family, device):
        clear(model)
        losses = way.losses(rows, options=ForwardOptions(chunk=5, factor=1.0))[0]
        torch.nn.functional.logsigmoid(losses[::2].mean() - losses[1::2].square().mean() / 9).backward()
        gradients.append(tiny.gradient(model))
    assert max(tiny.distance(found, gradients[0]) for found in gradients[1:]) < 1e-5


def each_row_alone(model, rows, smoothing, device):
    """No padding and no neighbour, through the model's own forward."""
    clear(model)
    total = 0.0
    for row in range(len(LENGTHS)):
        one = rows.take(np.array([row]))
        inputs, targets = (torch.from_numpy(part.ids).long().to(device) for part in (one.inputs, one.targets))
        given = {"input_ids": inputs[None]}
        if one.source:
            given = {
                "input_ids": torch.from_numpy(one.source.ids).long().to(device)[None],
                "decoder_input_ids": inputs[None],
            }
        options = {"ignore_index": NO_TARGET, "reduction": "sum", "label_smoothing": smoothing}
        loss = functional.cross_entropy(model(**given).logits[0], targets, **options) / rows.counts.sum()
        loss.backward()
        total += loss.item()
    return total, tiny.gradient(model)


@pytest.mark.parametrize(("lora", "smoothing"), [(False, 0.0), (False, 0.1), (True, 0.0)])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_path_gives_the_loss_and_gradient_of_each_row_alone(family, lora, smoothing, device):
    model, rows = build(family, lora, device).eval(), rows_for(family)
    expected = each_row_alone(model, rows, smoothing, device)
    for way in ways(model, family, device):
        for parts in [WHOLE, *SPLITS[:2]]:
            assert_same(step(way, rows, parts, smoothing), expected)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_is_the_same_under_any_split_and_on_every_path(family, lora, device):
    model, rows = build(family, lora, device), rows_for(family)
    stock, *others = ways(model, family, device)
    model.eval()
    without_dropout = step(stock, rows, WHOLE)
    model.train()
    expected = step(stock, rows, WHOLE)
    assert tiny.distance(expected[1], without_dropout[1]) > 0.05
    for way in others:
        for parts, recompute in zip(SPLITS, (True, False, False), strict=True):
            assert_same(step(way, rows, parts, recompute=recompute), expected)


@pytest.mark.parametrize("tuned", [Packed, Fused])
@pytest.mark.parametrize("family", tiny.TUNED)
def test_a_classifier_with_lora_has_the_stock_gradient(family, tuned, device):
    model, where = with_lora(tiny.classifier(family), Head.LABELS).to(device).train(), torch.device(device)
    expected = test_speedups.step(model, Padded(model, where), WHOLE)
    for parts in SPLITS:
        assert_same(test_speedups.step(model, tuned(family_of(model), where), parts), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "4bit"])
@pytest.mark.parametrize("family", ["t5", "gpt2", "llama"])
def test_a_narrow_base_gives_the_gradient_of_its_values_in_fp32(family, precision, device):
    if precision == "4bit":
        pytest.importorskip("bitsandbytes")
    model, rows = tiny_language.model(family).to(quantized.DTYPES[precision]), rows_for(family)
    quantized.widen_the_rest(model)
    quantized.narrow(with_lora(model, head_of(family)), precision, torch.device(device))
    model.to(device).eval()
    assert all(linear.weight.element_size() <= 2 for linear in quantized.quantizable(model))
    found = []
    for way in ways(model, family, device)[-2:]:
        loss, _ = step(way, rows, SPLITS[0])
        found.append(
            (loss, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))
        )
    quantized.restore(model)
    wide = copy.deepcopy(model).to(device, torch.float32)
    expected, _ = each_row_alone(wide, rows, 0.0, device)
    gradient = torch.cat([weight.grad.flatten() for weight in wide.parameters() if weight.requires_grad])
    for own in found:
        assert_same(own, (expected, gradient))


@pytest.fixture
def rows_count_as_long(monkeypatch):
    """Gives the blocks that attention has run."""
    ran, attend = [], attention.attend
    for name in ("LEAST_SCORES", "LEAST_IN_ROW"):
        monkeypatch.setattr(attention, name, 0)
    monkeypatch.setattr(attention, "BLOCK_SCORES", 500)
    monkeypatch.setattr(attention, "attend", lambda *given: ran.extend(given[-1]) or attend(*given))
    return ran


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["t5", "gpt2", "bert", "deberta-v3"])
def test_attention_and_logits_in_blocks_change_no_loss_or_gradient(family, lora, rows_count_as_long, monkeypatch):
    model, rows = build(family, lora, "cpu"), rows_for(family)
    stock, *_, tuned = ways(model, family, "cpu")
    monkeypatch.setattr(matmul, "CACHED_ROWS", 7)
    for training in (True, False):
        model.train(training)
        expected = step(stock, rows, WHOLE, 0.1)
        for parts in (WHOLE, SPLITS[0]):
            assert_same(step(tuned, rows, parts, 0.1, recompute=parts is WHOLE), expected)
    assert {block.key_count for block in rows_count_as_long} >= set(LENGTHS)


@pytest.mark.parametrize("family", tiny.TUNED)
def test_attention_in_blocks_changes_no_classifiers_gradient(family, rows_count_as_long):
    model, where = tiny.classifier(family).train(), torch.device("cpu")
    expected = test_speedups.step(model, Padded(model, where), WHOLE)
    assert_same(test_speedups.step(model, Packed(family_of(model), where), WHOLE), expected)
    assert rows_count_as_long


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["t5", "gpt2", "llama", "bert", "deberta-v3"])
def test_onednn_and_its_filler_row_change_no_loss_or_gradient(family, lora, monkeypatch):
    model, rows, device = build(family, lora, "cpu").train(), rows_for(family), torch.device("cpu")
    stock, *_, tuned = ways(model, family, "cpu")
    expected, product, shapes = step(stock, rows, WHOLE, 0.1), matmul._product, set()
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul, "SMALLEST", 1)
    monkeypatch.setattr(matmul, "BLOCK", 40)
    monkeypatch.setattr(matmul, "_product", lambda inputs, *rest: shapes.add(inputs.shape) or product(inputs, *rest))
    for parts in (WHOLE, SPLITS[0]):
        assert_same(step(tuned, rows, parts, 0.1, recompute=parts is WHOLE), expected)
    assert (128, 32) in shapes  # 117 tokens, and the filler.
    if family != "t5":
        model = tiny.classifier(family).train()
        found = test_speedups.step(model, Packed(family_of(model), device), SPLITS[0])
        assert_same(found, test_speedups.step(model, Padded(model, device), WHOLE))
