"""Several processes: measured on the CPU, and modelled for many devices. python -m benchmarks.scaling [PART...]"""

import os
from pathlib import Path

import numpy as np

from benchmarks import jobs
from benchmarks.harness import measure, print_table, run_parts
from benchmarks.jobs import Job
from snugfit.batching import Cost, share

# A device's useful arithmetic a second, and the bytes a second at which it can send.
RATE, LINK = 150e12, 25e9
# The data's lengths, the trained weights, the weights that a token passes through, and the batches.
MODELS = {
    "DistilBERT on tweets": ("tweeteval-emotion", 48e6, 43e6, (128, 4096)),
    "t5-base on SQuAD": ("squad", 223e6, 99e6, (256, 4096)),
}


def measured(folder: Path) -> None:
    """One process runs before and after, and its mean counts, since the machine's speed drifts."""
    os.environ["OMP_NUM_THREADS"] = "1"
    data, rows = jobs.founding_split(folder), []
    for batch, steps in ((32, 12), (128, 3)):
        job = Job(jobs.DISTILBERT, data, batch, steps=steps)
        first, two, last = (measure("ours", job, device="cpu", processes=count)["speed"] for count in (1, 2, 1))
        rows.append([str(batch), f"{(first + last) / 2:.1f}", f"{two:.1f}", f"{2 * two / (first + last):.2f}"])
    print_table(["batch", "one process, rows/s", "two", "ratio"], rows)


def modelled(_: Path) -> None:
    generator, rows = np.random.default_rng(0), []
    for name, (data, trained, passed, batches) in MODELS.items():
        for batch in batches:
            steps = [generator.choice(jobs.lengths_of(data), (batch, 1)) for _ in range(20)]
            for devices in (count for count in (8, 64, 512) if count <= batch):
                mean = np.mean(steps) * batch / devices
                by_cost = np.mean([max(step[own].sum() for own in share(step, Cost(), devices)) for step in steps])
                by_count = np.mean([step.reshape(devices, -1).sum(1).max() for step in steps])
                compute, traffic = 6 * passed * by_cost / RATE, 2 * 4 * trained * (1 - 1 / devices) / LINK
                shares = [mean / by_cost, mean / by_count, compute * mean / by_cost / (compute + traffic)]
                times = [f"{1000 * seconds:.1f}" for seconds in (compute, traffic)]
                rows.append([name, f"{batch:,}", str(devices), *times, *(f"{part:.0%}" for part in shares)])
    print_table(["Job", "Batch", "Devices", "Compute, ms", "Traffic, ms", "Balance", "By count", "Efficiency"], rows)


if __name__ == "__main__":
    run_parts(measured, modelled)
