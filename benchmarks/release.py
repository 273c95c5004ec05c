"""Training speed and memory on a CPU against an earlier commit of snugfit, in alternation. It needs a git checkout."""

import argparse
import os
import statistics
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks import cpu, jobs, language, markdown, side_by_side
from benchmarks.harness import GIB, measure_or_exit
from benchmarks.jobs import Job

TITLES = {
    "lora": "SmolLM2-135M with LoRA, GSM8K",
    "t5": "t5-small, SQuAD",
    "minilm": "MiniLM, tweets",
    "deberta": "DeBERTa-v3-small, tweets",
    "distilbert": "DistilBERT, tweets",
    "gpt2": "distilgpt2, GSM8K",
}
TARGETS = {"lora": 1.35, "t5": 1.25, "minilm": 1.25, "deberta": 1.15, "distilbert": 1.1, "gpt2": 1.1}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--commit", default="a8b0321", help="The one to compare with. Default: %(default)s.")


def job_of(name: str, folder: Path) -> tuple[Job, dict]:
    if name == "t5":
        return language.t5_job(folder)[0], {"max_target_length": jobs.TARGET_TOKENS}
    if name == "gpt2":
        return language.gpt2_job(folder)[0], {}
    if name == "lora":
        return replace(language.gpt2_job(folder)[0], model=jobs.SMOLLM), {"lora": True}
    if name == "minilm":
        return Job(jobs.MINILM, jobs.founding_split(folder), 32, steps=60), {}
    return cpu.speed_job(folder, name), {}


def compare(name: str, folder: Path, commit: str) -> dict:
    """Each runs twice, in one order and then in the opposite one, since the machine's speed drifts."""
    archive = subprocess.run(["git", "archive", commit, "src"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    job, settings = job_of(name, folder)
    ways = {"earlier": ({"PYTHONPATH": str(folder / "src")}, "fp32"), "fp32": ({}, "fp32"), "default": ({}, None)}
    results = {way: [] for way in ways}
    for way in [*ways, *reversed(ways)]:
        environment, precision = ways[way]
        with patch.dict(os.environ, environment):
            results[way].append(measure_or_exit("ours", job, precision=precision, **settings))
    figures = {
        way: {
            "rows_a_second": statistics.mean(run["speed"] for run in runs),
            "peak_gib": max(run["peak_bytes"] for run in runs) / GIB,
            "precision": runs[0]["precision"],
        }
        for way, runs in results.items()
    }
    earlier, now = figures["earlier"], figures["fp32"]
    passed = now["rows_a_second"] >= TARGETS[name] * earlier["rows_a_second"] and now["peak_gib"] <= earlier["peak_gib"]
    return figures | {"earlier_commit": commit, "passed": passed}


def table(figures: dict) -> str:
    rows = []
    for name, title in TITLES.items():
        earlier, *others = (figures[name][way] for way in ("earlier", "fp32", "default"))
        ratios = [side_by_side.times(own["rows_a_second"] / earlier["rows_a_second"]) for own in others]
        peaks = [f"{own['peak_gib']:.2f}" for own in (earlier, others[1])]
        rows.append([title, f"{earlier['rows_a_second']:.1f}", *ratios, " to ".join(peaks)])
    default = figures["lora"]["default"]["precision"]
    header = ["Job", "Without the kernels, rows/s", "With them, fp32", f"With them, {default}", "Peak memory, GiB"]
    return markdown.table(header, rows)


PARTS = {name: partial(compare, name) for name in TITLES}
BLOCKS = {"table": table}
