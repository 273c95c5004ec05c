"""Several processes: measured on the CPU, and modelled for many devices."""

from pathlib import Path

import numpy as np

from benchmarks import jobs, markdown
from benchmarks.harness import measure_or_exit
from benchmarks.jobs import Job
from snugfit.batching import Cost, share

# For each batch size.
TIMED_STEPS = {32: 12, 128: 3}
# A device's useful arithmetic a second, and the bytes a second at which it can send.
RATE, LINK = 150e12, 25e9
# The data's lengths, the trained weights, the weights that a token passes through, and the batches.
MODELS = {
    "DistilBERT on tweets": ("tweeteval-emotion", 48e6, 43e6, (128, 4096)),
    "t5-base on SQuAD": ("squad", 223e6, 99e6, (256, 4096)),
}


def measured(folder: Path) -> dict:
    """One process runs before and after, and its mean counts, since the machine's speed drifts."""
    rows, batches = jobs.founding_split(folder), []
    for batch, steps in TIMED_STEPS.items():
        job = Job(jobs.DISTILBERT, rows, batch, steps=steps)
        first, two, last = (measure_or_exit("ours", job, device="cpu", processes=n)["speed"] for n in (1, 2, 1))
        one = (first + last) / 2
        batches.append({"batch": batch, "one_process": one, "two_processes": two, "ratio": two / one})
    return {"rows_a_second": batches}


def model_of(steps: list[np.ndarray], devices: int, trained: float, passed: float) -> dict:
    """`steps` has the lengths of each step's rows."""
    mean = np.mean([step.sum() for step in steps]) / devices
    by_cost = np.mean([max(step[own].sum() for own in share(step, Cost(), devices)) for step in steps])
    by_count = np.mean([step.reshape(devices, -1).sum(1).max() for step in steps])
    compute = 6 * passed * by_cost / RATE
    traffic = 2 * 4 * trained * (1 - 1 / devices) / LINK
    return {
        "compute_ms": 1000 * compute,
        "traffic_ms": 1000 * traffic,
        "balance": mean / by_cost,
        "balance_by_count": mean / by_count,
        "efficiency": compute * mean / by_cost / max(compute, compute / 3 + traffic),
    }


def modelled(folder: Path) -> dict:
    generator, cases = np.random.default_rng(0), []
    for name, (data, trained, passed, batches) in MODELS.items():
        lengths = jobs.lengths_of(data)
        for batch in batches:
            steps = [generator.choice(lengths, (batch, 1)) for _ in range(20)]
            for devices in (count for count in (8, 64, 512) if count <= batch):
                case = {"job": name, "batch": batch, "devices": devices}
                cases.append(case | model_of(steps, devices, trained, passed))
    return {"cases": cases}


def measured_table(figures: dict) -> str:
    rows = [
        [str(own["batch"]), f"{own['one_process']:.1f}", f"{own['two_processes']:.1f}", f"{own['ratio']:.2f}"]
        for own in figures["measured"]["rows_a_second"]
    ]
    return markdown.table(["Batch size", "One process, rows/s", "Two processes, rows/s", "Speed-up"], rows)


def modelled_table(figures: dict) -> str:
    rows = []
    for case in figures["modelled"]["cases"]:
        times = [f"{case[name]:.1f}" for name in ("compute_ms", "traffic_ms")]
        shares = [f"{case[name]:.0%}" for name in ("balance", "balance_by_count", "efficiency")]
        rows.append([case["job"], f"{case['batch']:,}", str(case["devices"]), *times, *shares])
    header = ["Job", "Batch size", "Devices", "Compute, ms", "All-reduce, ms", "Balance", "Balance by row count"]
    return markdown.table([*header, "Efficiency"], rows)


PARTS = {"measured": measured, "modelled": modelled}
BLOCKS = {"measured": measured_table, "modelled": modelled_table}
