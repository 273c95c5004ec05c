"""DPO and GRPO on SmolLM2-135M-Instruct with LoRA, beside TRL. All run in fp32 on one thread, timed by the CPU.

`dpo-speed` times one epoch of 40 PandaLM pairs in batches of 8, with the reference's scoring.
`grpo-speed` times steps 2 to 4 of 8 prompts with 8 answers each. The other parts train, and score held-out rows.
"""

import json
import random
import resource
import sys
from difflib import SequenceMatcher
from functools import partial
from itertools import combinations
from pathlib import Path

from benchmarks import data, jobs, markdown, side_by_side
from benchmarks.data.rows import sample, write_jsonl
from benchmarks.harness import GIB, run_python, run_snugfit

POLITENESS = "politeness-pairs/instruction-data-with-preference.json"
PAIRS, NEW_TOKENS, GRPO_STEPS, SEEDS = 40, 16, 100, (1, 2)
DPO_PEERS = {
    "DPOTrainer, as written": {"per_device_train_batch_size": 8},
    "DPOTrainer, fastest settings": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8,
        "gradient_checkpointing": False,
    },
}
GRPO_PEERS = {"GRPOTrainer, no gradient checkpointing": {"gradient_checkpointing": False}}


def right(completions: list, answer: list, **columns) -> list[float]:
    """1 for the very sentence, with the right sum."""
    return [float(one[0]["content"].strip() == wanted) for one, wanted in zip(completions, answer, strict=True)]


def alike(completions: list, answer: list, **columns) -> list[float]:
    """The share of words that the two have in common. The untrained model never samples the very sentence."""
    words = ((one[0]["content"].split(), wanted.split()) for one, wanted in zip(completions, answer, strict=True))
    return [SequenceMatcher(None, found, wanted).ratio() for found, wanted in words]


def sums() -> tuple[list[dict], list[dict]]:
    """Training and held-out prompts. No pair of numbers is in both, in either order."""
    pairs = [*combinations(range(1, 16), 2)]
    random.Random(0).shuffle(pairs)

    def rows(some: list[tuple[int, int]]) -> list[dict]:
        return [
            {
                "prompt": [{"role": "user", "content": form.format(a, b)}],
                "answer": f"The sum of {a} and {b} is {a + b}.",
            }
            for pair in some
            for a, b in (pair, pair[::-1])
            for form in ("What is {} + {}?", "Add {} and {}.")
        ]

    return rows(pairs[25:]), rows(pairs[:25])


def timed(task: str, rows: list[dict], peers: dict[str, dict], folder: Path) -> dict:
    path, contenders = write_jsonl(folder / "rows.jsonl", rows), {}
    for number, (label, settings) in enumerate([("snugfit", None), *peers.items()]):
        outcome = run_python("-m", "benchmarks.alignment_jobs", task, path, folder / str(number), json.dumps(settings))
        speed = json.loads(outcome.stdout.splitlines()[-1])
        contenders[label] = {"speed": speed, "peak_bytes": outcome.peak_bytes}
        print(label, contenders[label], file=sys.stderr, flush=True)
    return {"contenders": side_by_side.figures(contenders)}


def dpo_speed(folder: Path) -> dict:
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = sample("pandalm/train.jsonl", PAIRS)
    turns = [{name: [{"role": role, "content": row[name]}] for name, role in roles.items()} for row in rows]
    return timed("dpo", turns, DPO_PEERS, folder)


def grpo_speed(folder: Path) -> dict:
    return timed("grpo", sums()[0], GRPO_PEERS, folder)


def trained(folder: Path, seed: int, *arguments) -> dict:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    options = ["--model", jobs.SMOLLM, "--lora", "--seed", seed, "--out", folder / "run", "--json"]
    outcome = run_snugfit("train", *arguments, *options)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {
        "test": json.loads(outcome.stdout)["test"],
        "cpu_minutes": seconds / 60,
        "peak_gib": outcome.peak_bytes / GIB,
    }


def politeness(seed: int, folder: Path) -> dict:
    """With its maker's split, and the defaults."""
    rows = json.loads(data.path(POLITENESS).read_text(encoding="utf-8"))
    splits = {"train": rows[:935], "test": rows[935:1045], "eval": rows[1045:]}
    train, test, held_out = (write_jsonl(folder / f"{name}.jsonl", some) for name, some in splits.items())
    figures = trained(folder, seed, train, "--eval", held_out, "--test", test)
    return figures | {"passed": figures["test"]["preference_accuracy"] > 0.75}


def arithmetic(seed: int, folder: Path) -> dict:
    train, test = (write_jsonl(folder / f"{number}.jsonl", rows) for number, rows in enumerate(sums()))
    options = ["--reward", f"{__name__}:right", "--reward", f"{__name__}:alike"]
    options += ["--max-target-length", NEW_TOKENS, "--eval-size", 0, "--lr", 2e-4]
    figures = trained(folder, seed, train, "--test", test, *options, "--max-steps", GRPO_STEPS)
    return figures | {"passed": figures["test"]["reward_right_before"] < 0.3 and figures["test"]["reward_right"] > 0.8}


def speed_table(figures: dict) -> str:
    rows = []
    for part, title, unit in (("dpo-speed", "DPO, PandaLM", "pairs"), ("grpo-speed", "GRPO, sums", "steps")):
        for label, own in figures[part]["contenders"].items():
            ratio = side_by_side.times(own["snugfit_speedup"]) if "snugfit_speedup" in own else ""
            rows.append([title, label, f"{60 * own['rows_a_second']:.1f} {unit}", f"{own['peak_gib']:.2f}", ratio])
    return markdown.table(["Job", "Run with", "In a minute", "Peak memory, GiB", "snugfit's speed-up"], rows)


def scores_table(figures: dict) -> str:
    rows = []
    for name, title, metric, other in (
        (
            "politeness",
            "DPO on politeness pairs: accuracy, beside the longer answer's",
            "preference_accuracy",
            "baseline",
        ),
        ("arithmetic", "GRPO on sums: right answers, beside those before training", "reward_right", "before"),
    ):
        runs = [figures[f"{name}-{seed}"] for seed in SEEDS]
        scores = ", ".join(f"{100 * run['test'][metric]:.1f}" for run in runs)
        minutes = max(run["cpu_minutes"] for run in runs)
        rows.append([title, f"{100 * runs[0]['test'][f'{metric}_{other}']:.1f}", scores, f"{minutes:.0f}"])
    return markdown.table(["Job and test score", "Beside, %", "Trained, by seed, %", "CPU minutes"], rows)


PARTS = {"dpo-speed": dpo_speed, "grpo-speed": grpo_speed}
PARTS |= {f"{job.__name__}-{seed}": partial(job, seed) for job in (politeness, arithmetic) for seed in SEEDS}
BLOCKS = {"speed": speed_table, "scores": scores_table}
