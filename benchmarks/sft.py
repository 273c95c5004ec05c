"""One SFTTrainer script under both imports: SmolLM2-135M-Instruct with LoRA, on GSM8K as conversations.

Both run in fp32 with no gradient checkpointing, on the same steps. The first step is not timed.
"""

import argparse
import json
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks import jobs, markdown, side_by_side
from benchmarks.data.rows import sample
from benchmarks.harness import GIB, run_python

ROWS = 128
LIBRARIES = {"TRL": "trl", "snugfit": "snugfit.compat"}
CASES = {
    "padded": ("Batches of 4 rows", {"per_device_train_batch_size": 4}),
    "packed": ("Packed, 2 rows of 512", {"per_device_train_batch_size": 2, "packing": True, "max_length": 512}),
}


def script(library: str, out: str, settings: dict) -> dict:
    from datasets import Dataset
    from peft import LoraConfig

    from benchmarks.peer import Clock

    module, clock = import_module(library), Clock()
    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in sample("chat/gsm8k-train.jsonl", ROWS)
    ]
    usual = {"bf16": False, "gradient_checkpointing": False, "learning_rate": 1e-4, "logging_steps": 1}
    args = module.SFTConfig(out, save_strategy="no", report_to="none", disable_tqdm=True, **usual, **settings)
    adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    trainer = module.SFTTrainer(
        jobs.SMOLLM, args, train_dataset=Dataset.from_list(rows), callbacks=[clock], peft_config=adapter
    )
    trainer.train()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    tokens = steps[-1]["num_tokens"] - steps[0]["num_tokens"]
    return {"seconds": clock.ticks[-1] - clock.ticks[0], "tokens": tokens, "losses": [line["loss"] for line in steps]}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="How many are timed. Default: 3.")


def compare(settings: dict, folder: Path, steps: int) -> dict:
    """TRL's count of packed tokens includes padding, so both speeds use snugfit's."""
    given = json.dumps(settings | {"max_steps": 1 + steps})
    outcomes = {label: run_python("-m", __name__, library, folder, given) for label, library in LIBRARIES.items()}
    found = {label: json.loads(outcome.stdout.splitlines()[-1]) for label, outcome in outcomes.items()}
    contenders = {
        label: {
            "tokens_a_second": found["snugfit"]["tokens"] / own["seconds"],
            "peak_gib": outcomes[label].peak_bytes / GIB,
        }
        for label, own in found.items()
    }
    pairs = zip(*(own["losses"] for own in found.values()), strict=True)
    return {"contenders": contenders, "largest_loss_difference": max(abs(one - other) for one, other in pairs)}


def table(figures: dict) -> str:
    rows = []
    for part, (title, _) in CASES.items():
        peer, ours = (figures[part]["contenders"][label] for label in LIBRARIES)
        speeds, peaks = ([one[name] for one in (peer, ours)] for name in ("tokens_a_second", "peak_gib"))
        cells = [f"{speed:.0f}" for speed in speeds] + [side_by_side.times(speeds[1] / speeds[0])]
        rows.append([title, *cells, *(f"{peak:.2f}" for peak in peaks)])
    header = ["Steps", "TRL, tokens/s", "snugfit, tokens/s", "Speed-up", "TRL's peak, GiB", "snugfit's peak, GiB"]
    return markdown.table(header, rows)


PARTS = {name: partial(compare, settings) for name, (_, settings) in CASES.items()}
BLOCKS = {"table": table}

if __name__ == "__main__":
    print(json.dumps(script(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))))
