"""Budgets and plans against what runs really take on a CPU."""

import json
import random
import statistics
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import data, jobs, markdown
from benchmarks.data.rows import records, write_csv
from benchmarks.harness import GIB, MIB, budget_bytes, run_snugfit

FOUNDING_BUDGET = "1.75GiB"
GROWTH_ROWS = (2500, 25_000)
MODELS = {
    "all-MiniLM-L6-v2": jobs.MINILM,
    "DistilBERT": jobs.DISTILBERT,
    "DeBERTa-v3-small": jobs.DEBERTA,
    "roberta-base": jobs.ROBERTA,
    "ModernBERT-base": "answerdotai/ModernBERT-base",
    "distilgpt2": jobs.GPT2,
}
# The model, the tweets in a row, the rows, the batch and the budget.
CASES = [
    ("all-MiniLM-L6-v2", 1, 1600, 32, "2GiB"),
    ("all-MiniLM-L6-v2", 1, 1600, 32, "700MiB"),
    ("all-MiniLM-L6-v2", 22, 64, 16, "2GiB"),
    ("all-MiniLM-L6-v2", 22, 64, 16, "750MiB"),
    ("DistilBERT", 1, 480, 32, "4GiB"),
    ("DistilBERT", 1, 480, 32, "1.1GiB"),
    ("DistilBERT", 6, 96, 16, "1.4GiB"),
    ("DistilBERT", 22, 24, 8, "1.1GiB"),
    ("DeBERTa-v3-small", 1, 480, 128, "1.4GiB"),
    ("DeBERTa-v3-small", 12, 40, 16, "1.75GiB"),
    ("roberta-base", 6, 48, 16, "2.25GiB"),
    ("ModernBERT-base", 1, 192, 32, "2.75GiB"),
    ("distilgpt2", 6, 64, 16, "1.75GiB"),
]


def joined_tweets(folder: Path, joined: int, count: int) -> str:
    """Rows of about 23 tokens for each tweet that they join."""
    generator, tweets = random.Random(0), records(jobs.TRAIN_TWEETS)
    groups = [generator.choices(tweets, k=joined) for _ in range(count)]
    rows = [{"text": "".join(tweet["text"] for tweet in group), "label": group[0]["label"]} for group in groups]
    return write_csv(folder / f"{joined}x{count}.csv", rows)


def plans(folder: Path) -> dict:
    """Whole commands: loading, an epoch, evaluation and saving."""
    models = MODELS | {"DeBERTa-v3-small": jobs.deberta(folder)}
    runs = []
    for name, joined, count, batch_size, budget in CASES:
        options = [joined_tweets(folder, joined, count), "--model", models[name], "--batch-size", batch_size]
        options += ["--epochs", 1, "--memory", budget, "--out", folder / "run"]
        plan = json.loads(run_snugfit("plan", *options, "--json").stdout)
        outcome = run_snugfit("train", *options, "--overwrite")
        runs.append(
            {
                "model": name,
                "tokens_a_row": 23 * joined,
                "micro_tokens": plan["micro_tokens"],
                "recompute": plan["recompute"],
                "offload": plan["offload"],
                "budget_mib": budget_bytes(budget) / MIB,
                "peak_mib": outcome.peak_bytes / MIB,
                "memory_error": plan["peak_bytes"] / outcome.peak_bytes - 1,
                "seconds": outcome.seconds,
                "time_error": plan["seconds"] / outcome.seconds - 1,
            }
        )
        print(runs[-1], flush=True)
    return {"runs": runs}


