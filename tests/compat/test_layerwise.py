"""The `*_layerwise` optimizers: the weights of their whole-gradient twins without clipping, from fewer gradients."""

from pathlib import Path

import pytest
import torch

import snugfit
from snugfit import compat
from snugfit.compat import choosing
from snugfit.compat.optimizers import LAYERWISE
from snugfit.kernels import cpu
from snugfit.optim.galore import GaLore
from snugfit.optim.layerwise import backward_by_weight
from tests import tiny, tiny_language
from tests.compat.test_compat import ROWS, own_folder, trained, trainer, weights  # noqa: F401

USUAL = {"optim_target_modules": "all-linear", "optim_args": "rank=4, update_proj_gap=2", "weight_decay": 0.1}
USUAL |= {"max_steps": 3, "learning_rate": 1e-2}
BY_LAYER, WHOLE = USUAL | {"optim": "galore_adamw_layerwise"}, USUAL | {"optim": "galore_adamw", "max_grad_norm": 0}
TEXTS = [
    {"input_ids": row["input_ids"][:6], "labels": row["input_ids"][:6]} for row in ROWS if len(row["input_ids"]) > 5
]


class OwnLoss(compat.Trainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options)


def norms(one):
    return [line["grad_norm"] for line in one.state.log_history if "grad_norm" in line]


@pytest.fixture
def held(monkeypatch):
    """At each call of the optimizer: how many weights it updates, and the share of the matrices with a gradient."""
    seen, start, step = [], GaLore.__init__, GaLore.step

    def noted(optimizer, groups, *given):
        start(optimizer, groups, *given)
        optimizer.matrices = [weight for group in groups for weight in group["params"] if weight.dim() == 2]

    def counted(optimizer, closure=None):
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        seen.append((count, sum(weight.grad is not None for weight in optimizer.matrices) / len(optimizer.matrices)))
        step(optimizer)

    monkeypatch.setattr(GaLore, "__init__", noted)
    monkeypatch.setattr(GaLore, "step", counted)
    return seen


def model_of(family):
    if family == "bert":
        return tiny.classifier("bert")
    name, _, kind = family.partition("-")
    model = tiny_language.model(name, **{"tie_word_embeddings": kind == "tied"} if kind else {})
    # The gradient of a key's bias is only rounding, which Adam would blow up.
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.endswith("c_attn.bias"))
    return model


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *[("bert", way) for way in ("packed", "kernels", "checkpointed", "own loss")],
        *[("llama-tied", way) for way in ("packed", "kernels", "own loss")],
        ("llama-untied", "kernels"),
        ("t5", "kernels"),
        ("gpt2", "checkpointed"),
    ],
)
def test_the_weights_are_those_of_galore_without_clipping(family, way, held, monkeypatch):
    monkeypatch.setattr(cpu, "NARROWEST", 0 if way in ("kernels", "checkpointed") else 2**20)
    monkeypatch.setattr(choosing, "_COMPARED", 2)
    monkeypatch.setattr(compat, "Trainer", OwnLoss if way == "own loss" else compat.Trainer)
    given = {"rows": ROWS if family == "bert" else TEXTS, "gradient_checkpointing": way == "checkpointed"}
    start = torch.nn.utils.parameters_to_vector(model_of(family).parameters())
    by_layer = trained(model=model_of(family), max_grad_norm=1e-3, **BY_LAYER, **given)
    assert {count for count, _ in held} == {1}
    assert max(share for _, share in held) <= 0.35
    whole = trained(model=model_of(family), **WHOLE, **given)
    assert held[-1][1] > 0.9
    assert bool(by_layer._chooser.paths[True]) == (way != "own loss")
    assert norms(by_layer) == pytest.approx(norms(whole), rel=1e-4)
    assert tiny.distance(weights(by_layer) - start, weights(whole) - start) < 1e-4


def test_it_says_what_it_rules_out_and_resumes(capsys):
    whole = trained(**BY_LAYER, save_steps=2)
    assert "max_grad_norm clips nothing" in capsys.readouterr().err
    assert torch.equal(weights(trained(**BY_LAYER, resume="snugfit.compat/checkpoint-2")), weights(whole))


def test_accumulation_falls_back_to_whole_updates_that_clip(capsys):
    given = {"gradient_accumulation_steps": 2, "max_grad_norm": 1e-3}
    found = trained(**BY_LAYER | given)
    assert "do not work with gradient accumulation" in capsys.readouterr().err
    assert torch.equal(weights(found), weights(trained(**WHOLE | given)))


def test_a_checkpoint_from_when_it_clipped_goes_on_clipping(capsys):
    clipped = trained(**WHOLE | {"max_grad_norm": 1e-3, "save_steps": 1})
    assert LAYERWISE not in torch.load(Path("snugfit.compat/checkpoint-1/optimizer.pt"))["param_groups"][0]
    for step in (1, 2):
        resumed = trained(**BY_LAYER, max_grad_norm=1e-3, save_steps=1, resume=f"snugfit.compat/checkpoint-{step}")
        assert torch.equal(weights(resumed), weights(clipped))
    assert "trained without them" in capsys.readouterr().err


def failing(one, weight_name, times):
    """The backward pass runs out of memory just before that weight's gradient is complete."""
    left = iter(range(times))

    def fail(gradient):
        if one.model.training and next(left, None) is not None:
            raise MemoryError

    one.model.get_parameter(weight_name).register_hook(fail)
    return one


def test_a_step_is_tried_again_only_until_a_layer_is_updated(monkeypatch):
    expected, forward, left = trained(**BY_LAYER), compat.objective.StepObjective.forward, iter(range(4))

    def failing_forward(objective, *given):
        if next(left, None) is not None:
            raise MemoryError
        return forward(objective, *given)

    with pytest.raises(snugfit.TrainingError, match="after some layers were updated"):
        failing(trainer(**BY_LAYER), "bert.embeddings.word_embeddings.weight", 1).train()
    monkeypatch.setattr(compat.objective.StepObjective, "forward", failing_forward)
    split = trained(**BY_LAYER)
    assert norms(split) == pytest.approx(norms(expected), rel=1e-4)


def test_a_weight_that_reentrant_checkpointing_shares_is_not_handed_over():
    layer, seen = torch.nn.Linear(2, 2), []
    inner = torch.utils.checkpoint.checkpoint(layer, layer(torch.ones(2)), use_reentrant=True)
    backward_by_weight(inner.sum(), [layer.weight], seen.append)
    assert (seen, layer.weight.grad.shape) == ([], (2, 2))


@pytest.mark.parametrize(
    ("name", "library"),
    [("galore_adafactor", "galore_torch"), ("apollo_adamw", "apollo_torch")],
)
def test_other_libraries_optimizers(name, library):
    pytest.importorskip(library)
    by_layer, whole = trained(**BY_LAYER | {"optim": f"{name}_layerwise"}), trained(**WHOLE | {"optim": name})
    assert by_layer.machine.updates_in_backward
    assert norms(by_layer) == pytest.approx(norms(whole), rel=1e-4)
    assert tiny.distance(weights(by_layer), weights(whole)) < 1e-4
