"""A fifth of Banking77's labels, and the rest of its texts: how much of its gap to a teacher a small model closes."""

import json
import random
from pathlib import Path

import snugfit
from benchmarks import data, jobs, markdown
from benchmarks.data.rows import read_csv, write_jsonl
from benchmarks.harness import MIB

TEACHER = "sentence-transformers/all-mpnet-base-v2"
TITLES = {
    "teacher": "Teacher, all-mpnet-base-v2",
    "alone": "all-MiniLM-L6-v2 alone",
    "student": "The same as a student",
}


def banking(folder: Path, seed: int = 0) -> dict:
    rows = read_csv(data.path("banking77/train.csv"))
    random.Random(seed).shuffle(rows)
    labelled = rows[: len(rows) // 5]
    texts = write_jsonl(folder / "texts.jsonl", [{"text": row["text"]} for row in rows[len(labelled) :]])

    def accuracy(name: str, **settings) -> float:
        run = snugfit.train(labelled, test=data.path("banking77/test.csv"), seed=seed, out=folder / name, **settings)
        print(name, run.metrics["test"]["accuracy"], flush=True)
        return run.metrics["test"]["accuracy"]

    scores = {"alone": accuracy("alone", model=jobs.MINILM), "teacher": accuracy("teacher", model=TEACHER)}
    scores["student"] = accuracy("student", model=jobs.MINILM, teacher=folder / "teacher", unlabelled=texts)
    found = json.loads((folder / "student/details.json").read_text())["distillation"]
    sizes = {name: {key: own[key] for key in ("rows_a_second", "bytes")} for name, own in found.items()}
    return {"accuracy": scores, **sizes}


def table(figures: dict) -> str:
    found, rows = figures["banking77"], []
    for name, title in TITLES.items():
        own = found.get(name)
        costs = [f"{own['rows_a_second']:.0f}", f"{own['bytes'] / MIB:.0f}"] if own else ["", ""]
        rows.append([title, f"{100 * found['accuracy'][name]:.1f}", *costs])
    teacher, alone, student = map(found["accuracy"].get, TITLES)
    closed = markdown.paragraph(f"The student closes {(student - alone) / (teacher - alone):.0%} of the gap.")
    return markdown.table(["Model", "Test accuracy", "Rows a second", "MiB"], rows) + "\n\n" + closed


PARTS = {"banking77": banking}
BLOCKS = {"table": table}
