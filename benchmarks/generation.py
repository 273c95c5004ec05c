"""SmolLM2-135M learns 500 GSM8K rows with LoRA, and then answers 200 test questions greedily.

Times are CPU seconds of the whole process, on one thread. The parts share the trained models: give the same --work
folder to parts that are run separately. `release` needs a git checkout.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks import markdown, side_by_side
from benchmarks.data.rows import sample_file
from benchmarks.harness import GIB, Outcome, run_python, run_snugfit

MODEL, MEMORY, QUESTIONS = "HuggingFaceTB/SmolLM2-135M", "2GiB", 200
RELEASE = "1e6a73f"
"""The last commit without continuous batching."""
# An answer that has the same run of so many words three times is going in circles.
LOOP_WORDS = 8


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work", type=Path, metavar="DIR", help="Where the trained models are kept.")


def files(work: Path) -> tuple[Path, Path]:
    return sample_file(work, "chat/gsm8k-train.jsonl", 500), sample_file(work, "chat/gsm8k-test.jsonl", QUESTIONS)


def trained(work: Path, name: str = "lora", *flags: str) -> dict:
    """The figures of the run in `work / name`, which is trained if it is not there."""
    if not (path := work / f"{name}.json").exists():
        train, test = files(work)
        options = ["--model", MODEL, "--lora", "--epochs", 1, "--memory", MEMORY, "--out", work / name, *flags]
        outcome = run_snugfit("train", train, "--eval", test, *options, "--json")
        scores = json.loads(outcome.stdout)["eval"]
        figures = {"loss_before": scores["loss_before"], "loss": scores["loss"], "peak_gib": outcome.peak_bytes / GIB}
        path.write_text(json.dumps(figures), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def qlora(work: Path) -> dict:
    """The merged model is scored again from its saved files."""
    figures = trained(work, "qlora", "--base-precision", "4bit")
    merged = json.loads(run_snugfit("evaluate", work / "qlora" / "model", files(work)[1], "--json").stdout)["loss"]
    return figures | {"merged_loss": merged, "passed": merged <= 1.02 * trained(work)["loss"]}


def is_looping(text: str) -> bool:
    words = text.replace("=", " ").replace("+", " ").split()
    runs = Counter(zip(*(words[start:] for start in range(LOOP_WORDS)), strict=False))
    return max(runs.values(), default=0) >= 3


def answering(work: Path, name: str, command: Callable[[], Outcome]) -> dict:
    """`command` prints a prediction a line. They are kept, and compared with those of the other parts."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    outcome = command()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    answers = [json.loads(line) for line in outcome.stdout.splitlines()]
    texts = [answer["text"] for answer in answers]
    (work / f"{name}.answers").write_text(json.dumps(texts), encoding="utf-8")
    others = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in work.glob("*.answers")}
    unfinished = [answer["text"] for answer in answers if answer["finish_reason"] != "stop"]
    return {
        "seconds": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "peak_gib": outcome.peak_bytes / GIB,
        "stop": len(answers) - len(unfinished),
        "unfinished_and_looping": sum(map(is_looping, unfinished)),
        "unfinished_after_a_result": sum("####" in text for text in unfinished),
        "same_as": {other: sum(map(str.__eq__, texts, own)) for other, own in others.items() if other != name},
    }


def predict(work: Path, run: str = "lora") -> Outcome:
    return run_snugfit("predict", work / run / "model", files(work)[1], "--memory", MEMORY)


def ours(work: Path) -> dict:
    trained(work)
    return answering(work, "snugfit", lambda: predict(work))


def release(work: Path) -> dict:
    """It gets a copy of the model whose manifest it can read."""
    trained(work)
    archive = subprocess.run(["git", "archive", RELEASE, "src"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", work], input=archive, check=True)
    (model := work / "release" / "model").mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-r", work / "lora" / "model", model.parent], check=True)
    stored = json.loads((model / "snugfit.json").read_text(encoding="utf-8"))
    (model / "snugfit.json").write_text(json.dumps(stored | {"format_version": 8, "data_version": 4}), encoding="utf-8")
    with patch.dict(os.environ, {"PYTHONPATH": str(work / "src")}):
        return answering(work, "release", lambda: predict(work, "release"))


def stock(work: Path) -> dict:
    trained(work)
    peer = ["-m", "benchmarks.generation_peer", "generate", work / "lora" / "model", files(work)[1]]
    return answering(work, "stock", lambda: run_python(*peer))


def trl(work: Path) -> dict:
    """TRL trains on the same tokens with the same settings. snugfit scores its model and generates with it."""
    trained(work)
    train, test = files(work)
    if not (model := work / "trl" / "model").exists():
        run_python("-m", "benchmarks.generation_peer", "train", work / "lora", train, model)
    loss = json.loads(run_snugfit("evaluate", model, test, "--json").stdout)["loss"]
    return answering(work, "trl", lambda: predict(work, "trl")) | {"loss": loss}


def run(parts: list[str], work: Path | None) -> Iterator[tuple[str, dict]]:
    with tempfile.TemporaryDirectory() as temporary:
        (folder := work or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for part in parts:
            figures = PARTS[part](folder)
            print(json.dumps(figures), file=sys.stderr, flush=True)
            yield part, figures


def speed_table(figures: dict) -> str:
    titles = {
        "stock": "`generate`, sorted by length, in batches of 32",
        "release": "snugfit without continuous batching",
        "snugfit": "snugfit",
    }
    rows = []
    for part, title in titles.items():
        own = figures[part]
        ratio = "" if part == "snugfit" else side_by_side.times(own["seconds"] / figures["snugfit"]["seconds"])
        same = figures["snugfit"]["same_as"].get(part, own["same_as"].get("snugfit", ""))
        rows.append([title, f"{own['seconds'] / 60:.1f}", f"{own['peak_gib']:.2f}", ratio, str(same)])
    return markdown.table(["Run with", "CPU minutes", "Peak memory, GiB", "snugfit's speed-up", "Same answers"], rows)


def stopping_table(figures: dict) -> str:
    rows = [
        [title, f"{loss:.3f}", str(own["stop"]), str(own["unfinished_and_looping"])]
        for title, loss, own in (
            ("snugfit", figures["lora"]["loss"], figures["snugfit"]),
            ("TRL", figures["trl"]["loss"], figures["trl"]),
        )
    ]
    return markdown.table(["Trained with", "Test loss", f"Answers of {QUESTIONS} that stop", "That repeat"], rows)


def qlora_table(figures: dict) -> str:
    rows = [
        [title, *(f"{own[name]:.3f}" for name in ("loss_before", "loss")), f"{own['peak_gib']:.2f}"]
        for title, own in (("fp32", figures["lora"]), ("4-bit", figures["qlora"]))
    ]
    return markdown.table(["Base weights", "Test loss before", "After", "Peak memory, GiB"], rows)


PARTS = {"lora": trained, "qlora": qlora, "release": release, "stock": stock, "snugfit": ours, "trl": trl}
BLOCKS = {"speed": speed_table, "stopping": stopping_table, "qlora": qlora_table}
