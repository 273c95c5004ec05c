"""Every GPU check and benchmark, with no network, downloaded model or data.

Each result is printed and added to a file as soon as it is known.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch

import snugfit
from benchmarks import gpu_jobs
from benchmarks.command import runner
from benchmarks.harness import GIB, budget_bytes, measure, watch
from benchmarks.jobs import Job

SMALL_GPU = int(3.81 * GIB)
# What is still running after this long in a part is stopped, and reported as such.
PART_SECONDS = 450
# Times the speed of Trainer on an H100.
TARGETS = {"distilbert": 5, "deberta-v3-small": 4, "t5-small": 3, "smollm2-135m": 3, "t5-base": 2, "llama-1b": 1}
CHECKS = [
    *(f"gpu/test_{name}.py" for name in ("kernels", "tasks", "graphs", "devices")),
    "api/test_fit.py",
    "speedups/test_speedups.py",
    "speedups/test_fixed_shapes.py",
    "speedups/test_language_parity.py",
    "training/test_training.py",
    "training/test_partial_training.py",
    "tasks/test_language_training.py",
    "tasks/test_spans.py",
    "tasks/test_tasks.py",
    "distributed/test_one_rank.py",
    "engine/test_recovery.py",
]
# Takes all but this many bytes of the GPU on the first line of its input, and lets go on the second.
TENANT = """
import sys, torch
torch.zeros(1, device="cuda"); print(flush=True)
leave = int(input())
held = torch.empty(torch.cuda.mem_get_info()[0] - leave, dtype=torch.uint8, device="cuda"); print(flush=True)
input()
"""


@dataclass
class Part:
    """It `passes` unless snugfit fails a check or a job. A speed target that is missed is only reported."""

    name: str
    folder: Path
    out: Path
    started: float = field(default_factory=time.monotonic)
    passes: bool = True
    reports: list[dict] = field(default_factory=list)

    @property
    def seconds_left(self) -> float:
        return max(1, PART_SECONDS - (time.monotonic() - self.started))

    def job(self, name: str) -> Job:
        return gpu_jobs.job(self.folder, name)

    def report(self, passed: bool = True, **result) -> None:
        self.passes &= passed
        if not passed:
            result["passed"] = False
        self.reports.append(result)
        line = json.dumps({"part": self.name, **result})
        print(line, flush=True)
        with self.out.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def measure(self, label: str, contender: str, job: Job, seconds: float = PART_SECONDS, **options) -> dict:
        result = measure(contender, job, min(seconds, self.seconds_left), **options)
        shown = result if "error" in result else _figures(result)
        self.report(contender != "ours" or "error" not in result, job=Path(job.model).name, run_by=label, **shown)
        return result


def _figures(result: dict) -> dict:
    found = {"rows_a_second": result["speed"], "peak_gib": result["peak_bytes"] / GIB, "seconds": result["seconds"]}
    return {name: round(value, 2) for name, value in found.items()}


def contenders(name: str) -> tuple[str, dict, dict]:
    """The peer, its options, and snugfit's settings."""
    kind, grouped = gpu_jobs.CONFIGS[name]["model_type"], {"sampling": "group_by_length"}
    if kind == "t5":
        return "language_peer", grouped, {"max_target_length": 16}
    if kind == "llama":
        return "language_peer", grouped | {"lora": True}, {"lora": True, "lr": 1e-4}
    return "peer", grouped, {}


def compare(part: Part, name: str, with_liger: bool = False) -> None:
    job, (peer, options, settings) = part.job(name), contenders(name)
    ours = part.measure("snugfit", "ours", job, **settings)
    peers = [part.measure("Trainer, length-grouped", peer, job, **options)]
    if peer == "peer":  # On short rows, padding costs it nothing and grouping a little.
        peers.append(part.measure("Trainer", peer, job))
    if with_liger and find_spec("liger_kernel"):
        peers.append(part.measure("Trainer with Liger", peer, job, liger=True, **options))
    elif with_liger:
        part.report(job=name, run_by="Trainer with Liger", error="it needs: pip install liger-kernel")
    if "speed" in ours and (ran := [result for result in peers if "speed" in result]):
        times = ours["speed"] / max(result["speed"] for result in ran)
        memory = ours["peak_bytes"] / min(result["peak_bytes"] for result in ran)
        part.report(
            job=name, times_the_speed=round(times, 2), h100_target=TARGETS[name], times_the_memory=round(memory, 2)
        )


def speed(part: Part) -> None:
    for name in ("distilbert", "deberta-v3-small", "t5-small", "smollm2-135m"):
        compare(part, name)


def t5(part: Part) -> None:
    compare(part, "t5-base")


def llama(part: Part) -> None:
    compare(part, "llama-1b", with_liger=True)


def compiled(part: Part) -> None:
    """Trainer with torch_compile, on the jobs that it can compile in the time."""
    for name in ("distilbert", "deberta-v3-small"):
        peer, options, _ = contenders(name)
        part.measure("Trainer with torch_compile", peer, part.job(name), 120, compiled=True, **options)


def founding(part: Part) -> Job:
    """Three epochs, and then a test."""
    job = part.job("deberta-v3-small")
    return replace(job, steps=None, warm_steps=1, test=job.train)


