"""Run a contender in a process of its own, and measure it from outside."""

import importlib
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.data.rows import read_csv
from benchmarks.jobs import Job

MIB, GIB = 2**20, 2**30
# A child inherits its parent's peak memory, so the command runs under a small process that has imported nothing.
WATCHER = """
import resource, subprocess, sys
try:
    code = subprocess.call(sys.argv[2:], timeout=float(sys.argv[1]) or None)
except subprocess.TimeoutExpired:
    code = f"it did not finish in {float(sys.argv[1]):.0f} s"
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(code)
"""


@dataclass(frozen=True)
class Outcome:
    code: int
    stdout: str
    stderr: str
    peak_bytes: int
    seconds: float


def watch(*arguments, seconds: float = 0, python: str | None = None) -> Outcome:
    """Run Python with these arguments; return its output, wall time and peak resident memory."""
    start = time.perf_counter()
    command = [sys.executable, "-c", WATCHER, str(seconds), python or sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    stdout, _, peak = done.stdout.rstrip().rpartition("\n")
    return Outcome(done.returncode, stdout, done.stderr, int(peak), time.perf_counter() - start)


def run_python(*arguments, python: str | None = None) -> Outcome:
    """As `watch`, but a failure ends the benchmark."""
    outcome = watch(*arguments, python=python)
    if outcome.code:
        raise SystemExit(outcome.stderr.strip() or f"The command ended with exit code {outcome.code}.")
    return outcome


def run_snugfit(*arguments) -> Outcome:
    return run_python("-m", "snugfit", *arguments)


def budget_bytes(budget: str) -> int:
    """Of a value of --memory, such as 2GiB."""
    from snugfit import Execution  # A peer's process runs this module, and must not pay for snugfit's memory.

    return Execution(memory=budget).memory


def measure(contender: str, job: Job, seconds: float = 0, **options) -> dict:
    """Rows a second, peak memory and scores of `peer` or `ours` on a job; or the error that ended it."""
    outcome = watch(
        "-m", "benchmarks.harness", contender, json.dumps(asdict(job)), json.dumps(options), seconds=seconds
    )
    if outcome.code:
        return {"error": (outcome.stderr.strip() or f"exit code {outcome.code}").splitlines()[-1]}
    result = json.loads(outcome.stdout.splitlines()[-1])
    ticks, rows = result.pop("ticks"), len(read_csv(job.train))
    per_epoch = math.ceil(rows / job.batch_size)
    timed = sum(min(job.batch_size, rows - n % per_epoch * job.batch_size) for n in range(job.warm_steps, len(ticks)))
    speed = timed / (ticks[-1] - ticks[job.warm_steps - 1])
    return {"speed": speed, "peak_bytes": outcome.peak_bytes, "seconds": outcome.seconds, **result}


def measure_or_exit(contender: str, job: Job, **options) -> dict:
    result = measure(contender, job, **options)
    if "error" in result:
        raise SystemExit(f"{contender} failed on {job.model}: {result['error']}")
    print(f"{contender} {options}: {result['speed']:.2f} rows/s, {result['peak_bytes'] / GIB:.2f} GiB", flush=True)
    return result


def _work(contender: str, job: Job, options: dict) -> dict:
    import torch

    if cap := options.pop("allocator_cap", None):
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    with tempfile.TemporaryDirectory() as folder:
        result = importlib.import_module(f"benchmarks.{contender}").run(job, str(Path(folder) / "run"), **options)
    if torch.cuda.is_available():
        result["peak_bytes"] = torch.cuda.max_memory_reserved()
    return result


if __name__ == "__main__":
    print(json.dumps(_work(sys.argv[1], Job(**json.loads(sys.argv[2])), json.loads(sys.argv[3]))))
