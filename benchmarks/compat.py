"""The scripts of examples/trainer beside snugfit's own API and transformers' Trainer.

All train on the same rows for three epochs. Each one's speed is that of the faster of its last two; Trainer stops
after its second. The targets for a script are 90% of `snugfit.train`'s speed in the same precision, and all of
Trainer's. The part `layerwise` measures the peak memory of GaLore, with and without layer-wise updates.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import transformers

import snugfit
from benchmarks import harness, jobs, markdown
from benchmarks.data.rows import records, sample, write_jsonl
from benchmarks.scripts import FOLDER, run_script
from snugfit import compat
from snugfit.kernels.cpu import gains_from_bf16

EPOCHS = 3
BERT = "google-bert/bert-base-cased"
MODEL_NAMES = {jobs.DISTILBERT: "DistilBERT", jobs.T5: "t5-small", BERT: "bert-base-cased", jobs.GPT2: "distilgpt2"}
_GALORES = ("galore_adamw", "galore_adamw_layerwise")
# What a script for transformers 2 needs to run on 5.
_T5_FOR_THE_PEER = {
    "TextToTextCollator(DataCollator)": "TextToTextCollator",
    "collate_batch": "__call__",
    "lm_labels": "labels",
    ", prediction_loss_only=True": "",
}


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
        for row in sample("mrpc/train.tsv", 32)
    ]


def questions() -> list[dict]:
    rows = sample("squad/train-v1.1-first44.json", 16)
    firsts = [{name: values[0] for name, values in row["answers"].items()} for row in rows]
    return [{**row, "answers": [first]} for row, first in zip(rows, firsts, strict=True)]


def sentences() -> list[dict]:
    return sample("wnut17/wnut17train.conll", 48)


def solutions() -> list[dict]:
    return [{"text": row["answer"]} for row in sample("chat/gsm8k-train.jsonl", 16)]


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


class Clock(transformers.TrainerCallback):
    def __init__(self, cpu_time: bool):
        self.ends, self.now = [], time.process_time if cpu_time else time.perf_counter

    def tick(self, step) -> None:
        if step.epoch % 1 == 0:
            self.ends.append(self.now())

    def on_step_end(self, args, state, control, **keywords) -> None:
        self.tick(state)
        # The peer is slow, and its second epoch is enough to show that.
        control.should_training_stop |= len(self.ends) == 2 and not isinstance(args, compat.TrainingArguments)

    def epoch_seconds(self) -> float:
        return min(after - before for before, after in pairwise(self.ends))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=1, metavar="N", help="1 to 9. Default: 1.")
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine, with OMP_NUM_THREADS=1.")


class Trained(Exception):
    """Ends a script, whose further work is not measured."""


def start_script(case: Case, folder: Path, rows: Path, bf16: bool, peer: bool) -> None:
    out = folder / "script"
    if case.script == "tweets":
        edits = {'split["train"]': "rows", '"epoch"': '"no"', "epochs=4": f"epochs={EPOCHS}"}
        run_script(case.script, [case.model, rows, out], peer, edits | {"fp16=True": f"bf16={bf16}"})
    elif case.script == "squad_t5":
        given = json.loads((FOLDER / "squad_t5.json").read_text())
        if peer:
            kept = ("max_len", "target_max_len", "learning_rate", "do_train")
            given = {name: given[name] for name in kept}
            given |= {"gradient_accumulation_steps": case.batch_size // 8, "remove_unused_columns": False}
        given |= {"model_name_or_path": case.model, "output_dir": str(out), "num_train_epochs": EPOCHS, "bf16": bf16}
        config = folder / "args.json"
        config.write_text(json.dumps(given | {"save_strategy": "no"}))
        run_script(case.script, [config, rows], peer, _T5_FOR_THE_PEER if peer else {})
    else:
        flags = ["--output_dir", out, "--per_device_train_batch_size", case.batch_size, "--num_train_epochs", EPOCHS]
        flags += ["--save_strategy", "no", "--bf16", bf16]
        run_script(case.script, [case.model, rows, *case.arguments, *flags], peer)


def script_seconds(case: Case, folder: Path, rows: Path, clock: Clock, bf16: bool = False, peer: bool = False) -> float:
    kind = transformers.Trainer if peer else compat.Trainer
    train = kind.train

    def train_with_clock(trainer, **keywords):
        trainer.add_callback(clock)
        train(trainer)
        raise Trained

    with patch.object(kind, "train", train_with_clock), suppress(Trained):
        start_script(case, folder, rows, bf16, peer)
    return clock.epoch_seconds()


def own_seconds(case: Case, folder: Path, rows: Path, clock: Clock, precision: str) -> float:
    settings = {"model": case.model, "batch_size": case.batch_size, "epochs": EPOCHS, "eval_size": 0, **case.settings}
    settings |= {"precision": precision, "overwrite": True, "quiet": True}
    snugfit.train(rows, out=folder / "own", callbacks=[clock.tick], **settings)
    return clock.epoch_seconds()


def compare(case: Case, folder: Path, rounds: int, cpu_time: bool) -> dict:
    """bf16 only where the CPU gains from it."""
    given, clock = (case, folder, write_jsonl(folder / "rows.jsonl", case.rows())), partial(Clock, cpu_time)
    figures = {"shares_of_own_speed": [], "shares_in_bf16": [], "times_the_peers_speed": [], "cpu_time": cpu_time}
    for _ in range(rounds):
        own, script = own_seconds(*given, clock(), "fp32"), script_seconds(*given, clock())
        figures["shares_of_own_speed"].append(own / script)
        figures["times_the_peers_speed"].append(script_seconds(*given, clock(), peer=True) / script)
        if gains_from_bf16():
            figures["shares_in_bf16"].append(
                own_seconds(*given, clock(), "bf16") / script_seconds(*given, clock(), bf16=True)
            )
    return figures


def train_with(optim: str, out: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(jobs.SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(jobs.SMOLLM, dtype="float32")
    rows = [{"input_ids": (ids := tokenizer(row["text"]).input_ids[:128]), "labels": ids} for row in solutions()]
    given = {"optim": optim, "optim_target_modules": ["self_attn", "mlp"], "max_grad_norm": 0, "max_steps": EPOCHS}
    args = compat.TrainingArguments(out, per_device_train_batch_size=1, save_strategy="no", **given)
    print(compat.Trainer(model, args, train_dataset=rows).train().training_loss)


def layerwise(folder: Path, **options) -> dict:
    runs = {optim: harness.run_python("-m", "benchmarks.compat", optim, folder) for optim in _GALORES}
    return {
        optim: {"peak_bytes": run.peak_bytes, "loss": float(run.stdout.splitlines()[-1])} for optim, run in runs.items()
    }


def table(figures: dict) -> str:
    forms = {"shares_of_own_speed": "{:.0%}", "shares_in_bf16": "{:.0%}", "times_the_peers_speed": "{:.1f}x"}
    rows = [
        [case.title, MODEL_NAMES[case.model]]
        + [", ".join(map(form.format, figures[part].get(name, []))) or "Not measured" for name, form in forms.items()]
        for part, case in CASES.items()
    ]
    return markdown.table(["Script", "Model", "Of `snugfit.train`, fp32", "The same, bf16", "Of Trainer, fp32"], rows)


def layerwise_table(figures: dict) -> str:
    rows = [
        [f"`{optim}`", f"{run['peak_bytes'] / harness.GIB:.2f} GiB", f"{run['loss']:.4f}"]
        for optim, run in figures["layerwise"].items()
    ]
    return markdown.table(["`optim`", "Peak memory", "Mean loss"], rows)


PARTS = {name: partial(compare, case) for name, case in CASES.items()} | {"layerwise": layerwise}
BLOCKS = {"table": table, "layerwise": layerwise_table}

if __name__ == "__main__":
    train_with(*sys.argv[1:])
