"""Fixed shapes, packed and padded. Here it runs on the CPU; scripts/test-xla runs these tests on XLA."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import snugfit
from snugfit.batching import Cost, Shapes, buckets, cut
from snugfit.engine.fallback import MicrobatchConfig, OomFallback
from snugfit.generation import fixed_steps
from snugfit.models.source import Head
from snugfit.planning.planner import MemoryPlan
from snugfit.runs.folder import RunFolder
from snugfit.runtime.program import Program
from snugfit.speedups.fixed import Fixed
from tests import tiny, tiny_architectures, tiny_language
from tests.distributed import scenarios
from tests.distributed.test_processes import finished, torchrun
from tests.generation.test_generation import RULES, TEXTS, restless

PLAIN = {"optimizer": "sgd", "lr": 0.05, "precision": "fp32", "epochs": 1, "warmup": 0, "keep_best": False}
NUMBERS = [
    {"text": row["text"], "score": len(row["text"]) / 7} for row in {row["text"]: row for row in tiny.rows()}.values()
]
JOBS = {
    "bert": (tiny.rows(), {"class_weights": "red=3", "label_smoothing": 0.1}),
    "deberta-v3": (NUMBERS, {}),
    "modernbert": (tiny.tagged(words=20), {"label_smoothing": 0.1}),
    "roberta": (tiny.questions(words=20), {"max_length": 32, "label_smoothing": 0.1}),
    "t5": (tiny_language.pairs(), {}),
    "llama": (tiny_language.pairs(), {"lora": True, "metric": "f1"}),
    "distilbert": tiny_language.rows_for("distilbert"),
}


def weights(folder):
    stored = load_file(folder / "model" / "model.safetensors")
    return torch.cat([stored[name].flatten() for name in sorted(stored)])


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("family", JOBS)
def test_losses_updates_and_scores_are_those_of_the_usual_path(train, tmp_path, family, packed):
    rows, settings = JOBS[family]
    save = tiny_language.save_model if family in ("t5", "llama", "distilbert") else tiny.save_model
    settings = PLAIN | settings | {"model": save(tmp_path / "base", family), "test": rows[:9]}
    run = train(rows, fixed_shapes=True, micro_tokens=None if packed else 120, speedups=packed, **settings)
    assert ("packing" in RunFolder(run.path).record().speedups) == packed
    usual, start = (train(rows, str(lr), **settings | {"device": "cpu", "lr": lr}) for lr in (0.05, 1e-30))
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(usual.path), rel=1e-4)
    assert tiny.distance(weights(run.path) - weights(start.path), weights(usual.path) - weights(start.path)) < 1e-4
    for split, scores in usual.metrics.items():
        assert run.metrics[split] == pytest.approx(scores, rel=1e-3, abs=1e-5)


def test_adamw_resumes_on_fixed_shapes(train):
    train(fixed_shapes=True, precision="fp32", stop_after=1e-3)
    run, usual = train(resume=True), train(out="usual", device="cpu")
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(usual.path), rel=1e-4)


def test_half_precision_is_near(train):
    run, usual = train(fixed_shapes=True, precision="bf16"), train(out="usual", device="cpu")
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(usual.path), rel=0.03)


def mixed_rows():
    return [row | {"text": row["text"] + " w1" * (n * 7 % 50) * (n % 4 == 0)} for n, row in enumerate(tiny.rows(150))]


@pytest.mark.parametrize("tokens", [200, None])
def test_an_epoch_meets_three_shapes(train, monkeypatch, device, tokens):
    if device.startswith("cuda"):
        pytest.skip("on CUDA only the graphs have fixed shapes")
    shapes, run = set(), Program.run
    monkeypatch.setattr(Program, "run", lambda program, device: shapes.add(program.shape) or run(program, device))
    train(mixed_rows(), fixed_shapes=True, micro_tokens=tokens, epochs=1, eval_size=0)
    assert len(shapes) == 3


def counts():
    """XLA's compilations, and the operators that it left to the host."""
    from torch_xla.debug import metrics

    reads = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return (metrics.metric_data("CompileTime") or [0])[0], sum(map(metrics.counter_value, reads))


