"""Budgets and plans against what runs really take on a CPU: python -m benchmarks.memory [PART...]"""

import json
import random
import statistics
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import jobs
from benchmarks.harness import GIB, Outcome, print_table, run_parts, watch
from snugfit.config import flag
from snugfit.config.values import size

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MIB = 2**20


def snugfit(*arguments) -> Outcome:
    outcome = watch("-m", "snugfit", *arguments)
    if outcome.code:
        raise SystemExit(outcome.stderr)
    return outcome


def joined_tweets(folder: Path, joined: int, count: int) -> str:
    """Rows of about 23 tokens for each tweet that they join."""
    generator, tweets = random.Random(0), jobs.tweets()
    groups = [generator.choices(tweets, k=joined) for _ in range(count)]
    rows = [{"text": "".join(tweet["text"] for tweet in group), "label": group[0]["label"]} for group in groups]
    return jobs.write_csv(folder / f"{joined}x{count}.csv", rows)


def plans(folder: Path) -> None:
    """Whole commands: loading, an epoch, evaluation and saving."""
    deberta = jobs.deberta(folder)
    cases = [
        (MINILM, 1, 1600, 32, "2GiB"),
        (MINILM, 1, 1600, 32, "700MiB"),
        (MINILM, 22, 64, 16, "2GiB"),
        (MINILM, 22, 64, 16, "750MiB"),
        (jobs.DISTILBERT, 1, 480, 32, "4GiB"),
        (jobs.DISTILBERT, 1, 480, 32, "1.1GiB"),
        (jobs.DISTILBERT, 6, 96, 16, "1.4GiB"),
        (jobs.DISTILBERT, 22, 24, 8, "1.1GiB"),
        (deberta, 1, 480, 128, "1.4GiB"),
        (deberta, 12, 40, 16, "1.75GiB"),
        ("FacebookAI/roberta-base", 6, 48, 16, "2.25GiB"),
        ("answerdotai/ModernBERT-base", 1, 192, 32, "2.75GiB"),
        ("distilbert/distilgpt2", 6, 64, 16, "1.75GiB"),
    ]
    rows = []
    for model, joined, count, batch_size, budget in cases:
        options = [joined_tweets(folder, joined, count), "--model", model, "--batch-size", batch_size, "--epochs", 1]
        options += ["--memory", budget, "--out", folder / "run"]
        plan = json.loads(snugfit("plan", *options, "--json").stdout)
        run = snugfit("train", *options, "--overwrite")
        microbatch = f"{plan['micro_tokens']}" + ", recompute" * plan["recompute"] + ", offload" * plan["offload"]
        memory = [f"{figure / MIB:.0f}" for figure in (size(budget), run.peak_bytes)]
        errors = [f"{plan['peak_bytes'] / run.peak_bytes - 1:+.0%}", f"{plan['seconds'] / run.seconds - 1:+.0%}"]
        rows.append(
            [Path(model).name, str(23 * joined), microbatch, *memory, errors[0], f"{run.seconds:.0f}", errors[1]]
        )
        print(rows[-1], flush=True)
    header = ["model", "tokens a row", "micro-batch", "budget MiB", "peak MiB", "plan's error", "seconds"]
    print_table([*header, "plan's error"], rows)


def founding(folder: Path) -> None:
    """The whole founding job under a budget, beside its first two minutes with none."""
    options = [jobs.TWEETS / "train.csv", "--test", jobs.TWEETS / "test.csv", "--model", jobs.deberta(folder)]
    options += [part for name, value in jobs.FOUNDING_RECIPE.items() for part in (flag(name), value)]
    options += ["--batch-size", 128, "--out", folder / "founding", "--overwrite"]
    rows, steps = [], None
    for label, limit in (("none", ["--stop-after", "2m"]), ("1.75GiB", ["--memory", "1.75GiB"])):
        run = snugfit("train", *options, *limit)
        log = [json.loads(line) for line in (folder / "founding" / "log.jsonl").read_text().splitlines()]
        steps = steps or len(log)
        speed = statistics.median(line["rows"] / line["seconds"] for line in log[:steps])
        rows.append([label, str(len(log)), f"{run.seconds:.0f}", f"{run.peak_bytes / GIB:.2f}", f"{speed:.1f}"])
    print_table(["budget", "steps", "seconds", "peak GiB", f"rows/s in the first {steps} steps"], rows)


def growth(folder: Path) -> None:
    """Evaluation and prediction on ten times the rows. A small model leaves any growth plain to see."""
    sizes = {"model_type": "distilbert", "dim": 128, "hidden_dim": 512, "n_layers": 2, "n_heads": 2}
    model = jobs.random_model(folder / "model", sizes, AutoTokenizer.from_pretrained(jobs.DISTILBERT))
    snugfit("train", joined_tweets(folder, 1, 64), "--model", model, "--max-steps", 1, "--out", folder / "small")
    rows = []
    for count in (2500, 25_000):
        data = joined_tweets(folder, 1, count)
        runs = [snugfit("evaluate", folder / "small", data)]
        runs.append(snugfit("predict", folder / "small", data, "--out", folder / "predictions.jsonl"))
        rows.append([f"{count:,}", *(f"{run.peak_bytes / MIB:.0f}" for run in runs)])
    print_table(["rows", "evaluate, peak MiB", "predict, peak MiB"], rows)


if __name__ == "__main__":
    run_parts(plans, founding, growth)
