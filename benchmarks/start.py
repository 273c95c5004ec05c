"""The CPU and wall seconds of short commands, from the start of Python to its exit, beside an earlier commit's."""

import os
import shutil
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path

from benchmarks import jobs, markdown
from benchmarks.harness import run_python

BEFORE, TRIES = "f31af6a", 2
ROOT = Path(__file__).parents[1]
TEXT = ["--input", "I was charged twice"]
# Each has its title, its arguments and its exit code.
COMMANDS = {
    "onnx": ("`predict`, ONNX export", ["predict", "onnx", *TEXT], 0),
    "ctranslate2": ("`predict`, CTranslate2 export", ["predict", "ctranslate2", *TEXT, "--max-new-tokens", "8"], 0),
    "run": ("`predict`, run folder", ["predict", "run", *TEXT], 0),
    "label": ("`evaluate` refuses an unknown label", ["evaluate", "run", "wrong.csv"], 2),
    "column": ("`train` refuses an unknown column", ["train", "wrong.csv", "--label", "kind"], 2),
}
# The earlier commit makes the models, since it may not read a later format.
PREPARE = """
import os, sys
folder, data, classifier, writer = sys.argv[1:]
os.chdir(folder)
sys.path.insert(0, os.path.abspath("src"))
import snugfit
snugfit.export(snugfit.train(data, model=classifier, max_steps=1, out="run"), "onnx")
snugfit.export(writer, "ctranslate2", int8=True)
"""


def timed(arguments: list[str], code: int, source: Path, folder: Path) -> dict:
    command, environment = [sys.executable, "-m", "snugfit", *arguments], os.environ | {"PYTHONPATH": str(source)}
    before, started = os.times(), time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    wall, after = time.perf_counter() - started, os.times()
    if done.returncode != code:
        raise SystemExit(f"snugfit {' '.join(arguments)} ended with {done.returncode}.\n{done.stderr}")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return {"cpu_seconds": cpu, "wall_seconds": wall}


def commands(folder: Path) -> dict:
    subprocess.run(["git", "archive", BEFORE, "src", "--output", folder / "before.tar"], cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "before.tar", folder)
    run_python("-c", PREPARE, folder, files("snugfit") / "examples" / "support.csv", jobs.MINILM, jobs.T5)
    (folder / "wrong.csv").write_text("text,label\nI was charged twice,billing\nHello,greeting\n")
    sources, figures = {"before": folder / "src", "now": ROOT / "src"}, {}
    for name, (_, arguments, code) in COMMANDS.items():
        tries = [{side: timed(arguments, code, path, folder) for side, path in sources.items()} for _ in range(TRIES)]
        figures[name] = {
            side: min((one[side] for one in tries), key=lambda own: own["cpu_seconds"]) for side in sources
        }
    return figures


def table(figures: dict) -> str:
    cells = [(side, kind) for side in ("now", "before") for kind in ("cpu_seconds", "wall_seconds")]
    rows = [
        [title, *(f"{figures['commands'][name][side][kind]:.1f}" for side, kind in cells)]
        for name, (title, *_) in COMMANDS.items()
    ]
    return markdown.table(["Command", "CPU seconds", "Wall seconds", f"CPU, at {BEFORE}", f"Wall, at {BEFORE}"], rows)


PARTS = {"commands": commands}
BLOCKS = {"table": table}