@pytest.mark.parametrize("family", ["bert", "t5", "llama"])
def test_xla_compiles_little_and_reads_nothing_back_in_a_pass(train, device, tmp_path, family):
    if device != "xla":
        pytest.skip("this needs XLA: scripts/test-xla")
    base = (tiny.save_model if family == "bert" else tiny_language.save_model)(
        tmp_path / "base", family, num_hidden_layers=1
    )
    rows = [{"prompt": row["text"], "completion": row["label"]} for row in mixed_rows()]
    seen, first = [], counts()
    settings = {"model": base, "epochs": 3, "micro_tokens": 300, "max_length": 60}
    settings["eval_size"] = 0 if family == "t5" else 0.25  # Writing has shapes of its own.
    train(mixed_rows() if family == "bert" else rows, callbacks=[lambda _: seen.append(counts())], **settings)
    after_an_epoch = seen[len(seen) // 3 - 1]
    print(f"{family}: {after_an_epoch[0] - first[0]} compilations")
    assert after_an_epoch[0] - first[0] <= 8
    assert seen[-1] == (after_an_epoch[0], first[1])


HOWS = [{}, {"beams": 3}, {"temperature": 1.5, "top_p": 0.9}]


def on_fixed_shapes(folder, device="cpu"):
    """A saved model, loaded as it is on XLA."""
    run = snugfit.load(folder, device=device)
    if device != "xla":
        predictor = run._predictor
        memory = replace(predictor.room.memory, family=None, kernels=None, shapes=Shapes(((), ()), 256, 4096, 64))
        network = Fixed.of(predictor.vocabulary.model, memory.device, memory.cost)
        room, vocabulary = replace(predictor.room, memory=memory), replace(predictor.vocabulary, network=network)
        run._predictor = replace(predictor, room=room, vocabulary=vocabulary)
    return run


@pytest.fixture
def passes(monkeypatch):
    """The ids that each pass with a fixed cache reads, and the bytes of that cache."""
    seen, fetch, run = [], fixed_steps.FixedSteps._fetch, fixed_steps.FixedSteps._run

    def noting_ids(steps, **inputs):
        seen.append([tuple(inputs.get("decoder_input_ids", inputs.get("input_ids")).shape)])
        return run(steps, **inputs)

    def noting_cache(steps, rows):
        seen[-1].append(sum(2 * 4 * layer.keys.numel() for layer in steps.layers))
        fetch(steps, rows)

    monkeypatch.setattr(fixed_steps.FixedSteps, "_run", noting_ids)
    monkeypatch.setattr(fixed_steps.FixedSteps, "_fetch", noting_cache)
    return seen


@pytest.mark.parametrize("family", ["flan-t5", "bart", "gpt2", "llama", "qwen2"])
def test_the_fixed_cache_writes_what_the_usual_path_does(tmp_path, device, monkeypatch, passes, family):
    restless(tmp_path, family, **RULES if family == "llama" else {})
    monkeypatch.delattr(fixed_steps.Rereading, "_read")
    run, usual = on_fixed_shapes(tmp_path, device), snugfit.load(tmp_path, device="cpu")
    for how in HOWS:
        passes.clear()
        assert run.predict(TEXTS, max_new_tokens=16, **how) == usual.predict(TEXTS, max_new_tokens=16, **how)
        assert len(passes) > 5
        assert {shape for shape, _ in passes[1:]} == {(8 * how.get("beams", 1), 1)}
        assert len({size for _, size in passes}) == 1


def test_the_fixed_cache_fits_the_plan_and_the_positions(tmp_path, monkeypatch, passes):
    restless(tmp_path, "gpt2", suppress_tokens=[*range(7), *range(10, 100, 12)])
    texts, limit = ["x" * 250, "y" * 130, *TEXTS * 3], 1000
    expected = snugfit.load(tmp_path, device="cpu").predict(texts, max_new_tokens=20, beams=2)
    monkeypatch.setattr(MemoryPlan, "fallback", lambda plan: OomFallback([MicrobatchConfig(limit, limit)], plan.device))
    run = on_fixed_shapes(tmp_path)
    assert run.predict(texts, max_new_tokens=20, beams=2) == expected
    batches = [(shape, size) for shape, size in passes if shape[1] > 1]
    assert [length for (_, length), _ in batches][:2] == [256, 256]
    assert 1 < batches[-2][0][0] < 16
    memory = run._predictor.room.memory
    assert all(memory.cost_within(size) < limit for _, size in batches)


@pytest.mark.parametrize("kind", ["gpt_neo", "llama"])
def test_a_model_that_takes_no_fixed_cache_reads_its_rows_again(tmp_path, monkeypatch, capsys, kind):
    folder = tiny_architectures.save_model(tmp_path, Head.CAUSAL, kind, initializer_range=0.5)
    expected = snugfit.load(folder, device="cpu").predict(TEXTS, max_new_tokens=5)
    monkeypatch.delattr(fixed_steps.FixedSteps, "advance")
    assert on_fixed_shapes(folder).predict(TEXTS, max_new_tokens=5) == expected
    assert "takes no KV cache" in capsys.readouterr().err


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_xla_compiles_nothing_from_token_to_token(tmp_path, device, passes, family, beams):
    if device != "xla":
        pytest.skip("this needs XLA: scripts/test-xla")
    restless(tmp_path, family, min_new_tokens=30)
    run = snugfit.load(tmp_path, device=device)
    first = counts()
    run.predict(TEXTS, max_new_tokens=17, beams=beams)
    warm = counts()
    run.predict([text.upper() for text in TEXTS[:5]], max_new_tokens=30, beams=beams)
    print(f"{family}: {warm[0] - first[0]} compilations")
    assert len(passes) == 47
    assert warm[0] - first[0] <= 3
    assert counts() == warm


def test_two_processes_on_xla(device, tmp_path):
    if device != "xla":
        pytest.skip("this needs XLA: scripts/test-xla")
    scenarios.make_models(tmp_path)
    assert "passed on_xla" in finished(torchrun(tmp_path, "on_xla"))


def test_buckets_leave_the_least_padding_and_a_cut_fits_its_shape():
    lengths = np.array([5] * 50 + [14] * 50 + [30] * 2 + [61])
    assert buckets(lengths, 3) == (8, 16, 61)
    cost = Cost(padded=1, shapes=Shapes(((8, 16, 61),), longest=100, tokens=128, rows=12))
    parts = cut(lengths[:, None], cost, 999)
    assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
    assert {cost.shape_for(lengths[part, None], 999) for part in parts} == {(2, 61), (8, 16), (12, 8)}
    assert all(len(part) <= cost.shape_for(lengths[part, None], 999)[0] for part in parts)
    assert [cost.shape_for(np.array([[length]]), 64) for length in (3, 62, 70)] == [(8, 8), (1, 64), (1, 100)]
