import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest

import snugfit
from benchmarks.harness import watch
from snugfit import Execution
from snugfit.config import values
from snugfit.planning.memory import training_footprint
from snugfit.planning.planner import Planner
from snugfit.runtime import host
from snugfit.runtime.device import Device
from tests import tiny, tiny_language

MIB = 2**20


def planner(budget):
    def footprint(microbatch):
        activations = max(microbatch.tokens, 100) * MIB / (4 if microbatch.recompute else 1)
        return training_footprint(
            100 * MIB, 5 * MIB, "adamw", microbatch.offload, activations, other=0, device=Device("cpu")
        )

    return Planner(footprint, step_cost=3000, device=Device("cpu"), budget=budget * MIB)


def test_larger_micro_batches_are_taken_only_where_they_fit():
    roomy, tight = (replace(planner(budget), gains_from_size=True).memory_plan(Execution()) for budget in (8000, 1000))
    assert (roomy.microbatches[0].tokens, planner(8000).memory_plan(Execution()).microbatches[0].tokens) == (3000, 1024)
    assert tight.fits
    assert tight.microbatches[0].tokens < 1024


@pytest.mark.parametrize(
    ("family", "changes", "is_large"),
    [("t5", {}, True), ("gpt2", {}, True), ("gpt2", {"num_hidden_layers": 7}, False), ("llama", {}, False)],
)
def test_only_models_that_gain_from_it_take_larger_micro_batches(family, changes, is_large, tmp_path):
    model = tiny_language.save_model(tmp_path / "model", family, **changes)
    plan = snugfit.plan(tiny_language.pairs(400), model=model, batch_size=400, eval_size=0, estimate=True, device="cpu")
    assert (plan.micro_tokens > 1024) == is_large


def test_less_memory_takes_lower_rungs_and_each_fits():
    fits = [planner(budget).memory_plan(Execution()) for budget in (4000, 1000, 600, 350, 250)]
    assert all(fit.fits for fit in fits)
    assert all(a.footprint.peak > b.footprint.peak for a, b in pairwise(fits))
    ways = [(fit.microbatches[0].recompute, fit.microbatches[0].offload) for fit in fits]
    assert (ways[0], ways[1], ways[-1]) == ((False, False), (False, False), (True, True))
    assert not planner(200).memory_plan(Execution()).fits


def test_what_the_user_sets_is_kept_but_recovery_may_use_anything():
    microbatches = planner(4000).memory_plan(Execution(micro_tokens=2000, recompute=False, offload=False)).microbatches
    assert (microbatches[0].tokens, microbatches[0].recompute, microbatches[0].offload) == (2000, False, False)
    assert (microbatches[-1].tokens, microbatches[-1].recompute, microbatches[-1].offload) == (1, True, True)


@pytest.mark.parametrize(("text", "size"), [("2GiB", 2**31), ("1.5 gb", 15 * 10**8), ("512Mi", 2**29), (2**30, 2**30)])
def test_sizes(text, size):
    assert values.size(text) == size <= values.size(values.show_size(size))


def test_times():
    assert [values.duration(text) for text in ("11h", "1h30m", "90s", "10min", 5)] == [39_600, 5400, 90, 600, 5]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


V2 = {
    "proc/self/cgroup": "0::/jobs/one\n",
    "sys/fs/cgroup/jobs/one/memory.max": "max\n",
    "sys/fs/cgroup/jobs/one/memory.current": "10\n",
    "sys/fs/cgroup/jobs/memory.max": "1000\n",
    "sys/fs/cgroup/jobs/memory.current": "700\n",
    "sys/fs/cgroup/jobs/memory.stat": "anon 500\ninactive_file 200\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
}


@pytest.mark.parametrize("files", [V2, V1_IN_A_CONTAINER])
def test_free_memory_honours_cgroups(tmp_path, files):
    assert host.available(tmp_path) > MIB
    write(tmp_path, files)
    assert host.available(tmp_path) == 500


def test_only_a_kill_in_our_own_cgroup_and_boot_is_evidence(tmp_path):
    boot, ours = "proc/sys/kernel/random/boot_id", "sys/fs/cgroup/jobs/one/memory.events"
    write(tmp_path, V2 | {boot: "a", "proc/vmstat": "oom_kill 3\n", ours: "oom_kill 0\n"})
    before = host.kill_counts(tmp_path)
    for change, killed in [
        ({"proc/vmstat": "oom_kill 4\n"}, False),
        ({ours: "oom_kill 1\n"}, True),
        ({boot: "b"}, False),
    ]:
        write(tmp_path, change)
        assert host.killed_since(before, tmp_path) == killed


def test_plan_adds_up_and_writes_nothing(cli, data, model, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.api.planning._TIMING_SECONDS", 0.1)
    code, out, _ = cli("plan", data, "--model", model, "--epochs", 2, "--batch-size", 8, "--json")
    plan = json.loads(out)
    assert (code, plan["steps"], plan["measured"], plan["fits"]) == (0, 10, True, True)
    assert plan["optimizer_bytes"] == 2 * plan["weights_bytes"] == 2 * plan["gradients_bytes"]
    assert plan["seconds"] > 0
    assert list(tmp_path.iterdir()) == [data]


@pytest.fixture
def giant(tmp_path):
    """A config and a tokenizer, with no weights to read."""
    sizes = {"hidden_size": 16_384, "intermediate_size": 65_536, "num_hidden_layers": 100}
    tiny.config("bert", **sizes).save_pretrained(tmp_path / "giant")
    tiny.tokenizer().save_pretrained(tmp_path / "giant")
    return tmp_path / "giant"


@pytest.mark.parametrize("where", [{}, {"device": "cuda:7", "memory": "24GiB"}])
def test_a_model_too_large_to_load_is_planned_from_its_config(data, giant, where):
    plan = snugfit.plan(data, model=giant, **where)
    assert (plan.fits, plan.measured) == (False, False)
    assert plan.weights_bytes == pytest.approx(4 * 100 * 12 * 16_384**2, rel=0.01)


def test_a_refusal_comes_before_the_weights_and_prices_recipe_changes(giant, tmp_path):
    with pytest.raises(snugfit.BudgetError, match=r"(?s)least that works is --memory.*--optimizer sgd: \d"):
        snugfit.train(tiny.rows(), model=giant, out=tmp_path / "run", device="cpu", offload=False)


@pytest.mark.slow
def test_the_least_budget_named_in_a_refusal_holds_when_measured_from_outside(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 4, "max_position_embeddings": 512}
    model = tiny.save_model(tmp_path / "model", **sizes)
    data = tiny.write_csv(tmp_path / "long.csv", [{**row, "text": "w1 " * 500} for row in tiny.rows(8)])
    command = ["-m", "snugfit", "train", data, "--model", model, "--test", data, "--out", tmp_path / "run"]
    command += ["--max-steps", 2, "--checkpoint-every", 1, "--device", "cpu", "--memory"]
    refused = watch(*command, "300MiB")
    assert refused.code == 2
    assert "--max-length 128: " in refused.stderr
    least = re.search(r"--memory (\S+B)", refused.stderr)[1]
    done = watch(*command, least)
    assert done.code == 0, done.stderr
    assert done.peak_bytes <= values.size(least)
