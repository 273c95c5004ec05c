"""The scripts of examples/trainer beside snugfit's own API.

Both train on the same rows for three epochs. Each one's speed is that of the faster of its last two. The target
for a script is 90% of `snugfit.train`'s speed.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

from transformers import TrainerCallback

import snugfit
from benchmarks import jobs, markdown
from benchmarks.data.rows import records, sample, write_jsonl
from benchmarks.scripts import FOLDER, run_script
from snugfit.compat import Trainer

EPOCHS = 3
BERT = "google-bert/bert-base-cased"
MODEL_NAMES = {jobs.DISTILBERT: "DistilBERT", jobs.T5: "t5-small", BERT: "bert-base-cased", jobs.GPT2: "distilgpt2"}


@dataclass(frozen=True)
class Case:
    """`arguments` are for the script, and `settings` for `snugfit.train`."""

    title: str
    script: str
    rows: Callable[[], list[dict]]
    model: str
    batch_size: int
    arguments: tuple[str, ...] = ()
    settings: dict = field(default_factory=dict)


def tweets() -> list[dict]:
    rows = records(jobs.TRAIN_TWEETS)[:128]
    names = sorted({row["label"] for row in rows})
    return [{**row, "label": names.index(row["label"])} for row in rows]


def pairs() -> list[dict]:
    names = {"0": "other", "1": "same"}
    return [
        {"sentence1": row["#1 String"], "sentence2": row["#2 String"], "label": names[row["Quality"]]}
        for row in sample("mrpc/train.tsv", 64)
    ]


def questions() -> list[dict]:
    rows = sample("squad/train-v1.1-first44.json", 32)
    firsts = [{name: values[0] for name, values in row["answers"].items()} for row in rows]
    return [{**row, "answers": [first]} for row, first in zip(rows, firsts, strict=True)]


def sentences() -> list[dict]:
    return sample("wnut17/wnut17train.conll", 96)


def solutions() -> list[dict]:
    return [{"text": row["answer"]} for row in sample("chat/gsm8k-train.jsonl", 24)]


_AS_TEXT = {"task": "seq2seq", "prompt": "question: {question} context: {context}", "max_target_length": 16}
CASES = {
    "tweets": Case("Tweet classification", "tweets", tweets, jobs.DISTILBERT, 128),
    "squad-t5": Case("SQuAD as seq2seq", "squad_t5", questions, jobs.T5, 256, settings=_AS_TEXT),
    "pairs": Case("Sentence pairs", "pairs", pairs, BERT, 32, ("longest",)),
    "padded-pairs": Case("Sentence pairs, padded to 128", "pairs", pairs, BERT, 32, ("max_length",)),
    "tagging": Case("NER", "tagging", sentences, jobs.DISTILBERT, 16),
    "lora": Case("Causal LM with LoRA", "lora", solutions, jobs.GPT2, 8, settings={"task": "causal-lm", "lora": True}),
    "answers": Case(
        "Extractive question answering", "answers", questions, jobs.DISTILBERT, 16, settings={"task": "extractive-qa"}
    ),
}


class Clock(TrainerCallback):
    def __init__(self):
        self.ticks = []

    def tick(self, *arguments, **keywords) -> None:
        self.ticks.append(time.perf_counter())

    on_step_end = tick

    def epoch_seconds(self) -> float:
        steps = len(self.ticks) // EPOCHS
        ends = self.ticks[steps - 1 :: steps]
        return min(ends[1] - ends[0], ends[2] - ends[1])


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=1, metavar="N", help="1 to 9. Default: 1.")


def start_script(case: Case, folder: Path, rows: Path) -> None:
    out = folder / "script"
    if case.script == "tweets":
        edits = {'split["train"]': "rows", '"epoch"': '"no"', "epochs=4": f"epochs={EPOCHS}"}
        run_script(case.script, [case.model, rows, out], edits=edits)
    elif case.script == "squad_t5":
        given = json.loads((FOLDER / "squad_t5.json").read_text())
        given |= {"model_name_or_path": case.model, "output_dir": str(out), "num_train_epochs": EPOCHS}
        config = folder / "args.json"
        config.write_text(json.dumps(given))
        run_script(case.script, [config, rows])
    else:
        flags = ["--output_dir", out, "--per_device_train_batch_size", case.batch_size, "--num_train_epochs", EPOCHS]
        run_script(case.script, [case.model, rows, *case.arguments, *flags, "--save_strategy", "no"])


def script_seconds(case: Case, folder: Path, rows: Path) -> float:
    clock, train = Clock(), Trainer.train

    def train_with_clock(trainer: Trainer, *arguments, **keywords):
        trainer.add_callback(clock)
        return train(trainer, *arguments, **keywords)

    with patch.object(Trainer, "train", train_with_clock):
        start_script(case, folder, rows)
    return clock.epoch_seconds()


def own_seconds(case: Case, folder: Path, rows: Path) -> float:
    clock = Clock()
    settings = {"model": case.model, "batch_size": case.batch_size, "epochs": EPOCHS, "eval_size": 0, **case.settings}
    snugfit.train(rows, out=folder / "own", overwrite=True, quiet=True, callbacks=[clock.tick], **settings)
    return clock.epoch_seconds()


def compare(case: Case, folder: Path, rounds: int) -> dict:
    rows = write_jsonl(folder / "rows.jsonl", case.rows())
    shares = [own_seconds(case, folder, rows) / script_seconds(case, folder, rows) for _ in range(rounds)]
    return {"shares_of_own_speed": shares}


def table(figures: dict) -> str:
    rows = []
    for part, case in CASES.items():
        shares = ", ".join(f"{share:.0%}" for share in figures[part]["shares_of_own_speed"])
        rows.append([case.title, MODEL_NAMES[case.model], shares])
    return markdown.table(["Script", "Model", "Speed relative to `snugfit.train`, in each run"], rows)


PARTS = {name: partial(compare, case) for name, case in CASES.items()}
BLOCKS = {"table": table}
