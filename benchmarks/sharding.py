"""Sharded runs on CPU processes: speed beside Trainer's FSDP, plans against peaks, and a model over the budget."""

import json
import socket
import statistics
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks import jobs, markdown
from benchmarks.data.rows import records, write_jsonl
from benchmarks.harness import GIB, MIB, budget_bytes, measure_or_exit, run_python, run_snugfit
from benchmarks.jobs import Job
from benchmarks.memory import joined_tweets

BATCH, STEPS, ROUNDS = 32, 12, 2
# SmolLM2's 3 key/value heads cannot be split in two.
SMALL_LLAMA = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}
LARGE_LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 80, "num_attention_heads": 16}
# The model, --shard, the processes and further flags.
PLANS = [
    ("DistilBERT", "fsdp", 2, []),
    ("SmolLM2-135M", "fsdp", 2, []),
    ("SmolLM2-135M", "fsdp", 4, []),
    ("SmolLM2-135M", "fsdp", 2, ["--lora"]),
    ("Llama, 123M", "tensor", 2, []),
    *(("Llama, 123M", f"zero{stage}", 2, []) for stage in (1, 2, 3)),
]
# The processes, the budget of each, and further flags.
CEILINGS = [(3, "3.1GiB", ["--lora"])]


def speed(folder: Path) -> dict:
    """The contenders alternate, since the machine's speed drifts."""
    job, ours, peer = Job(jobs.DISTILBERT, jobs.founding_split(folder), BATCH, steps=STEPS), [], []
    for _ in range(ROUNDS):
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nproc-per-node=2"]
        said = run_python("-m", "torch.distributed.run", *meeting, "-m", __name__, json.dumps(asdict(job))).stdout
        ticks = json.loads(next(line for line in said.splitlines() if line.startswith('{"ticks"')))["ticks"]
        peer.append(BATCH * STEPS / (ticks[-1] - ticks[job.warm_steps - 1]))
        ours.append(measure_or_exit("ours", job, device="cpu", processes=2, shard="fsdp")["speed"])
    return {"ours": ours, "peer": peer, "ratio": statistics.mean(ours) / statistics.mean(peer)}


def _as_peer(job: Job) -> None:
    """Accelerate shards only on accelerators, so it is told of some while Trainer sets it up."""
    import transformers
    from accelerate import DistributedType, PartialState
    from torch.distributed.fsdp import FSDPModule

    from benchmarks import peer

    class Sharding(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            PartialState().distributed_type = DistributedType.MULTI_GPU
            super().create_accelerator_and_postprocess()

        def save_model(self):
            assert any(isinstance(part, FSDPModule) for part in self.model.modules())

    options = {"fsdp": True, "fsdp_config": {"version": 2}, "use_cpu": True, "ddp_backend": "gloo"}
    with tempfile.TemporaryDirectory() as out:
        result = peer.run(Job(**asdict(job) | {"batch_size": job.batch_size // 2}), out, trainer=Sharding, **options)
    if PartialState().is_main_process:
        print("\n" + json.dumps(result), flush=True)


def _llama(folder: Path, sizes: dict) -> str:
    """With random weights, stored in bf16 as such models are."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=49_152, num_key_value_heads=4, tie_word_embeddings=True, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(jobs.SMOLLM).save_pretrained(folder)
    return str(folder)


def _chats(folder: Path, count: int) -> Path:
    return write_jsonl(folder / "chats.jsonl", records("chat/gsm8k-train.jsonl")[:count])


def _run(folder: Path, *options: object) -> dict:
    """The whole command. The peak is that of the largest process."""
    options = (*options, "--epochs", 1, "--device", "cpu", "--out", folder / "run")
    plan = json.loads(run_snugfit("plan", *options, "--json").stdout)
    peak = run_snugfit("train", *options, "--overwrite").peak_bytes
    found = {"parameters": plan["parameters"], "peak_mib": peak / MIB, "memory_error": plan["peak_bytes"] / peak - 1}
    print(options, found, flush=True)
    return found


def plans(folder: Path) -> dict:
    tweets, chats = [joined_tweets(folder, 1, 160), "--batch-size", 32], [_chats(folder, 20), "--batch-size", 8]
    given = {"DistilBERT": [*tweets, "--model", jobs.DISTILBERT], "SmolLM2-135M": [*chats, "--model", jobs.SMOLLM]}
    given["Llama, 123M"] = [*chats, "--model", _llama(folder / "llama", SMALL_LLAMA)]
    runs = [
        {"model": name, "flags": f"--shard {way} --processes {count} {' '.join(flags)}".strip()}
        | _run(folder, *given[name], "--shard", way, "--processes", count, "--memory", "4GiB", *flags)
        for name, way, count, flags in PLANS
    ]
    return {"runs": runs}


def ceiling(folder: Path) -> dict:
    given = [_chats(folder, 6), "--batch-size", 4, "--model", _llama(folder / "llama", LARGE_LLAMA), "--shard", "fsdp"]
    runs = [
        {"flags": f"--processes {count} {' '.join(flags)}", "budget_mib": budget_bytes(budget) / MIB}
        | _run(folder, *given, "--processes", count, "--memory", budget, *flags)
        for count, budget, flags in CEILINGS
    ]
    return {"runs": runs}


def speed_table(figures: dict) -> str:
    found = figures["speed"]
    rates = [", ".join(f"{rate:.1f}" for rate in found[name]) for name in ("peer", "ours")]
    return markdown.table(["Trainer, rows/s", "snugfit, rows/s", "Ratio"], [[*rates, f"{found['ratio']:.2f}"]])


def plans_table(figures: dict) -> str:
    rows = [
        [run["model"], f"`{run['flags']}`", f"{run['peak_mib']:.0f}", f"{run['memory_error']:+z.0%}"]
        for run in figures["plans"]["runs"]
    ]
    return markdown.table(["Model", "Flags", "Peak, MiB", "Error of the plan"], rows)


def ceiling_table(figures: dict) -> str:
    rows = []
    for run in figures["ceiling"]["runs"]:
        sizes = 4 * run["parameters"], run["budget_mib"] * MIB, run["peak_mib"] * MIB
        rows.append([f"`{run['flags']}`", *(f"{size / GIB:.2f}" for size in sizes)])
    return markdown.table(["Flags", "Weights in fp32, GiB", "`--memory`, GiB", "Peak, GiB"], rows)


PARTS = {"speed": speed, "plans": plans, "ceiling": ceiling}
BLOCKS = {"speed": speed_table, "plans": plans_table, "ceiling": ceiling_table}

if __name__ == "__main__":
    _as_peer(Job(**json.loads(sys.argv[1])))
