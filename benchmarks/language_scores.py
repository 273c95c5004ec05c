"""What generative models learn, and in what memory."""

import json
import re
import string
from pathlib import Path

from benchmarks import data, jobs, markdown
from benchmarks.data.rows import records, sample_file
from benchmarks.harness import GIB, MIB, budget_bytes, run_snugfit, watch

DEV, TRAIN = "squad/dev-v1.1.json", "squad/train-v1.1-first44.json"
DIALOGSUM, GSM8K = "dialogsum/dialogsum.train.jsonl", "chat/gsm8k-train.jsonl"
SMOL = "HuggingFaceTB/SmolLM2-135M"
UNSEEN_PROMPT = "{context} ||| {question}"
RECIPE = Path(__file__).parents[1] / "recipes" / "squad-t5-base.yaml"
ANSWER_SCORES, ROUGE_SCORES = ("exact_match", "f1"), ("rouge1", "rouge2", "rougeL")
BUDGET_CASES = {
    "t5-small": (jobs.T5, TRAIN, ""),
    "flan-t5-small, LoRA": ("google/flan-t5-small", DIALOGSUM, "--lora"),
    "distilgpt2": (jobs.GPT2, GSM8K, ""),
    "distilgpt2, GaLore, nothing offloaded": (jobs.GPT2, GSM8K, "--optimizer galore --no-offload --no-recompute"),
    "distilgpt2, 8-bit AdamW, nothing offloaded": (jobs.GPT2, GSM8K, "--optimizer adamw-8bit --no-offload"),
    "SmolLM2-135M, LoRA, micro-batches of 512 tokens": (SMOL, GSM8K, "--lora --micro-tokens 512 --no-recompute"),
    "SmolLM2-135M, LoRA, bf16 base": (SMOL, GSM8K, "--lora --base-precision bf16"),
    "DistilBERT, masked-lm, 3 frozen layers": (jobs.DISTILBERT, GSM8K, "--task masked-lm --text answer --freeze 3"),
}


def evaluate_t5(path: Path) -> dict:
    scores = json.loads(run_snugfit("evaluate", jobs.T5, path, "--json").stdout)
    return {name: scores[name] for name in ANSWER_SCORES}


def train(names: tuple[str, ...], *arguments) -> dict:
    """Those scores before and after training, and the command's peak memory."""
    outcome = run_snugfit("train", *arguments, "--json")
    scores = json.loads(outcome.stdout)["eval"]
    return {
        "before": {name: scores[f"{name}_before"] for name in names},
        "after": {name: scores[name] for name in names},
        "peak_gib": outcome.peak_bytes / GIB,
    }


def released(folder: Path) -> dict:
    return evaluate_t5(data.path(DEV))


def spaced(folder: Path) -> dict:
    """T5's authors put spaces around punctuation, in the questions, the passages and the references alike."""

    def space(text: str) -> str:
        return " ".join(re.sub(f"[{re.escape(string.punctuation)}]", r" \g<0> ", text).split())

    rows = [
        {
            "question": space(row["question"]),
            "context": space(row["context"]),
            "answers": [space(answer) for answer in row["answers"]["text"]],
        }
        for row in records(DEV)
    ]
    path = folder / "spaced.json"
    path.write_text(json.dumps(rows), encoding="utf-8")
    return evaluate_t5(path)


def prompt(folder: Path) -> dict:
    dev = sample_file(folder, DEV, 1000)
    options = ["--model", jobs.T5, "--prompt", UNSEEN_PROMPT, "--epochs", 1, "--out", folder / "run"]
    figures = train(("f1",), sample_file(folder, TRAIN, 2000), "--eval", dev, *options)
    return figures | {"f1_with_usual_prompt": evaluate_t5(dev)["f1"]}


def founding(folder: Path) -> dict:
    options = [data.path(TRAIN), "--eval", sample_file(folder, DEV, 1000), "--config", RECIPE, "--memory", "6GiB"]
    plan = json.loads(run_snugfit("plan", *options, "--json").stdout)
    figures = train(ANSWER_SCORES, *options, "--max-steps", 3, "--out", folder / "run")
    return figures | {"planned_gib": plan["peak_bytes"] / GIB}


def chat(folder: Path) -> dict:
    held_out, run = sample_file(folder, "chat/gsm8k-test.jsonl", 200), folder / "run"
    options = ["--model", SMOL, "--lora", "--epochs", 1, "--memory", "2GiB", "--out", run]
    return train(("loss",), sample_file(folder, GSM8K, 500), "--eval", held_out, *options)


