"""snugfit beside transformers.Trainer on the CPU, each in its own process, in turn."""

import argparse
import statistics
from functools import partial
from pathlib import Path

from benchmarks import jobs, markdown, side_by_side
from benchmarks.harness import measure, measure_or_exit
from benchmarks.jobs import Job

ROUNDS = 3
TITLES = {"deberta": "DeBERTa-v3-small, batch 128", "distilbert": "DistilBERT, batch 32"}
# The peer's fastest settings on a 2-core AMD EPYC. --search finds them for another machine.
BEST = {
    "deberta": {"sampling": "group_by_length", "accumulation": 8},
    "distilbert": {"sampling": "group_by_length", "accumulation": 2},
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--search", action="store_true", help="First try every way of running the peer.")


def speed_job(folder: Path, name: str) -> Job:
    """Length grouping sorts 4 batches of 128, or 19 of 32, at a time. Timing exactly that many steps gives the peer
    its long and its short batches in their true proportion."""
    rows = jobs.founding_split(folder)
    if name == "deberta":
        return Job(jobs.deberta(folder), rows, 128, steps=4)
    return Job(jobs.DISTILBERT, rows, 32, steps=19)


def peer_settings(batch_size: int) -> list[dict]:
    """Every way of running the peer that could be its best."""
    splits = [n for n in (1, 2, 4, 8, 16) if batch_size // n >= 8]
    settings = [{"sampling": "group_by_length", "accumulation": n} for n in splits]
    settings += [{"sampling": "batch_rebalance", "accumulation": n} for n in splits[1:]]
    settings.append({"sampling": "batch_rebalance", "accumulation": 4, "compiled": True})
    return settings


def fastest_peer_settings(job: Job) -> dict:
    def speed(settings: dict) -> float:
        result = measure("peer", job, **settings)
        print(f"Trainer with {settings}: {result}", flush=True)
        return result.get("speed", 0)

    return max(peer_settings(job.batch_size), key=speed)


def compare(name: str, folder: Path, search: bool) -> dict:
    job = speed_job(folder, name)
    best = fastest_peer_settings(job) if search else BEST[name]
    contenders = {"Trainer as written": ("peer", {}), "Trainer at its best": ("peer", best), "snugfit": ("ours", {})}
    rounds = {label: [] for label in contenders}
    for _ in range(ROUNDS):
        for label, (contender, options) in contenders.items():
            rounds[label].append(measure_or_exit(contender, job, **options))
    medians = {}
    for label, results in rounds.items():
        medians[label] = {key: statistics.median(result[key] for result in results) for key in ("speed", "peak_bytes")}
    return {"contenders": side_by_side.figures(medians), "best_peer_settings": best}


def table(figures: dict) -> str:
    rows = []
    for name, title in TITLES.items():
        rows += markdown.under(title, side_by_side.rows(figures[name]["contenders"], decimals=1))
    return markdown.table(side_by_side.HEADER, rows)


PARTS = {name: partial(compare, name) for name in TITLES}
BLOCKS = {"table": table}
