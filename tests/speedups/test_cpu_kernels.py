"""The C++ kernels against plain PyTorch and the stock model, for each instruction set that this CPU has."""

import itertools
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import snugfit
from snugfit.kernels import cases, cpu, twins
from snugfit.kernels.cpu import CpuKernels, library
from snugfit.kernels.cpu.products import Products
from snugfit.models import quantized
from snugfit.runtime import matmul
from snugfit.speedups.compiled import Compiled
from snugfit.speedups.families import family_of
from snugfit.speedups.networks import Padded
from snugfit.speedups.vocabulary import Vocabulary
from tests import tiny, tiny_language
from tests.speedups import test_language_parity as language
from tests.speedups.test_speedups import SPLITS, WHOLE, assert_same, step

BEST, AVX2, CPU = library.instructions(), ("avx2", "fma"), torch.device("cpu")
pytestmark = [
    pytest.mark.skipif(not (BEST and shutil.which("g++")), reason="the kernels need Linux, an x86 CPU and g++"),
    pytest.mark.xdist_group("cpu kernels"),
]
needs_bf16 = pytest.mark.skipif("avx512bf16" not in BEST, reason="this CPU has no bf16 products")
CASES = [
    *itertools.chain(*cases.TRIALS.values()),
    *(partial(cases.norm, centred=centred, adds=True, post=False, width=1101) for centred in (True, False)),
    *(
        partial(cases.activation, kind=kind, gated=gated, width=301)
        for kind in twins.ACTIVATIONS
        for gated in (False, True)[: 1 + (kind != "none")]
    ),
    partial(cases.loss, smoothing=0.0, width=17),
    partial(cases.attention, across=True, width=20),
    partial(cases.attention, window=3, width=136),
    cases.continued,
    partial(cases.continued, window=11, width=20),
    partial(cases.decoding, width=20),
]


@pytest.fixture(autouse=True)
def every_batched_product(monkeypatch):
    monkeypatch.setattr("snugfit.kernels.cpu.products.LEAST_BATCHED", 1)


def kernels_for(targets, own_products=True):
    built = library.find_library(targets, builds=True)
    return CpuKernels(library=built, products=Products(built if own_products else None))


@pytest.fixture(params=dict.fromkeys([BEST, AVX2]), ids=lambda targets: "-".join(targets[:1]))
def kernels(request):
    return kernels_for(request.param)


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def in_use(monkeypatch):
    """Tiny models get the kernels, with their own products, in fp32 by default."""
    monkeypatch.setattr(cpu, "NARROWEST", 1)
    monkeypatch.setattr(cpu, "gains_from_bf16", lambda: False)
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)


def test_each_kernel_gives_its_twins_outputs_and_gradients(kernels, threads):
    for case in CASES:
        assert cases.difference(kernels, case, CPU, torch.float32) < 2e-6, case


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh", "silu", "relu"])
def test_activations_hold_at_extremes_and_pass_a_nan_on(kernels, kind):
    values = torch.tensor([[-1e4, -200, -30, -6, -1e-9, 0.3, 6, 30, 200, 1e4, torch.nan]], requires_grad=True)
    found, expected = (way.activate(values, kind, False, None, None) for way in (kernels, twins))
    torch.testing.assert_close(found, expected, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(one.sum(), values)[0][:, :-1] for one in (found, expected)))


@pytest.mark.parametrize("half", [False, pytest.param(True, marks=needs_bf16)])
def test_products_of_any_shape_and_layout_write_only_their_output(kernels, half, threads):
    products = replace((kernels_for(BEST) if half else kernels).products, half=half)
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator)
    shapes = [(1, 1, 1), (7, 1, 33), (5, 65, 1), (37, 131, 77), (1601, 16, 9), (13, 700, 801), (3, 0, 2), (3, 2, 0)]
    for (rows, columns, depth), flips in itertools.product(shapes, itertools.product([False, True], repeat=2)):
        left, right = (
            draw(*size[::-1]).T if flip else draw(*size)
            for size, flip in zip([(rows, depth), (depth, columns)], flips, strict=True)
        )
        exact = (left.bfloat16().double() @ right.bfloat16().double()) if half else left.double() @ right.double()
        bias, around = draw(columns), draw(rows + 2, columns + 2)
        expected = around.double()
        expected[1:-1, 1:-1] += 0.5 * exact
        products.multiply(left, right, around[1:-1, 1:-1], adds=True, scale=0.5)
        torch.testing.assert_close(around.double(), expected, rtol=1e-5, atol=1e-4)
        torch.testing.assert_close(
            products.multiply(left, right, bias=bias).double(), exact + bias, rtol=1e-5, atol=2e-4
        )


