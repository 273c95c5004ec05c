"""Continuous batching against stock `generate` on each row alone."""

from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import snugfit
from snugfit import Generation
from snugfit.generation.cache import KvCache
from snugfit.generation.continuous import Scheduler
from snugfit.generation.passes import Passes
from snugfit.generation.search import Request
from tests import tiny
from tests.generation.test_generation import TEXTS, restless
from tests.speedups.test_any_decoder import DECODERS, decoder, ways

STOPS = [*range(10, 100, 12)]
SYSTEM = [*range(40, 60)]
PROMPTS = [[7], *([*SYSTEM, *row.tolist()] for row in tiny.tokens([3, 9, 1, 6]).rows()), SYSTEM, SYSTEM, [8, 9, 5]]


def stock(model, most=20):
    rows = (torch.tensor([prompt], device=model.device) for prompt in PROMPTS)
    options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": STOPS}
    return [model.generate(row, attention_mask=row * 0 + 1, **options)[0, row.shape[1] :].tolist() for row in rows]


@torch.no_grad()
def generated(way, slots=1000, seats=8, most=20, stops=STOPS, spread=0):
    device = SimpleNamespace(torch=way.network.device)
    memory = SimpleNamespace(cache_within=lambda cost, prompt: (slots, seats, 60), device=device)
    requests, done = (
        [Request(prompt, most + spread * n, n, stops, Generation()) for n, prompt in enumerate(PROMPTS)],
        [],
    )
    Scheduler(way, memory, deque(requests), done.append).run(1, nullcontext)
    assert sorted(request.number for request in done) == [*range(len(PROMPTS))]
    return [request.written for request in requests]


def lively(kind):
    model = decoder(kind).eval()
    for weight in model.parameters():
        weight.data *= 4 if weight.dim() > 1 else 1
    return model


@pytest.fixture
def passes(monkeypatch):
    """For each pass, the new tokens of each row."""
    seen, logits = [], Passes.logits

    def noting(self, feeds):
        seen.append([len(feed.ids) for feed in feeds])
        return logits(self, feeds)

    monkeypatch.setattr(Passes, "logits", noting)
    return seen


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3", "gpt2", *DECODERS])
def test_an_answer_is_the_same_whatever_its_neighbours_and_the_caches_size(kind):
    model = lively(kind)
    expected = stock(model)
    assert len({tuple(ids) for ids in expected}) > 2
    for way in ways(model, "cpu")[1:]:
        assert generated(way) == generated(way, slots=60, seats=3) == expected


def test_rows_join_as_others_finish_and_read_a_shared_prefix_once(passes):
    written = generated(ways(lively("llama"), "cpu")[0], seats=3, most=3, stops=[], spread=2)
    full = [len(rows) == 3 for rows in passes]
    last_join = max(number for number, rows in enumerate(passes) if max(rows) > 1)
    assert last_join > 0 and all(full[: last_join + 1])
    assert sum(count >= len(SYSTEM) for rows in passes for count in rows) == 1
    assert sum(map(len, passes)) == sum(map(len, written))


def test_the_cache_is_allocated_once_and_a_row_that_must_leave_loses_nothing(passes, monkeypatch):
    way, places, store = ways(lively("llama"), "cpu")[-1], set(), KvCache.store
    expected = generated(way, most=34, stops=[])
    monkeypatch.setattr(KvCache, "store", lambda *given: places.add((found := store(*given))[0].data_ptr()) or found)
    monkeypatch.setattr("snugfit.generation.continuous._HEADROOM", 2)
    passes.clear()
    assert generated(way, slots=90, most=34, stops=[]) == expected
    assert len(places) == way.model.config.num_hidden_layers
    assert sum(count > 1 for rows in passes for count in rows) > len(PROMPTS)


@pytest.mark.parametrize("how", [{}, {"temperature": 1.5, "top_p": 0.9}])
def test_running_out_of_memory_changes_no_text(tmp_path, monkeypatch, how):
    restless(tmp_path, "gpt2")
    run, logits, calls = snugfit.load(tmp_path, device="cpu"), Passes.logits, []
    with monkeypatch.context() as padded:
        padded.setattr("snugfit.tasks.language.generator.is_continuous", lambda *_: False)
        expected = run.predict(TEXTS, max_new_tokens=12, **how)

    def failing(self, feeds):
        calls.append(logits(self, feeds))
        if len(calls) in (1, 4, 7):
            raise torch.OutOfMemoryError
        return calls[-1]

    monkeypatch.setattr(Passes, "logits", failing)
    assert run.predict(TEXTS, max_new_tokens=12, **how) == expected
    assert len(calls) > 7
