"""A classifier's ONNX exports beside `transformers.pipeline`, and the CTranslate2 exports of generative models."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sklearn.metrics import f1_score
from transformers import pipeline

import snugfit
from benchmarks import data, jobs, markdown, side_by_side
from benchmarks.data.rows import records, sample_file
from benchmarks.harness import MIB

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
GENERATOR_ROWS = 40


@dataclass(frozen=True)
class Generator:
    title: str
    model: str
    rows: str
    score: str
    score_text: str


GENERATORS = {
    "t5": Generator(
        "t5-small, DialogSum", jobs.T5, "dialogsum/dialogsum.dev.jsonl", "rouge1", "ROUGE-1 from {:.3f} to {:.3f}"
    ),
    "smollm2": Generator(
        "SmolLM2-135M-Instruct, GSM8K",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "chat/gsm8k-test.jsonl",
        "loss",
        "Loss from {:.2f} to {:.2f}",
    ),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", help="For `onnx`: a DistilBERT run on the tweets. Default: train one.")


def timed(predict: Callable[[list[str]], list[dict]], texts: list[str]) -> tuple[float, list[str]]:
    predict(texts[:32])
    started = time.perf_counter()
    labels = [row["label"] for row in predict(texts)]
    return len(texts) / (time.perf_counter() - started), labels


def onnx(folder: Path, run: str | None) -> dict:
    if run is None:
        files = {"eval": data.path(jobs.VALIDATION_TWEETS), "out": folder / "run"}
        run = snugfit.train(data.path(jobs.TRAIN_TWEETS), model=jobs.DISTILBERT, **files)
    model, test = snugfit.load(run, device="cpu"), data.path(jobs.TEST_TWEETS)
    rows = records(jobs.TEST_TWEETS)
    texts, truth = [row["text"] for row in rows], [row["label"] for row in rows]
    peer = pipeline("text-classification", str(model.path / "model"), device="cpu")
    batch_size = max(BATCH_SIZES, key=lambda size: timed(partial(peer, batch_size=size), texts[:256])[0])
    peer_speed, peer_labels = timed(partial(peer, batch_size=batch_size), texts)
    fp32 = snugfit.export(model, folder / "fp32", data=test)
    int8 = snugfit.export(model, folder / "int8", int8=True, data=test)
    original_bytes = fp32.bytes[0]

    def figures(speed: float, labels: list[str], size: int) -> dict:
        return {"rows_a_second": speed, "size_mib": size / MIB, "macro_f1": f1_score(truth, labels, average="macro")}

    contenders = {"`pipeline`": figures(peer_speed, peer_labels, original_bytes)}
    ours = {"snugfit": (model, original_bytes), "ONNX": (fp32, fp32.bytes[1]), "ONNX int8": (int8, int8.bytes[1])}
    for label, (path, size) in ours.items():
        speed, labels = timed(snugfit.load(path, device="cpu").predict, texts)
        same = sum(own == other for own, other in zip(labels, peer_labels, strict=True))
        contenders[label] = figures(speed, labels, size) | {"speedup": speed / peer_speed, "same_label": same}
    return {"pipeline_batch_size": batch_size, "contenders": contenders}


def ctranslate2(generator: Generator, folder: Path, **_) -> dict:
    rows = sample_file(folder, generator.rows, GENERATOR_ROWS)
    fp32 = snugfit.export(generator.model, folder / "fp32", data=rows)
    int8 = snugfit.export(generator.model, folder / "int8", int8=True, data=rows)
    original_score, int8_score = int8.scores[generator.score]
    return {
        "compared_rows": fp32.rows,
        "same_text": round(fp32.agreement * fp32.rows),
        "int8_same_text": round(int8.agreement * int8.rows),
        "score": original_score,
        "int8_score": int8_score,
    }


def onnx_table(figures: dict) -> str:
    rows = []
    for label, own in figures["onnx"]["contenders"].items():
        speedup = side_by_side.times(own["speedup"]) if "speedup" in own else ""
        same = f"{own['same_label']:,}" if "same_label" in own else ""
        size = f"{own['size_mib']:.0f} MiB"
        rows.append([label, f"{own['rows_a_second']:.1f}", speedup, size, same, f"{own['macro_f1']:.3f}"])
    header = ["Run with", "Rows/s", "Speed-up", "Size", "Same label as `pipeline`", "Macro-F1"]
    table = markdown.table(header, rows)
    return f"{table}\n\n`pipeline` runs at the fastest of seven batch sizes, {figures['onnx']['pipeline_batch_size']}."


def ctranslate2_table(figures: dict) -> str:
    rows = []
    for part, generator in GENERATORS.items():
        own = figures[part]
        scores = generator.score_text.format(own["score"], own["int8_score"])
        rows.append([generator.title, str(own["same_text"]), str(own["int8_same_text"]), scores])
    same_text = f"Identical outputs, out of {figures['t5']['compared_rows']}"
    return markdown.table(["Model and dataset", same_text, "Identical with int8", "Score with int8"], rows)


PARTS = {"onnx": onnx} | {name: partial(ctranslate2, generator) for name, generator in GENERATORS.items()}
BLOCKS = {"onnx": onnx_table, "ctranslate2": ctranslate2_table}
