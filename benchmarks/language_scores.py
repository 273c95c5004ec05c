"""What models that write learn, and in what memory: python -m benchmarks.language_scores [PART...]"""

import json
import re
import string
from pathlib import Path

from benchmarks import jobs
from benchmarks.harness import GIB, print_table, run_parts, watch
from benchmarks.memory import MIB, snugfit
from snugfit.config.values import size

DEV, TRAIN = "squad/dev-v1.1.json", "squad/train-v1.1-first44.json"
SMOL = "HuggingFaceTB/SmolLM2-135M"
UNSEEN_PROMPT = "{context} ||| {question}"
RECIPE = Path(__file__).parents[1] / "recipes" / "squad-t5-base.yaml"


def sampled(folder: Path, name: str, count: int) -> Path:
    path = folder / f"{Path(name).stem}-{count}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in jobs.sample(name, count)), encoding="utf-8")
    return path


def show(label: str, *arguments) -> dict:
    outcome = snugfit(*arguments, "--json")
    result = json.loads(outcome.stdout)
    figures = {
        name: round(value, 4) for name, value in result.get("eval", result).items() if not isinstance(value, str)
    }
    print(
        f"{outcome.stderr}{label}: {outcome.seconds:.0f} s, {outcome.peak_bytes / GIB:.2f} GiB, {figures}\n", flush=True
    )
    return result


def released(folder: Path) -> None:
    show("t5-small as released, on all of SQuAD dev", "evaluate", jobs.T5, jobs.DATA / DEV)


def spaced(folder: Path) -> None:
    """T5's authors put spaces around punctuation, in the questions, the passages and the references alike."""

    def space(text: str) -> str:
        return " ".join(re.sub(f"[{re.escape(string.punctuation)}]", r" \g<0> ", text).split())

    rows = [
        {
            "question": space(row["question"]),
            "context": space(row["context"]),
            "answers": [*map(space, row["answers"]["text"])],
        }
        for row in jobs.records(DEV)
    ]
    (path := folder / "spaced.json").write_text(json.dumps(rows), encoding="utf-8")
    show("t5-small as released, on SQuAD dev as its authors prepared it", "evaluate", jobs.T5, path)


def prompt(folder: Path) -> None:
    dev = sampled(folder, DEV, 1000)
    show("t5-small with its usual prompt", "evaluate", jobs.T5, dev)
    options = ["--model", jobs.T5, "--prompt", UNSEEN_PROMPT, "--epochs", 1, "--out", folder / "prompt"]
    show("t5-small under a new prompt", "train", sampled(folder, TRAIN, 2000), "--eval", dev, *options)


def founding(folder: Path) -> None:
    options = [jobs.DATA / TRAIN, "--eval", sampled(folder, DEV, 1000), "--config", RECIPE, "--memory", "6GiB"]
    show("The founding recipe's plan", "plan", *options)
    show("Three steps of it", "train", *options, "--max-steps", 3, "--out", folder / "founding")


def chat(folder: Path) -> None:
    held, run = sampled(folder, "chat/gsm8k-test.jsonl", 200), folder / "chat"
    options = ["--model", SMOL, "--lora", "--epochs", 1, "--memory", "2GiB", "--out", run]
    show("SmolLM2 with LoRA", "train", sampled(folder, "chat/gsm8k-train.jsonl", 500), "--eval", held, *options)
    written = snugfit("predict", run, held, "--memory", "2GiB")
    answers = [json.loads(line) for line in written.stdout.splitlines()]
    stopped, results = (
        sum(map(test, answers)) for test in (lambda a: a["finish_reason"] == "stop", lambda a: "####" in a["text"])
    )
    print(f"Of {len(answers)} answers, {stopped} end with the stop token and {results} give a result")
    print(f"{written.seconds:.0f} s, {written.peak_bytes / GIB:.2f} GiB\n", flush=True)


def summaries(folder: Path) -> None:
    data, held = (
        sampled(folder, "dialogsum/dialogsum.train.jsonl", 500),
        sampled(folder, "dialogsum/dialogsum.dev.jsonl", 200),
    )
    show(
        "t5-small on DialogSum",
        "train",
        data,
        "--eval",
        held,
        "--model",
        jobs.T5,
        "--epochs",
        1,
        "--out",
        folder / "sums",
    )


def budgets(folder: Path) -> None:
    """Whole commands, with evaluation and test, under the least budget that snugfit accepts for each."""
    sums, talk = "dialogsum/dialogsum.train.jsonl", "chat/gsm8k-train.jsonl"
    cases = [
        (jobs.T5, TRAIN, ""),
        ("google/flan-t5-small", sums, "--lora"),
        (jobs.GPT2, talk, ""),
        (jobs.GPT2, talk, "--optimizer galore --no-offload --no-recompute"),
        (jobs.GPT2, talk, "--optimizer adamw-8bit --no-offload"),
        (SMOL, talk, "--lora --micro-tokens 512 --no-recompute"),
        (SMOL, talk, "--lora --base-precision bf16"),
        (jobs.DISTILBERT, talk, "--task masked-lm --text answer --freeze 3"),
    ]
    rows = []
    for model, name, flags in cases:
        held = sampled(folder, name, 3)
        options = [sampled(folder, name, 8), "--eval", held, "--test", held, "--model", model, *flags.split()]
        options += ["--batch-size", 4, "--epochs", 1, "--out", folder / "least", "--overwrite"]
        refusal = watch("-m", "snugfit", "train", *options, "--memory", "100MiB").stderr
        least = re.search(r"works is --memory (\S+)\.", refusal)[1]
        peak = snugfit("train", *options, "--memory", least).peak_bytes
        rows.append([Path(model).name, flags, f"{size(least) / MIB:.0f}", f"{peak / MIB:.0f}"])
        print(rows[-1], flush=True)
    print_table(["model", "flags", "least budget, MiB", "peak, MiB"], rows)


if __name__ == "__main__":
    run_parts(released, spaced, prompt, founding, chat, summaries, budgets)
