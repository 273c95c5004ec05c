"""Every speed-up against the stock model: the same loss and the same gradient."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from snugfit.runtime.offload import HostOffloadStore
from snugfit.speedups.dropout import Masks
from snugfit.speedups.families import family_of
from snugfit.speedups.families.bert import Bert
from snugfit.speedups.fused import Fused
from snugfit.speedups.networks import Packed, Padded
from snugfit.speedups.slicing import SlicedEmbedding, can_slice
from snugfit.utils.rng import RngKey
from tests import tiny

LENGTHS = [40, 3, 17, 29, 2, 17, 9]
TARGETS = torch.tensor([0, 1, 2, 2, 1, 0, 1])
WHOLE = [range(7)]
SPLITS = [[[0, 3], [2, 5, 6], [1, 4]], [[n] for n in range(7)], [[6, 0, 1], [5, 4, 3, 2]]]


def rows_for(model):
    tokens = tiny.tokens(LENGTHS, pairs=getattr(model.config, "type_vocab_size", 0) > 1)
    tokens.ids[5] = model.config.pad_token_id  # A text may spell out the padding token.
    return tokens


def step(model, network, parts, recompute=False):
    tokens, total = rows_for(model), 0.0
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    for part in map(np.array, parts):
        logits = network(tokens.take(part), RngKey(1, 5, part) if model.training else None, recompute)
        loss = functional.cross_entropy(logits, TARGETS[part].to(logits.device), reduction="sum") / len(LENGTHS)
        loss.backward()
        total += loss.item()
    return total, tiny.gradient(model)


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    assert tiny.distance(found[1], expected[1]) < 1e-5


@pytest.mark.parametrize("family", tiny.TUNED)
def test_tuned_path_gives_the_stock_models_own_loss_and_gradient(family, device):
    model = tiny.classifier(family).to(device).eval()
    tokens = rows_for(model)

    def padded(values, filler):
        rows = torch.from_numpy(values).long().split(LENGTHS)
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler).to(device)

    inputs = {"input_ids": padded(tokens.ids, 1), "attention_mask": padded(np.ones_like(tokens.ids), 0)}
    inputs |= {"token_type_ids": padded(tokens.types, 0)} if tokens.types.any() else {}
    loss = model(**inputs, labels=TARGETS.to(device)).loss
    loss.backward()
    expected = loss.item(), tiny.gradient(model)
    for parts in [WHOLE, *SPLITS]:
        for tuned in (Packed, Fused):
            assert_same(step(model, tuned(family_of(model), torch.device(device)), parts), expected)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", tiny.TUNED | tiny.PADDED)
def test_dropout_is_the_same_under_any_split_and_on_either_path(family, recompute, device):
    model, where = tiny.classifier(family).to(device), torch.device(device)
    without_dropout = step(model.eval(), Padded(model, where), WHOLE)
    expected = step(model.train(), Padded(model, where), WHOLE)
    assert tiny.distance(expected[1], without_dropout[1]) > 0.05
    networks = [
        Padded(model, where),
        *(way(family_of(model), where) for way in (Packed, Fused) if family in tiny.TUNED),
    ]
    for network in networks:
        for parts in SPLITS:
            assert_same(step(model, network, parts, recompute), expected)


def test_masks_drop_at_the_rate_and_independently():
    def masks(seed, step):
        source = Masks(RngKey(seed, step, np.arange(32)), torch.device("cpu"))
        return [source.apply_to_rows(torch.ones(32, 40, 256), 0.25, source.rows) for _ in range(2)]

    first, next_site = masks(0, 0)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in [next_site, masks(0, 1)[0], masks(1, 0)[0], *(first.roll(1, dim) for dim in range(3))]:
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.01


@pytest.mark.parametrize("family", tiny.TUNED)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_a_sliced_table_trains_like_the_whole_one(family, optimizer):
    whole = tiny.classifier(family).double().eval()
    sliced = copy.deepcopy(whole)
    table = SlicedEmbedding(sliced.get_input_embeddings(), rows_for(whole).ids, HostOffloadStore())
    sliced.set_input_embeddings(table)
    assert len(table.weight) < len(tiny.VOCABULARY) / 2
    assert dict(sliced.named_parameters()).keys() == dict(whole.named_parameters()).keys()
    for model in (whole, sliced):
        updates = optimizer(model.parameters(), lr=0.01, weight_decay=0.5)
        for _ in range(3):
            step(model, Padded(model, torch.device("cpu")), WHOLE)
            updates.step()
    torch.testing.assert_close(table.whole().weight, whole.get_input_embeddings().weight)


def test_a_table_that_an_output_layer_shares_is_not_sliced():
    model = tiny.classifier("bert")
    assert can_slice(model)
    model.classifier.weight = model.get_input_embeddings().weight
    assert not can_slice(model)


@pytest.mark.parametrize("family", ["bert", "deberta-v3", "electra"])
def test_a_run_with_no_speedups_ends_at_the_same_weights(train, tmp_path, family):
    model = tiny.save_model(tmp_path / family, family)
    settings = {"model": model, "optimizer": "sgd", "lr": 0.1, "weight_decay": 0.1, "precision": "fp32"}
    fast, plain = train(out="fast", **settings), train(out="plain", speedups=False, micro_tokens=30, **settings)
    assert tiny.record_of(fast.path)["speedups"] == ["packing"] * (family in tiny.TUNED) + ["row slicing"]
    assert tiny.record_of(plain.path)["speedups"] == []
    assert tiny.losses_of(fast.path) == pytest.approx(tiny.losses_of(plain.path), rel=1e-5)
    torch.testing.assert_close(*(load_file(run.path / "model/model.safetensors") for run in (fast, plain)))


@pytest.mark.parametrize("fault", [lambda layout: layout.positions.flip(0), lambda layout: layout.no_such_thing])
def test_a_tuned_path_that_disagrees_is_turned_off(train, monkeypatch, capsys, fault):
    monkeypatch.setattr(Bert, "positions", lambda self, layout: fault(layout))
    run = train()
    assert "so it is off" in capsys.readouterr().err
    assert tiny.record_of(run.path)["speedups"] == ["row slicing"]
