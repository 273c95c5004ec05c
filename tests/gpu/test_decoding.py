"""Continuous batching on CUDA, where a pass that reads no prompt is a graph."""

from dataclasses import replace

import pytest

from snugfit.generation.passes import Passes
from snugfit.kernels import Kernels
from tests.generation.test_continuous import generated, lively
from tests.speedups.test_any_decoder import ways


@pytest.mark.one_card(9, 0)
@pytest.mark.parametrize(("kind", "kernels"), [("llama", ["decoding"]), ("gemma2", []), ("qwen3_moe", [])])
def test_a_replayed_step_gives_the_tokens_of_the_cpu(kind, kernels, device, monkeypatch):
    model, eager, states = lively(kind), [], Passes._states
    expected = generated(ways(model, "cpu")[1], most=6, stops=[])
    way = ways(model.to(device), device)[1]
    way = replace(way, network=replace(way.network, kernels=Kernels(frozenset(kernels))))
    monkeypatch.setattr(Passes, "_states", lambda *given: eager.append(len(given) == 4) or states(*given))
    assert generated(way, most=6, stops=[]) == expected
    # One pass before the recording, and the recording. Experts may be chosen on the host, which no graph can record.
    assert sum(eager) == 2 or "moe" in kind
