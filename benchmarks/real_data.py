"""Scores on public data sets, each from one command."""

import json
from pathlib import Path

from benchmarks import data, jobs, markdown
from benchmarks.harness import run_snugfit

SQUAD_MODEL = "distilbert/distilbert-base-cased-distilled-squad"


def _with_interval(scores: dict, name: str) -> dict:
    return {key: scores[key] for key in (name, f"{name}_low", f"{name}_high")}


def squad(folder: Path) -> dict:
    scores = json.loads(run_snugfit("evaluate", SQUAD_MODEL, data.path("squad/dev-v1.1.json"), "--json").stdout)
    return _with_interval(scores, "exact_match") | {"f1": scores["f1"]}


def squad2(folder: Path) -> dict:
    options = ["--model", SQUAD_MODEL, "--epochs", 1, "--out", folder / "run", "--json"]
    scores = json.loads(run_snugfit("train", data.path("squad/dev-v2.0-slice.json"), *options).stdout)["eval"]
    return _with_interval(scores, "f1") | {"f1_baseline": scores["f1_baseline"]}


def wnut17(folder: Path) -> dict:
    files = [data.path("wnut17/wnut17train.conll"), "--eval", data.path("wnut17/emerging.dev.conll")]
    files += ["--test", data.path("wnut17/emerging.test.annotated")]
    options = ["--model", jobs.DISTILBERT, "--head-factor", 1, "--out", folder / "run", "--json"]
    return _with_interval(json.loads(run_snugfit("train", *files, *options).stdout)["test"], "entity_f1")


def table(figures: dict) -> str:
    def score(part: str, name: str) -> str:
        return f"{100 * figures[part][name]:.1f}"

    def with_interval(part: str, name: str) -> str:
        return f"{score(part, name)} ({score(part, name + '_low')} to {score(part, name + '_high')})"

    rows = [
        [
            "SQuAD 1.1",
            "distilbert-base-cased-distilled-squad, as released",
            "10,570 dev questions",
            f"Exact match {with_interval('squad', 'exact_match')}, F1 {score('squad', 'f1')}; published 79.6 and 87.0",
        ],
        [
            "SQuAD 2.0, 4 dev articles",
            "The same, fine-tuned for 1 epoch",
            "A 25% validation split, which also tuned the no-answer threshold",
            f"F1 {with_interval('squad2', 'f1')}; never answering gives {score('squad2', 'f1_baseline')}",
        ],
        [
            "WNUT17 NER (Derczynski et al., 2017)",
            "distilbert-base-uncased, fine-tuned with `--head-factor 1`",
            "The test set",
            f"Entity F1 {with_interval('wnut17', 'entity_f1')}",
        ],
    ]
    return markdown.table(["Dataset", "Model", "Scored on", "Score"], rows)


PARTS = {"squad": squad, "squad2": squad2, "wnut17": wnut17}
BLOCKS = {"table": table}