def summaries(folder: Path) -> dict:
    held_out = sample_file(folder, "dialogsum/dialogsum.dev.jsonl", 200)
    options = ["--model", jobs.T5, "--epochs", 1, "--out", folder / "run"]
    return train(ROUGE_SCORES, sample_file(folder, DIALOGSUM, 500), "--eval", held_out, *options)


def budgets(folder: Path) -> dict:
    """Whole commands, with evaluation and test, under the least budget that snugfit accepts for each."""
    figures = {}
    for title, (model, name, flags) in BUDGET_CASES.items():
        held_out = sample_file(folder, name, 3)
        options = [sample_file(folder, name, 8), "--eval", held_out, "--test", held_out, "--model", model]
        options += [*flags.split(), "--batch-size", 4, "--epochs", 1, "--out", folder / "run", "--overwrite"]
        refusal = watch("-m", "snugfit", "train", *options, "--memory", "100MiB").stderr
        least = re.search(r"works is --memory (\S+)\.", refusal)
        if not least:
            raise SystemExit(refusal)
        peak = run_snugfit("train", *options, "--memory", least[1]).peak_bytes
        figures[title] = {"least_budget_mib": budget_bytes(least[1]) / MIB, "peak_mib": peak / MIB}
        print(title, figures[title], flush=True)
    return figures


def _percent(scores: dict, names: tuple[str, ...]) -> str:
    return ", ".join(f"{100 * scores[name]:.1f}" for name in names)


def table(figures: dict) -> str:
    def before_and_after(part: str, names: tuple[str, ...]) -> list[str]:
        return [_percent(figures[part]["before"], names), _percent(figures[part]["after"], names)]

    rows = [
        [
            "t5-small",
            "None",
            "All 10,570 SQuAD dev questions",
            "Exact match, F1",
            _percent(figures["released"], ANSWER_SCORES),
            "",
        ],
        [
            "t5-small",
            "1 epoch of 2,000 SQuAD rows, with a prompt format that is new to it",
            "1,000 dev questions",
            "F1",
            *before_and_after("prompt", ("f1",)),
        ],
        [
            "t5-base",
            "3 steps of `recipes/squad-t5-base.yaml` (batch size 256), `--memory 6GiB`",
            "The same 1,000",
            "Exact match, F1",
            *before_and_after("founding", ANSWER_SCORES),
        ],
        [
            "SmolLM2-135M",
            "1 epoch of 500 GSM8K rows, LoRA, `--memory 2GiB`",
            "200 test rows",
            "Loss",
            f"{figures['chat']['before']['loss']:.3f}",
            f"{figures['chat']['after']['loss']:.3f}",
        ],
        [
            "t5-small",
            "1 epoch of 500 DialogSum rows",
            "200 dev rows",
            "ROUGE-1, 2, L",
            *before_and_after("summaries", ROUGE_SCORES),
        ],
    ]
    return markdown.table(["Model", "Fine-tuning", "Scored on", "Metric", "Before", "After"], rows)


def notes(figures: dict) -> str:
    with_spaces, t5_base, smol = figures["spaced"], figures["founding"], figures["chat"]
    paragraphs = [
        "T5's authors report 76.3 and 85.0 for the released t5-small, which is "
        f"{85.0 - 100 * figures['released']['f1']:.1f} more in F1. snugfit's answers are those of transformers' "
        "`generate`, and its scorer reproduces the official SQuAD figures. With spaces around punctuation, as in the "
        f"authors' preprocessing, it scores {100 * with_spaces['exact_match']:.1f} and {100 * with_spaces['f1']:.1f}.",
        "A score on 1,000 questions has an interval of about 2 points either way. With its usual prompt format and no "
        f"fine-tuning, t5-small's F1 on them is {100 * figures['prompt']['f1_with_usual_prompt']:.1f}. The published "
        "scores for the t5-base settings, 81.56 and 89.96, are after 4 epochs and on the whole dev set. The t5-base "
        f"run peaked at {t5_base['peak_gib']:.2f} GiB, against an estimate of {t5_base['planned_gib']:.2f} GiB.",
        f"The SmolLM2 run peaked at {smol['peak_gib']:.2f} GiB.",
    ]
    return "\n\n".join(map(markdown.paragraph, paragraphs))


def budgets_table(figures: dict) -> str:
    rows = []
    for title, own in figures["budgets"].items():
        rows.append([title, f"{own['least_budget_mib']:.0f}", f"{own['peak_mib']:.0f}"])
    return markdown.table(["Job", "Smallest budget, MiB", "Peak, MiB"], rows)


PARTS = {part.__name__: part for part in (released, spaced, prompt, founding, chat, summaries, budgets)}
BLOCKS = {"table": table, "notes": notes, "budgets": budgets_table}