def test_products_of_few_rows_are_exact_and_write_only_their_output(kernels, threads, monkeypatch):
    products = replace(kernels, products=Products()).for_decoding().products
    monkeypatch.delattr(torch, "addmm")
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for rows, columns, depth in itertools.product([2, 9, 24, 67], [1, 7, 203], [1, 77]):
        inputs, weight, around = draw(depth, rows).T, draw(columns, depth), draw(rows + 2, columns + 2)
        bias, expected = draw(columns) if rows % 2 else None, around.clone()
        expected[1:-1, 1:-1] = inputs.double() @ weight.double().T + (0 if bias is None else bias)
        products.multiply(inputs, weight.T, around[1:-1, 1:-1], bias=bias)
        torch.testing.assert_close(around, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("family", tiny.TUNED)
def test_a_classifier_has_the_stock_loss_and_gradient_under_any_split(family, kernels):
    model = tiny.classifier(family).train()
    expected = step(model, Padded(model, CPU), WHOLE)
    for parts in [WHOLE, *SPLITS]:
        assert_same(step(model, Compiled(family_of(model), CPU, kernels=kernels), parts, parts is WHOLE), expected)


@pytest.mark.parametrize(("lora", "own_products"), [(False, True), (True, True), (True, False), ("bf16", True)])
@pytest.mark.parametrize("family", [name for name in tiny_language.FAMILIES if name not in ("bart", "neox", "electra")])
def test_a_language_model_has_the_stock_loss_and_gradient(family, lora, own_products):
    model, rows = language.build(family, lora, "cpu").train(), language.rows_for(family)
    if lora == "bf16":
        for linear in quantized.quantizable(model):
            linear.weight.data = linear.weight.data.bfloat16()
        quantized.narrow(model, "bf16", CPU)
    expected = language.step(Vocabulary(model, Padded(model, CPU), chunked=False), rows, WHOLE, 0.1)
    network = Compiled(family_of(model, tiny_language.head_of(family)), CPU, kernels=kernels_for(BEST, own_products))
    for parts in (WHOLE, SPLITS[0]):
        found = language.step(Vocabulary(model, network, chunked=True), rows, parts, 0.1, recompute=parts is WHOLE)
        assert_same(found, expected)


@needs_bf16
@pytest.mark.parametrize("family", ["bert", "deberta-v3", "t5", "gpt2", "llama"])
def test_bf16_is_as_near_to_fp32_as_autocast_is_under_any_split(family):
    model, rows, kernels = language.build(family, False, "cpu").train(), language.rows_for(family), kernels_for(BEST)
    stock = Vocabulary(model, Padded(model, CPU), chunked=False)
    exact = language.step(stock, rows, WHOLE)
    with torch.autocast("cpu", torch.bfloat16):
        rounding = tiny.distance(language.step(stock, rows, WHOLE)[1], exact[1])
    half = replace(kernels, products=replace(kernels.products, half=True))
    way = Vocabulary(model, Compiled(family_of(model, tiny_language.head_of(family)), CPU, kernels=half), chunked=True)
    for parts in (WHOLE, SPLITS[0]):
        loss, gradient = language.step(way, rows, parts)
        assert loss == pytest.approx(exact[0], rel=2e-3)
        assert 1e-4 < tiny.distance(gradient, exact[1]) < 1.2 * rounding


@pytest.mark.parametrize(
    ("rows", "family"),
    [
        (tiny.rows(), None),
        (tiny.tagged(), None),
        (tiny.questions(), None),
        (tiny_language.pairs(), "t5"),
        (tiny_language.pairs(), "llama"),
    ],
    ids=["classification", "tagging", "extractive-qa", "seq2seq", "chat"],
)
def test_a_run_has_the_losses_and_scores_of_the_stock_model(train, in_use, tmp_path, rows, family):
    given = {"model": tiny_language.save_model(tmp_path / family, family)} if family else {}
    run, stock = (
        train(rows, out=str(speedups), speedups=speedups, device="cpu", **given) for speedups in (True, False)
    )
    assert cpu.NAME in tiny.record_of(run.path)["speedups"]
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(stock.path), rel=1e-3)
    assert run.metrics["eval"] == pytest.approx(stock.metrics["eval"], rel=1e-3, abs=1e-4)
    loaded = snugfit.load(run.path, device="cpu")
    assert isinstance(loaded._predictor.room.memory.kernels, CpuKernels)
    assert loaded.evaluate(rows) == pytest.approx(stock.evaluate(rows), rel=1e-3, abs=1e-4)