def command(part: Part) -> None:
    """From the start of the process to its end. A first run on a card also tries and compiles the kernels."""
    empty = {"SNUGFIT_CACHE": f"{part.folder}/first/tokens", "TRITON_CACHE_DIR": f"{part.folder}/first/triton"}
    peer = part.measure("Trainer", "peer", founding(part), sampling="group_by_length")
    for label in ("snugfit, first run", "snugfit, second run"):
        with patch.dict(os.environ, empty):
            ours = part.measure(label, "ours", founding(part))
        if "seconds" in ours.keys() & peer.keys():
            part.report(run_by=label, share_of_the_time=round(ours["seconds"] / peer["seconds"], 2), h100_target=0.5)


def budgets(part: Part) -> None:
    """DeBERTa-v3-small at batch 128 on a small GPU, and in the least that snugfit says it needs."""
    job = founding(part)
    least = least_budget(job)
    cases = [
        ("Trainer, capped at 3.81 GiB", "peer", {"allocator_cap": SMALL_GPU}, None),
        ("snugfit, capped at 3.81 GiB", "ours", {"allocator_cap": SMALL_GPU}, SMALL_GPU),
    ]
    for budget in ("1.25GiB", least):
        cases.append((f"snugfit, --memory {budget}", "ours", {"memory": budget}, budget_bytes(budget)))

    def run(label: str, contender: str, options: dict, limit: int | None) -> None:
        peak = part.measure(label, contender, job, **options).get("peak_bytes", 0)
        if limit and peak > limit:
            part.report(False, run_by=label, error="it went over its budget")

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(lambda case: run(*case), cases))


def least_budget(job: Job) -> str:
    options = ["--model", job.model, "--batch-size", job.batch_size, "--eval-size", 0, "--memory", "8MiB"]
    return re.search(
        r"least that works is --memory (\S+B)", watch("-m", "snugfit", "plan", job.train, *options).stderr
    )[1]


def tenant(part: Part) -> None:
    """Another process takes the GPU's memory from step 3 to step 8. Graphs hold theirs, so this runs without."""
    job = founding(part)
    other = subprocess.Popen([sys.executable, "-c", TENANT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def intrude(step: snugfit.Step) -> None:
        if step.step == 3:
            torch.cuda.empty_cache()
            print(300 * 2**20, file=other.stdin, flush=True)
            other.stdout.readline()
        elif step.step == 8:
            other.communicate("\n")

    def run(*callbacks) -> list[snugfit.Step]:
        steps = []
        with tempfile.TemporaryDirectory() as out:
            settings = {"batch_size": 128, "max_steps": 40, "precision": "fp32", "lr": 1e-5, "eval_size": 0}
            settings |= {"fixed_shapes": False}
            snugfit.train(
                job.train, model=job.model, out=out, callbacks=[steps.append, *callbacks], quiet=True, **settings
            )
        return steps

    try:
        calm = run()
        other.stdout.readline()
        disturbed = run(intrude)
    finally:
        other.kill()
    retries = {step.step: step.retries for step in disturbed if step.retries}
    worst = max(abs(a.loss / b.loss - 1) for a, b in zip(calm, disturbed, strict=True))
    part.report(bool(retries) and worst < 1e-4, retries_by_step=retries, losses_differ_by=worst)


def checks(part: Part) -> None:
    """The tests that take a device. Each file has a process, and the kernels are compiled once for them all."""
    environment = os.environ | {"SNUGFIT_TEST_DEVICE": "cuda", "OMP_NUM_THREADS": "1"}

    def run(name: str) -> None:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
        try:
            done = subprocess.run(
                [*command, f"tests/{name}"], env=environment, capture_output=True, text=True, timeout=part.seconds_left
            )
        except subprocess.TimeoutExpired:
            part.report(False, tests=name, error="out of time")
            return
        said = done.stdout[-4000:] if done.returncode else done.stdout.splitlines()[-1]
        part.report(not done.returncode, tests=name, result=said)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, CHECKS))


PARTS = {part.__name__: part for part in (checks, budgets, speed, t5, llama, command, compiled, tenant)}
BLOCKS = {}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("gpu-results.jsonl"), help="Default: gpu-results.jsonl.")


def run(names: list[str], out: Path) -> Iterator[tuple[str, dict]]:
    if not torch.cuda.is_available():
        sys.exit("This command needs a CUDA device.")
    with tempfile.TemporaryDirectory() as folder:
        # Where the libraries cannot cache their bytecode, each of the many processes would compile them again.
        os.environ |= {
            "PYTHONPYCACHEPREFIX": f"{folder}/bytecode",
            "PYTHONDONTWRITEBYTECODE": "",
            "HF_HUB_OFFLINE": "1",
        }

        def run_part(name: str) -> tuple[str, dict]:
            part = Part(name, Path(folder), out)
            PARTS[name](part)
            card = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
            part.report(part.passes, ended_on=card, seconds=round(time.monotonic() - part.started))
            return name, {"passed": part.passes, "reports": part.reports}

        together = [name for name in names if name in ("checks", "budgets")]
        with ThreadPoolExecutor() as pool:
            yield from pool.map(run_part, together)
        # The others are timed, or fill the GPU, so each runs alone.
        yield from (run_part(name) for name in names if name not in together)


if __name__ == "__main__":
    sys.exit(runner.run("gpu", sys.argv[1:]))
