"""Fixed shapes, packed and padded. Here it runs on the CPU; scripts/test-xla runs these tests on XLA."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from snugfit.batching import Cost, Shapes, buckets, cut
from snugfit.runs.folder import RunFolder
from snugfit.runtime.program import Program
from tests import tiny, tiny_language
from tests.distributed import scenarios
from tests.distributed.test_processes import finished, torchrun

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


@pytest.mark.parametrize("family", ["bert", "t5", "llama"])
def test_xla_compiles_little_and_reads_nothing_back_in_a_pass(train, device, tmp_path, family):
    if device != "xla":
        pytest.skip("this needs XLA: scripts/test-xla")
    from torch_xla.debug import metrics

    def counts():
        reads = [name for name in metrics.counter_names() if name.startswith("aten::")]
        return (metrics.metric_data("CompileTime") or [0])[0], sum(map(metrics.counter_value, reads))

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
