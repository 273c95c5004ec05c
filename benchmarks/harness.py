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

from benchmarks.jobs import Job, read_csv

GIB = 2**30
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


def watch(*arguments, seconds: float = 0) -> Outcome:
    """Run Python with these arguments; return its output, wall time and peak resident memory."""
    start = time.perf_counter()
    command = [sys.executable, "-c", WATCHER, str(seconds), sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    stdout, _, peak = done.stdout.rstrip().rpartition("\n")
    return Outcome(done.returncode, stdout, done.stderr, int(peak), time.perf_counter() - start)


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


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)


def run_parts(*parts) -> None:
    """Run those that the command line names, or all. Each takes a scratch folder."""
    by_name = {part.__name__: part for part in parts}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or by_name:
            by_name[name](Path(folder))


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
