"""The speed-ups for images and audio against the stock model, which takes each row alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

from snugfit.batching import ForwardOptions
from snugfit.kernels.cpu import CpuKernels, library
from snugfit.kernels.cpu.products import Products
from snugfit.models.source import Head
from snugfit.speedups.compiled import Compiled
from snugfit.speedups.dropout import KeyedDropout, Masks
from snugfit.speedups.families import family_of
from snugfit.speedups.fused import Fused
from snugfit.speedups.media import MediaNetwork, keep_states_contiguous, key_drop_paths
from snugfit.speedups.networks import Packed
from snugfit.tasks.media.problem import token_losses
from snugfit.utils.rng import RngKey
from tests import tiny, tiny_media

pytestmark = pytest.mark.xdist_group("cpu kernels")
CPU, KEY = torch.device("cpu"), RngKey(1, 2, np.array([5, 0, 3, 1]))
LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
PACKED = {
    "vit": ("vit", Head.IMAGE_LABELS, {}),
    "dinov2": ("dinov2", Head.IMAGE_LABELS, {"drop_path_rate": 0.0, "attention_probs_dropout_prob": 0.1}),
    "wav2vec2": ("wav2vec2", Head.AUDIO_LABELS, {"num_conv_pos_embeddings": 32, "conv_bias": True}),
    "wav2vec2 large": ("wav2vec2", Head.CTC, LARGE | {"num_conv_pos_embeddings": 15}),
    "hubert": ("hubert", Head.CTC, {"feat_proj_dropout": 0.1, "num_conv_pos_embeddings": 12}),
    "hubert large": ("hubert", Head.AUDIO_LABELS, LARGE),
}


def built(kind, head, changes):
    """With noise on every weight, since norms and scales start at 1 and biases at 0."""
    torch.manual_seed(0)
    noise = np.random.default_rng(0)
    if head is Head.IMAGE_LABELS:
        model = head.loader.from_config(hf.AutoConfig.for_model(kind, **tiny_media.IMAGE_CONFIGS[kind] | changes))
        rows = [{"pixel_values": noise.standard_normal((3, 32, 32), np.float32)} for _ in KEY.slots]
        key_drop_paths(model)
    else:
        settings = tiny_media.WAVES | changes | {"layerdrop": 0.0, "mask_time_prob": 0.0}
        model = head.loader.from_config(hf.AutoConfig.for_model(kind, **settings))
        model.freeze_feature_encoder()
        rows = [{"input_values": 0.3 + noise.standard_normal(size, np.float32)} for size in (4000, 15_000, 400, 4700)]
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model.train(), rows


def alone(model, rows):
    for part in model.modules():
        part.train(not isinstance(part, torch.nn.BatchNorm2d))
    for place, row in enumerate(rows):
        masks = Masks(replace(KEY, slots=KEY.slots[[place]]), CPU)
        with KeyedDropout(masks, masks.rows):
            logits = model(**{name: torch.from_numpy(array)[None] for name, array in row.items()}).logits[0]
        yield logits


def with_gradient(model, outputs):
    model.zero_grad(set_to_none=False)
    (values := torch.cat([*outputs])).square().sum().backward()
    return values, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize("name", PACKED)
def test_the_padding_free_path_has_the_stock_outputs_and_gradient(name):
    model, rows = built(*PACKED[name])
    family, expected = family_of(model, PACKED[name][1]), with_gradient(model, alone(model, rows))
    ways = [Packed(family, CPU), Fused(family, CPU)]
    if compiled := library.find_library(library.instructions(), builds=True):
        kernels = (CpuKernels(library=compiled, products=Products(own)) for own in (None, compiled))
        ways += [Compiled(family, CPU, kernels=own) for own in kernels]
    for way in ways:
        for recompute in (False, True):
            found = with_gradient(model, MediaNetwork(model, CPU, packed=way)(rows, KEY, recompute))
            assert max(map(tiny.distance, found, expected)) < 1e-5


@pytest.mark.parametrize("kind", ["dinov2", "resnet", "swin", "hubert", "wavlm"])
def test_stock_layers_on_grouped_rows_have_the_stock_outputs_and_gradient(kind):
    # WavLM's attention draws its own masks.
    changes = {"attention_dropout": 0.0} if kind == "wavlm" else {}
    model, rows = built(kind, Head.IMAGE_LABELS if kind in tiny_media.IMAGE_CONFIGS else Head.AUDIO_LABELS, changes)
    expected = with_gradient(model, alone(model, rows))
    keep_states_contiguous(model)
    network = MediaNetwork(model, CPU, in_place=True, channels_last=kind in ("resnet", "swin"))
    for recompute in (False, True):
        assert max(map(tiny.distance, with_gradient(model, network(rows, KEY, recompute)), expected)) < 1e-5


def test_whispers_encoder_has_the_stock_outputs_and_gradient_with_contiguous_states(tmp_path):
    model = hf.AutoModel.from_pretrained(tiny_media.save_model(tmp_path, "whisper")).encoder
    features, layouts = torch.randn(2, 16, 3000), []
    model.layer_norm.weight.data.normal_()
    model.layer_norm.register_forward_pre_hook(lambda _, given: layouts.append(given[0].is_contiguous()))
    expected = with_gradient(model, model(features)[0])
    keep_states_contiguous(model)
    assert max(map(tiny.distance, with_gradient(model, model(features)[0]), expected)) < 1e-5
    assert layouts[-1]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dinov2", {"drop_path_rate": 0.1}),
        ("dinov2", {"use_swiglu_ffn": True}),
        ("wav2vec2", {"add_adapter": True}),
        ("wav2vec2", {"use_weighted_layer_sum": True}),
        ("wavlm", {}),
    ],
)
def test_other_variants_keep_their_stock_layers(kind, changes):
    head = Head.IMAGE_LABELS if kind == "dinov2" else Head.CTC
    with torch.device("meta"):
        assert family_of(head.loader.from_config(hf.AutoConfig.for_model(kind, **changes)), head) is None


@pytest.mark.parametrize("factor", [0.0, 0.25])
def test_the_chunked_loss_of_answers_is_the_stock_one_with_a_soft_cap(factor):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "head_dim": 4, "intermediate_size": 8}
    model = hf.Gemma2ForCausalLM(hf.Gemma2Config(**sizes, final_logit_softcapping=0.1))
    states, targets = torch.randn(12, 16, requires_grad=True), torch.randint(50, (12,))
    logits = (model.lm_head(states) / 0.1).tanh() * 0.1
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)
    expected = torch.autograd.grad(0.25 * losses.sum(), [states, model.lm_head.weight])
    for in_place in (False, True):
        states.grad = model.lm_head.weight.grad = None
        given = [*states.split([5, 7])], [*targets.split([5, 7])], 0.1, ForwardOptions(factor=factor, chunk=4)
        found = token_losses(MediaNetwork(model, CPU, in_place=in_place), *given)[:, 0]
        (0.25 * found.sum()).backward()
        assert found.tolist() == pytest.approx([losses[:5].sum().item(), losses[5:].sum().item()], rel=1e-5)
        assert max(map(tiny.distance, [states.grad, model.lm_head.weight.grad], expected)) < 1e-5
