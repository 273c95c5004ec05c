"""Graphs keep the promises: the memory ceiling, retries and resume. One that goes wrong is turned off."""

import pytest
import torch

import snugfit
from snugfit.engine.replay import Replay
from snugfit.optim.flat import FlatUpdater
from snugfit.runtime import graphs
from snugfit.tasks.labels.objective import LabelObjective
from tests import tiny
from tests.speedups.test_fixed_shapes import mixed_rows

EXACT = {"precision": "fp32", "keep_best": False}
# In fp32 and without kernels, nothing depends on the card. The test of fp16 is for a card that has nothing else.
pytestmark = [pytest.mark.usefixtures("twins"), pytest.mark.one_card(9, 0)]


def assert_as_on_a_cpu(train, run, rows=None, **settings):
    usual = train(rows, "usual", **EXACT | settings | {"device": "cpu"})
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(usual.path), rel=1e-3)


def test_a_resume_records_again_and_gives_the_same_run(train, replays):
    def stop(step):
        if step.step == 4:
            raise KeyError

    with pytest.raises(KeyError):
        train(callbacks=[stop], **EXACT)
    replays.clear()
    run = train(resume=True)
    assert len(replays) > 5
    assert all(replays)
    assert_as_on_a_cpu(train, run)


def test_the_best_weights_come_back(train):
    settings = {"eval_every": 1, "lr": 0.03, "keep_best": True, "metric": "loss"}
    run, usual = train(**EXACT | settings), train(out="usual", device="cpu", **settings)
    assert run.metrics["eval"] == pytest.approx(usual.metrics["eval"], rel=1e-2)


def test_a_micro_batch_with_no_bucket_runs_eagerly(train, monkeypatch, replays):
    monkeypatch.setattr("snugfit.training.shaping._STEPS", 1)
    run = train(mixed_rows(), **EXACT)
    assert set(replays) == {True, False}
    assert_as_on_a_cpu(train, run, mixed_rows())


@pytest.mark.parametrize("setting", [{"fixed_shapes": False}, {"speedups": False}], ids=str)
def test_graphs_can_be_turned_off(train, replays, setting):
    assert_as_on_a_cpu(train, train(**EXACT, **setting))
    assert not replays


@pytest.mark.parametrize("fault", ["sync", "exception", "stale input"])
def test_a_graph_that_fails_is_turned_off_once_and_the_run_goes_on(train, monkeypatch, fallbacks, replays, fault):
    reduce, kept = LabelObjective._reduce, {}

    def faulty(job, logits, targets):
        if torch.cuda.is_current_stream_capturing():
            if fault == "sync":
                logits.sum().item()
            if fault == "exception":
                raise NotImplementedError("not while capturing")
            targets = kept.setdefault(len(kept), torch.zeros_like(targets))
        return reduce(job, logits, targets)

    monkeypatch.setattr(LabelObjective, "_reduce", faulty)
    run = train(**EXACT)
    assert [message[:19] for message in fallbacks] == ["CUDA graphs are off"]
    assert not any(replays)
    assert not torch.cuda.is_current_stream_capturing()
    torch.rand(3, device="cuda")  # The generator is no longer recording.
    assert_as_on_a_cpu(train, run)


@pytest.mark.parametrize("stale", ["0", "scale"])
def test_an_update_that_ignores_its_numbers_is_not_used(train, monkeypatch, fallbacks, stale):
    adamw, one = FlatUpdater._adamw, torch.ones((), device="cuda")
    monkeypatch.setattr(
        FlatUpdater, "_adamw", lambda updater, numbers: adamw(updater, numbers | {stale: one * (stale == "scale")})
    )
    run = train(**EXACT)
    assert [message[:27] for message in fallbacks] == ["The optimizer step does not"]
    assert_as_on_a_cpu(train, run)


def test_running_out_of_memory_frees_the_graphs_until_there_is_room_again(train, monkeypatch):
    counts, backward = [], Replay.backward
    seen = {}

    def full_once(replay, rows, rng_key, options):
        seen["replay"], losses = replay, backward(replay, rows, rng_key, options)
        if rng_key.step == 2 and seen.setdefault("failed", rows) is rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return losses

    monkeypatch.setattr(Replay, "backward", full_once)
    settings = {"max_steps": 30, "eval_size": 0}
    run = train(callbacks=[lambda step: counts.append((seen["replay"].count > 0, step.retries))], **EXACT, **settings)
    assert counts[1:4] == [(True, 0), (False, 1), (False, 0)]
    assert counts[-1] == (True, 0)
    assert_as_on_a_cpu(train, run, **settings)


def test_no_room_to_record_is_a_retry(train, monkeypatch, fallbacks):
    def full(work, device, pool=None):
        if pool:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return record(work, device)

    record = graphs.record
    monkeypatch.setattr(graphs, "record", full)
    assert_as_on_a_cpu(train, train(**EXACT))
    assert not fallbacks


@pytest.mark.one_card(7, 5)
def test_fp16_lowers_its_scale_under_graphs(train, monkeypatch, replays):
    monkeypatch.setattr("snugfit.engine.step_runner.LossScale.first", classmethod(lambda cls, _: cls(2.0**26)))
    run, usual = train(precision="fp16"), train(out="usual", device="cpu")
    assert len(replays) > len(tiny.losses_of(run.path)) + 4
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(usual.path), rel=0.02)


def test_the_plan_counts_the_pool_and_a_tight_budget_goes_without(train, card, tmp_path, monkeypatch, replays):
    monkeypatch.setattr("snugfit.planning.memory.WARM_UP", 0)  # The pretend GPU has no workspaces.
    monkeypatch.setattr("snugfit.engine.tensor_store.SHARD_BYTES", 0)
    model = tiny.save_model(tmp_path / "wide", hidden_size=128, intermediate_size=512, num_hidden_layers=3)
    settings = {"model": model, "device": "cuda", "batch_size": 64, "max_steps": 3, "eval_size": 0, **EXACT}
    snugfit.plan(mixed_rows(), **settings)  # A process keeps its dropout masks, so the first plan starts from less.
    recorded, eager = (
        snugfit.plan(mixed_rows(), fixed_shapes=choice, **settings).peak_bytes for choice in (None, False)
    )
    assert recorded > 1.5 * eager
    for budget, expected in ((recorded, {True}), (eager, set())):
        card.reset(capability=card.capability)
        replays.clear()
        steps = []
        train(mixed_rows(), str(budget), memory=budget + 2**20, callbacks=[steps.append], **settings)
        assert (set(replays), sum(step.retries for step in steps)) == (expected, 0)
        assert budget / 2.5 < card.peak <= budget + 2**20
        assert not list(card.graphs)