def founding(folder: Path) -> dict:
    """A whole run of DeBERTa-v3-small under a budget, beside its first two minutes with none."""
    options = [data.path(jobs.TRAIN_TWEETS), "--test", data.path(jobs.TEST_TWEETS), "--model", jobs.deberta(folder)]
    for name, value in jobs.FOUNDING_RECIPE.items():
        options += [f"--{name.replace('_', '-')}", value]
    options += ["--batch-size", 128, "--out", folder / "run", "--overwrite"]

    def step_speeds() -> list[float]:
        log = map(json.loads, (folder / "run" / "log.jsonl").read_text().splitlines())
        return [line["rows"] / line["seconds"] for line in log]

    run_snugfit("train", *options, "--stop-after", "2m")
    unlimited = step_speeds()
    outcome = run_snugfit("train", *options, "--memory", FOUNDING_BUDGET)
    return {
        "peak_gib": outcome.peak_bytes / GIB,
        "compared_steps": len(unlimited),
        "rows_a_second": statistics.median(step_speeds()[: len(unlimited)]),
        "rows_a_second_without_budget": statistics.median(unlimited),
    }


def growth(folder: Path) -> dict:
    """Evaluation and prediction on ten times the rows. A small model leaves any growth plain to see."""
    sizes = {"model_type": "distilbert", "dim": 128, "hidden_dim": 512, "n_layers": 2, "n_heads": 2}
    model = jobs.random_model(folder / "model", sizes, AutoTokenizer.from_pretrained(jobs.DISTILBERT))
    run = folder / "run"
    run_snugfit("train", joined_tweets(folder, 1, 64), "--model", model, "--max-steps", 1, "--out", run)
    evaluate, predict = [], []
    for count in GROWTH_ROWS:
        rows = joined_tweets(folder, 1, count)
        evaluate.append(run_snugfit("evaluate", run, rows).peak_bytes / MIB)
        predict.append(run_snugfit("predict", run, rows, "--out", folder / "predictions.jsonl").peak_bytes / MIB)
    return {"rows": list(GROWTH_ROWS), "evaluate_peak_mib": evaluate, "predict_peak_mib": predict}


def plans_table(figures: dict) -> str:
    savings = {"recompute": "gradient checkpointing", "offload": "offload"}
    rows = []
    for run in figures["plans"]["runs"]:
        microbatch = ", ".join([str(run["micro_tokens"]), *(title for name, title in savings.items() if run[name])])
        memory = [f"{run['budget_mib']:.0f}", f"{run['peak_mib']:.0f}", f"{run['memory_error']:+z.0%}"]
        time = [f"{run['seconds']:.0f}", f"{run['time_error']:+z.0%}"]
        rows.append([run["model"], str(run["tokens_a_row"]), microbatch, *memory, *time])
    header = ["Model", "Tokens per row", "Tokens per micro-batch", "Budget, MiB", "Peak, MiB", "Plan's memory error"]
    return markdown.table([*header, "Seconds", "Plan's time error"], rows)


def founding_paragraph(figures: dict) -> str:
    own = figures["founding"]
    return markdown.paragraph(
        "`python -m benchmarks run memory founding` trains DeBERTa-v3-small on the tweets at batch size 128 for 3 "
        f"epochs, with validation and test, under `--memory {FOUNDING_BUDGET}`. It peaks at {own['peak_gib']:.2f} GiB. "
        f"Over the first {own['compared_steps']} steps it trains {own['rows_a_second']:.1f} rows a second, against "
        f"{own['rows_a_second_without_budget']:.1f} with no budget."
    )


def growth_paragraph(figures: dict) -> str:
    own = figures["growth"]
    rows, evaluate, predict = own["rows"], own["evaluate_peak_mib"], own["predict_peak_mib"]
    return markdown.paragraph(
        f"`python -m benchmarks run memory growth` runs a two-layer model on {rows[0]:,} and then {rows[1]:,} rows. "
        f"`snugfit evaluate` peaks at {evaluate[0]:.0f} and {evaluate[1]:.0f} MiB, and `snugfit predict` at "
        f"{predict[0]:.0f} and {predict[1]:.0f} MiB."
    )


PARTS = {"plans": plans, "founding": founding, "growth": growth}
BLOCKS = {"plans": plans_table, "founding": founding_paragraph, "growth": growth_paragraph}
