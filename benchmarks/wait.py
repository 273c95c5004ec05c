"""From the command to the saved model and its test score, on the tweets.

`peer` and `same` run one recipe, so their times compare like for like. The others trade quality for time.
"""

import json
from functools import partial
from pathlib import Path

from benchmarks import curve, data, jobs, markdown
from benchmarks.harness import GIB, measure_or_exit, run_snugfit
from benchmarks.jobs import Job

TITLES = {
    "peer": "Trainer, DistilBERT",
    "same": "snugfit, DistilBERT, the same hyperparameters",
    "balanced": "snugfit, DistilBERT, its default hyperparameters",
    "minilm": "snugfit, all-MiniLM-L6-v2, `--lr 2e-4`",
}
CHART_LABELS = {
    "peer": "Trainer",
    "same": "same hyperparameters",
    "balanced": "defaults",
    "minilm": "MiniLM",
}


def founding_job(folder: Path) -> Job:
    return Job(jobs.DISTILBERT, jobs.founding_split(folder), 128, test=str(data.path(jobs.TEST_TWEETS)))


def _figures(test: dict, seconds: float, peak_bytes: int) -> dict:
    scores = {name: test[name] for name in ("macro_f1", "accuracy")}
    return scores | {"seconds": seconds, "peak_gib": peak_bytes / GIB}


def founding_recipe(contender: str, folder: Path) -> dict:
    result = measure_or_exit(contender, founding_job(folder))
    figures = _figures(result["test"], result["seconds"], result["peak_bytes"])
    if "stage_seconds" in result:
        figures["stage_seconds"] = result["stage_seconds"]
    return figures


def command(flags: list[str], folder: Path) -> dict:
    job = founding_job(folder)
    outcome = run_snugfit("train", job.train, "--test", job.test, "--out", folder / "run", "--json", *flags)
    return _figures(json.loads(outcome.stdout)["test"], outcome.seconds, outcome.peak_bytes)


def table(figures: dict) -> str:
    rows = []
    for part, title in TITLES.items():
        own = figures[part]
        scores = [f"{own['macro_f1']:.3f}", f"{own['accuracy']:.3f}"]
        share = "" if part == "peer" else f"{own['seconds'] / figures['peer']['seconds']:.0%}"
        rows.append([title, *scores, f"{own['seconds']:,.0f}", share, f"{own['peak_gib']:.2f}"])
    header = ["Run", "Test macro-F1", "Accuracy", "Seconds", "Share of Trainer's time", "Peak memory, GiB"]
    return markdown.table(header, rows)


def stages(figures: dict) -> str:
    whole, stage = figures["same"]["seconds"], figures["same"]["stage_seconds"]
    return markdown.paragraph(
        f"Of the second run's {whole:.0f} seconds, training steps take {stage['steps']:.0f} and the test set "
        f"{stage['test']:.0f}. Data checks, loading, planning, checkpoints, saving and the report take "
        f"{stage['other']:.0f}, or {stage['other'] / whole:.0%}. The rest is Python's start-up, imports and exit."
    )


def picture(figures: dict) -> str:
    runs = {CHART_LABELS[part]: (own["seconds"], own["macro_f1"]) for part, own in figures.items()}
    return curve.svg(runs, CHART_LABELS["peer"])


PARTS = {
    "peer": partial(founding_recipe, "peer"),
    "same": partial(founding_recipe, "ours"),
    "balanced": partial(command, ["--model", jobs.DISTILBERT, "--eval-size", 0.25]),
    "minilm": partial(command, ["--model", jobs.MINILM, "--lr", 2e-4, "--eval-size", 0.25]),
}
BLOCKS = {"table": table, "stages": stages}
FILES = {"wait.svg": picture}
