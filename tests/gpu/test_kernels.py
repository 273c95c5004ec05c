"""Each kernel against its twin, and the trials that prove it on a device."""

import sys
from functools import partial

import pytest
import torch

from snugfit.kernels import Kernels, cases, twins, verdicts
from snugfit.runtime.device import DTYPES, Device
from tests import tiny

MORE = {
    "norm": [
        partial(cases.norm, centred=centred, adds=True, post=post, width=width)
        for centred, post, width in [(True, False, 768), (False, False, 1100), (False, True, 8)]
    ],
    "activation": [
        partial(cases.activation, kind=kind, gated=gated, width=1100 if kind == "relu" else 72)
        for kind in twins.ACTIVATIONS
        for gated in (False, True)[: 1 + (kind != "none")]
    ],
    "rotary": [partial(cases.rotary, width=128)],
    "loss": [partial(cases.loss, smoothing=0.0, width=17)],
    "softmax": [partial(cases.attention, bias="relative"), partial(cases.attention, drops=False, across=True)],
    "attention": [
        partial(cases.attention, across=True, width=24),
        partial(cases.attention, drops=False, window=20, width=128),
    ],
    "decoding": [partial(cases.decoding, width=24)],
    "varlen": [partial(cases.attention, drops=False, across=True), cases.continued],
}
CASES = [(name, case) for name in MORE for case in cases.TRIALS[name] + MORE[name]]


@pytest.mark.parametrize("is_half", [True, False], ids=["half", "fp32"])
@pytest.mark.parametrize(("name", "case"), CASES, ids=[f"{name}-{n}" for n, (name, _) in enumerate(CASES)])
def test_a_kernel_gives_its_twins_outputs_and_gradients(name, case, half, is_half):
    precision = half if is_half else "fp32"
    if name not in verdicts.candidates(Device("cuda"), precision):
        pytest.skip("this card does not use it in this precision")
    assert (
        cases.difference(name, case, torch.device("cuda", 0), DTYPES[precision]) <= cases.TOLERANCES[DTYPES[precision]]
    )


def test_a_card_with_no_tensor_cores_for_triton_keeps_torchs_products(half):
    names = verdicts.candidates(Device("cuda"), half)
    assert ({"attention", "varlen"} & set(names) == set()) == (half == "fp16")
    assert "softmax" in names


# Stands in for the trials: the norm passes, the activation is wrong, and the rotation brings its process down.
CHILD = """
import json, os, sys
for name in sys.argv[3:]:
    print(json.dumps({"kernel": name, "problem": "it crashed or hung"}), flush=True)
    if name == "rotary":
        os._exit(139)
    print(json.dumps({"kernel": name, "problem": "it differs" * (name == "activation")}), flush=True)
"""


def test_kernels_that_fail_or_crash_are_off_and_the_verdicts_are_kept(monkeypatch, tmp_path, fallbacks):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))
    for command in (["-c", CHILD], ["-c", "raise SystemExit('no trial should run again')"]):
        monkeypatch.setattr(verdicts, "COMMAND", [sys.executable, *command])
        monkeypatch.setattr(verdicts, "_KNOWN", {})
        fallbacks.clear()
        assert [verdicts.proven(Device("cuda"), "fp32") for _ in range(2)] == [
            Kernels(frozenset(["norm", "loss", "softmax", "decoding"]))
        ] * 2
        assert len(fallbacks) == 1
        assert "activation (it differs); rotary (it crashed or hung)" in fallbacks[0]


def test_a_kernel_that_is_wrong_for_this_model_is_off(train, monkeypatch, fallbacks):
    def unshifted(residual, branch, dropout, *rest):
        return twins.add_norm(residual, branch, None, *rest)

    usual = train(out="usual", device="cpu")
    monkeypatch.setattr("snugfit.training.run_spec.proven", lambda *_: Kernels(frozenset(["norm"])))
    monkeypatch.setattr("snugfit.training.pipeline.start_trials", lambda *_: None)
    monkeypatch.setattr("snugfit.kernels.norm.add_norm", unshifted)
    run = train(precision="fp32")
    assert [message[:22] for message in fallbacks] == ["The use of GPU kernels"]
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(usual.path), rel=1e-3)