def interrupt(step):
    if step.step == 4:
        raise RuntimeError("interrupted")


@pytest.mark.parametrize("way", ["fp32", pytest.param("bf16", marks=needs_bf16), "no kernels at first"])
def test_a_resume_keeps_the_kernels_and_precision_that_it_began_with(train, in_use, monkeypatch, threads, way):
    monkeypatch.setattr(cpu, "gains_from_bf16", lambda: way == "bf16")
    monkeypatch.setattr(cpu, "NARROWEST", 99 if way == "no kernels at first" else 1)
    whole = train(out="whole", device="cpu")
    with pytest.raises(RuntimeError, match="interrupted"):
        train(callbacks=[interrupt], device="cpu")
    monkeypatch.setattr(cpu, "gains_from_bf16", lambda: way != "bf16")
    monkeypatch.setattr(cpu, "NARROWEST", 1)
    record = tiny.record_of((resumed := train(resume=True, device="cpu")).path)
    assert tiny.weights_of(resumed.path) == tiny.weights_of(whole.path)
    assert (record["level"], record["recipe"]["precision"]) == ("identical", "bf16" if way == "bf16" else "fp32")
    assert (cpu.NAME in record["speedups"]) == (way != "no kernels at first")


@needs_bf16
def test_in_bf16_micro_batches_change_only_rounding(train, in_use):
    runs = [train(out=str(n), device="cpu", precision="bf16", micro_tokens=n, recompute=n < 99) for n in (999, 16)]
    exact = tiny.losses_of(train(device="cpu").path)
    assert tiny.losses_of(runs[0].path) != exact
    assert np.allclose([tiny.losses_of(run.path) for run in runs], exact, rtol=5e-3)


@pytest.mark.parametrize("compiler", [None, "echo 'it is too old' >&2; exit 1"], ids=["missing", "failing"])
def test_without_a_working_compiler_a_run_is_as_before(train, in_use, monkeypatch, tmp_path, compiler):
    if compiler:
        (tmp_path / "g++").write_text(f"#!/bin/sh\n{compiler}\n")
        (tmp_path / "g++").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu, "gains_from_bf16", lambda: "avx512bf16" in BEST)
    record = tiny.record_of(train(device="cpu").path)
    assert (record["speedups"], record["recipe"]["precision"]) == (["packing", "row slicing"], "fp32")
    assert [text[:43] for text in record["warnings"]] == ["The CPU kernels are off (it is too old). Th"] * bool(
        compiler
    )


def test_kernels_that_are_wrong_for_a_model_are_off(train, in_use, monkeypatch):
    monkeypatch.setattr(CpuKernels, "activate", lambda self, values, *rest: values)
    record = tiny.record_of(train(device="cpu").path)
    assert record["speedups"] == ["packing", "row slicing"]
    assert record["warnings"][0].startswith("The use of CPU kernels differs")
