"""A sharded run reads of the layers' matrices only its own rows."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from snugfit.models.layers import own_weights
from snugfit.sharding.stored import StoredWeights, as_stored
from tests import tiny_language


@pytest.fixture
def model(tmp_path):
    tiny_language.model("llama").bfloat16().save_pretrained(tmp_path)
    with as_stored(tmp_path):
        return AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)


def matrices_of(model):
    return [weight for weights in own_weights(model).values() for weight in weights]


def test_only_the_layers_matrices_stay_as_they_are_stored(model):
    assert {weight for weight in model.parameters() if weight.dtype == torch.bfloat16} == set(matrices_of(model))
    StoredWeights.taken_from(model)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert {weight.untyped_storage().nbytes() for weight in matrices_of(model)} == {4}


@pytest.mark.parametrize(("rank", "size"), [(0, 2), (2, 3)])
def test_a_process_gets_its_own_rows(model, rank, size):
    weight = matrices_of(model)[0]
    expected = weight.float().chunk(size)[rank]
    StoredWeights.taken_from(model).put_back(weight, rank, size)
    assert torch.equal(weight.chunk(size)[rank], expected)


def test_a_trial_holds_one_layer_and_leaves_every_weight_as_it_was(model, tmp_path):
    expected, stored = copy.deepcopy(model).float().state_dict(), StoredWeights.taken_from(model)
    first, *others = own_weights(model)
    with stored.standing_in(model, torch.device("cpu")):
        assert others
        assert all(layer.mlp.up_proj.weight is first.mlp.up_proj.weight for layer in others)
    with stored.on_disk(tmp_path):
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
