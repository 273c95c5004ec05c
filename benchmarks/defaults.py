"""snugfit's defaults beside transformers.Trainer's.

Each run has one thread. Its time is the processor's, from the command to the test score, so two can run side by side.
"""

import json
import resource
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import data, jobs, markdown
from benchmarks.harness import run_python

# By the end of a part's name. 42 is both contenders' default.
SEEDS = {"": 42, "-1": 1, "-2": 2}
BASE_MODELS = {"roberta": "FacebookAI/roberta-base", "modernbert": "answerdotai/ModernBERT-base"}
METRIC_NAMES = {
    "macro_f1": "Macro-F1",
    "micro_f1": "Micro-F1",
    "entity_f1": "Entity F1",
    "accuracy": "Accuracy",
    "pearson": "Pearson",
}


@dataclass(frozen=True)
class DataSet:
    """`files` are keyed by snugfit's flag. In `published`, a score's name in braces stands for snugfit's."""

    title: str
    metric: str
    train: str
    files: dict[str, str]
    published: str


SETS = {
    "tweeteval-emotion": DataSet(
        "TweetEval emotion (Barbieri et al., 2020)",
        "macro_f1",
        "train.csv",
        {"eval": "validation.csv", "test": "test.csv"},
        "78.5, RoBERTa retrained on tweets",
    ),
    "banking77": DataSet(
        "Banking77 (Casanueva et al., 2020)",
        "accuracy",
        "train.csv",
        {"test": "test.csv"},
        "92.6, `philschmid/BERT-Banking77`",
    ),
    "mrpc": DataSet(
        "MRPC (Dolan and Brockett, 2005), dev file",
        "accuracy",
        "train.tsv",
        {"test": "dev.tsv"},
        "84.1, BERT in transformers' GLUE example",
    ),
    "stsb": DataSet(
        "STS-B (Cer et al., 2017)",
        "pearson",
        "stsb-en-train.csv",
        {"eval": "stsb-en-dev.csv", "test": "stsb-en-test.csv"},
        "88.6 on dev, from the same example",
    ),
    "goemotions": DataSet(
        "GoEmotions (Demszky et al., 2020), first 10,000 rows",
        "micro_f1",
        "train.tsv",
        {"eval": "dev.tsv", "test": "test.tsv", "label-names": "labels.txt"},
        "Macro-F1 46, BERT on all rows; snugfit's is {macro_f1:.1f}",
    ),
    "wnut17": DataSet(
        "WNUT17 (Derczynski et al., 2017)",
        "entity_f1",
        "wnut17train.conll",
        {"eval": "emerging.dev.conll", "test": "emerging.test.annotated"},
        "41.9, Aguilar et al., 2017",
    ),
}


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed_scores(*arguments, python: str | None = None) -> dict:
    before = _children_seconds()
    printed = run_python("-m", *arguments, python=python).stdout
    scores = json.loads(printed.splitlines()[-1])["test"]
    overall = {name: score for name, score in scores.items() if "/" not in name}
    return {"scores": overall, "minutes": (_children_seconds() - before) / 60}


def ours(name: str, seed: int, folder: Path) -> dict:
    options = [data.path(f"{name}/{SETS[name].train}"), "--model", jobs.MINILM, "--out", folder / "run", "--json"]
    options += ["--seed", seed]
    for flag, file in SETS[name].files.items():
        options += [f"--{flag}", data.path(f"{name}/{file}")]
    return timed_scores("snugfit", "train", *options)


def peer(name: str, seed: int, folder: Path) -> dict:
    return timed_scores("benchmarks.defaults_peer", jobs.MINILM, name, seed)


def seeds(folder: Path) -> dict:
    """The seed also chooses the validation rows."""
    options = [data.path("tweeteval-emotion/train.csv"), "--test", data.path(jobs.TEST_TWEETS), "--preset", "fast"]
    options += ["--out", folder / "run", "--overwrite", "--json"]
    runs = {seed: timed_scores("snugfit", "train", *options, "--seed", seed) for seed in (42, 1, 2, 3, 4)}
    return {str(seed): run["scores"]["macro_f1"] for seed, run in runs.items()}


