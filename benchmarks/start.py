"""The CPU and wall seconds of short commands, from the start of Python to its exit."""

import os
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path

from benchmarks import jobs, markdown
from benchmarks.harness import run_python

TRIES = 2
TEXT = ["--input", "I was charged twice"]
# Each has its title, its arguments and its exit code.
COMMANDS = {
    "onnx": ("`predict`, ONNX export", ["predict", "onnx", *TEXT], 0),
    "ctranslate2": ("`predict`, CTranslate2 export", ["predict", "ctranslate2", *TEXT, "--max-new-tokens", "8"], 0),
    "run": ("`predict`, run folder", ["predict", "run", *TEXT], 0),
    "label": ("`evaluate` refuses an unknown label", ["evaluate", "run", "wrong.csv"], 2),
    "column": ("`train` refuses an unknown column", ["train", "wrong.csv", "--label", "kind"], 2),
}
PREPARE = """
import os, sys
import snugfit
folder, data, classifier, writer = sys.argv[1:]
os.chdir(folder)
snugfit.export(snugfit.train(data, model=classifier, max_steps=1, out="run"), "onnx")
snugfit.export(writer, "ctranslate2", int8=True)
"""


def timed(arguments: list[str], code: int, folder: Path) -> dict:
    before, started = os.times(), time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "snugfit", *arguments], cwd=folder, capture_output=True, text=True)
    wall, after = time.perf_counter() - started, os.times()
    if done.returncode != code:
        raise SystemExit(f"snugfit {' '.join(arguments)} ended with {done.returncode}.\n{done.stderr}")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return {"cpu_seconds": cpu, "wall_seconds": wall}


def commands(folder: Path) -> dict:
    run_python("-c", PREPARE, folder, files("snugfit") / "examples" / "support.csv", jobs.MINILM, jobs.T5)
    (folder / "wrong.csv").write_text("text,label\nI was charged twice,billing\nHello,greeting\n")
    return {
        name: min((timed(arguments, code, folder) for _ in range(TRIES)), key=lambda own: own["cpu_seconds"])
        for name, (_, arguments, code) in COMMANDS.items()
    }


def table(figures: dict) -> str:
    rows = [
        [title, *(f"{figures['commands'][name][kind]:.1f}" for kind in ("cpu_seconds", "wall_seconds"))]
        for name, (title, *_) in COMMANDS.items()
    ]
    return markdown.table(["Command", "CPU seconds", "Wall seconds"], rows)


PARTS = {"commands": commands}
BLOCKS = {"table": table}