def _on_validation(folder: Path, *options) -> dict:
    """The tweets' validation file stands in for a test file, so that no choice rests on the real one."""
    files = [data.path("tweeteval-emotion/train.csv"), "--test", data.path("tweeteval-emotion/validation.csv")]
    return timed_scores("snugfit", "train", *files, "--out", folder / "run", "--overwrite", "--json", *options)


def refit(folder: Path) -> dict:
    """With every row trained on, beside the usual split."""
    return {
        name: [
            _on_validation(folder, "--preset", "fast", "--seed", seed, *own)["scores"]["macro_f1"]
            for seed in (42, 1, 2)
        ]
        for name, own in (("split", ()), ("all", ("--eval-size", 0)))
    }


def base_size(model: str, folder: Path) -> dict:
    return _on_validation(
        folder, "--model", model, "--sample", 1000, "--eval-size", 0, "--epochs", 2, "--batch-size", 16
    )


def table(figures: dict) -> str:
    rows, means = [], []
    for name, dataset in SETS.items():
        scores = [
            [100 * figures[part]["scores"][dataset.metric] for end in SEEDS if (part := name + side + end) in figures]
            for side in ("", "-trainer")
        ]
        means.append([*map(statistics.mean, scores)])
        cells = [
            f"{mean:.1f}" + f" ({', '.join(f'{score:.1f}' for score in own)})" * (len(own) > 1)
            for mean, own in zip(means[-1], scores, strict=True)
        ]
        own = {key: 100 * value for key, value in figures[name]["scores"].items()}
        rows.append([dataset.title, METRIC_NAMES[dataset.metric], *cells, dataset.published.format_map(own)])
    rows.append(["Mean", "", *(f"{statistics.mean(column):.1f}" for column in zip(*means, strict=True)), ""])
    return markdown.table(["Dataset", "Test metric", "snugfit", "Trainer", "Published, other models"], rows)


def choices(figures: dict) -> str:
    split, whole = (100 * statistics.mean(figures["refit"][name]) for name in ("split", "all"))
    roberta, modern = (figures[name] for name in BASE_MODELS)
    return markdown.paragraph(
        f"On TweetEval's validation file, `--preset fast` scores a macro-F1 of {split:.1f} with the usual split and "
        f"{whole:.1f} with `--eval-size 0`, as means of three seeds. After two epochs on 1,000 tweets, RoBERTa-base "
        f"scores {100 * roberta['scores']['macro_f1']:.1f} there in {roberta['minutes']:.0f} minutes, and "
        f"ModernBERT-base {100 * modern['scores']['macro_f1']:.1f} in {modern['minutes']:.0f}."
    )


def seeds_table(figures: dict) -> str:
    found = figures["seeds"] | {"Mean": statistics.mean(figures["seeds"].values())}
    return markdown.table(["Seed", *found], [["Test macro-F1", *(f"{100 * score:.1f}" for score in found.values())]])


def intervals(figures: dict) -> str:
    def interval(name: str) -> str:
        scores, metric = figures[name]["scores"], SETS[name].metric
        return f"{100 * scores[metric + '_low']:.1f} to {100 * scores[metric + '_high']:.1f}"

    return markdown.paragraph(
        f"The 95% confidence intervals of snugfit's scores are {interval('tweeteval-emotion')} on TweetEval, "
        f"and {interval('wnut17')} on WNUT17."
    )


PARTS = {
    f"{name}{contender}{suffix}": partial(run, name, seed)
    for name in SETS
    for contender, run in (("", ours), ("-trainer", peer))
    for suffix, seed in SEEDS.items()
}
PARTS |= {"seeds": seeds, "refit": refit} | {name: partial(base_size, model) for name, model in BASE_MODELS.items()}
BLOCKS = {"table": table, "seeds": seeds_table, "intervals": intervals, "choices": choices}
