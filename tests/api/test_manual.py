"""Runs the manual's commands, page by page. A folder under each Hub name holds a tiny model in its place."""

import io
import json
import math
import shlex
import shutil
import sys

import pytest

import snugfit
from snugfit.tasks.registry import spec_of
from tests import tiny, tiny_language
from tests.test_docs import PAGES, ROOT, commands_in

ENCODERS = ["distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"]
ENCODERS += ["FacebookAI/roberta-base", "FacebookAI/roberta-large", "microsoft/deberta-v3-small"]
ENCODERS += ["answerdotai/ModernBERT-base"]
WRITERS = ["google/flan-t5-base", "google-t5/t5-small", "google-t5/t5-base", "t5-base"]
# These wait for requests, need the Hub, or start more processes than there are cores. Each has tests of its own.
ELSEWHERE = {"serve", "push", "--processes"}


def squad(rows):
    asked = [(row.pop("context"), {"id": str(n), **row}) for n, row in enumerate(rows)]
    return {"data": [{"title": "t", "paragraphs": [{"context": text, "qas": [row]} for text, row in asked]}]}


def shortening(words):
    """Flags that keep a command short, and let it replace the run of the one before."""
    if words[0] not in ("train", "sweep"):
        return []
    repeats = [part for name in ("--seeds", "--folds") if name in words for part in (name, 2)]
    runs = repeats or ["--trials", 1] if words[0] == "sweep" else []
    steps = [] if words[0] == "train" and "--time" in words else ["--max-steps", 2]
    return [*runs, *steps, *["--overwrite"] * (not {"--resume", "--resume-from"} & set(words))]


def has_result(words, out, written):
    """Whether a command printed or wrote what it is for."""
    named = {path.name: path for path in written}
    if words[0] in ("train", "sweep", "demo") and "metrics.json" in named:
        run = snugfit.load(
            next(path.parent for path in written if path.name == "snugfit.json" and path.parent.name == "model")
        )
        scores = json.loads(named["metrics.json"].read_text())
        metric = next(iter(spec_of(run.task).metrics), "loss")
        return all(math.isfinite(found[metric]) for found in scores.values())
    if words[0] in ("train", "sweep"):  # A finished run that is resumed shows its scores.
        return "95%" in out
    if words[0] == "predict":
        lines = written[0].read_text().splitlines() if "--out" in words else out.splitlines()
        return lines and ("--out" in words or len(words) == 2 or all("input" in json.loads(line) for line in lines))
    if words[0] == "export":
        return "give the same answer" in out and named.keys() & {"model.onnx", "model.bin"}
    if words[0] == "report":
        return "<h1" in written[0].read_text()
    shown, key = {"check": ("Task:", "task"), "plan": ("Memory:", "peak_bytes"), "evaluate": ("95%", None)}[words[0]]
    if "--json" not in words:
        return shown in out
    return json.loads(out)[key] if key else any(name.endswith("_low") for name in json.loads(out))


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """The files, models and runs that the manual takes for granted."""
    folder = tmp_path_factory.mktemp("desk")
    for name in ENCODERS:
        tiny.save_model(folder / name, num_hidden_layers=4 if name == ENCODERS[0] else 1)
    for name in WRITERS:
        tiny_language.save_model(folder / name, "t5", max_position_embeddings=512)
    tiny_language.save_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", tiny_language.CHAT_ML)
    for seed, name in enumerate(["reviews", "tweets", "train", "dev", "test", "more", "new"]):
        tiny.write_csv(folder / f"{name}.csv", tiny.rows(30, seed))
    tiny.write_csv(folder / "pairs.csv", tiny_language.pairs(8))
    lines = [f"{n}\t{row['text']}\tw{n}\t{row['label']}\n" for n, row in enumerate(tiny.rows(12))]
    (folder / "pairs.tsv").write_text("".join(["id\tquestion\tanswer\tverdict\n", *lines]))
    tiny.write_lines(folder / "chats.jsonl", tiny_language.pairs(8))
    for name in ("dialogues", "new"):
        tiny.write_lines(folder / f"{name}.jsonl", tiny_language.pairs(8, "dialogue", "summary"))
    for seed, name in enumerate(["train", "dev"]):
        blocks = ["\n".join(map("\t".join, zip(*row.values(), strict=True))) for row in tiny.tagged(24, seed)]
        (folder / f"{name}.conll").write_text("\n\n".join(blocks))
        for version in ("1.1", "2.0"):
            (folder / f"{name}-v{version}.json").write_text(json.dumps(squad(tiny.questions(8, seed))))
    for name in ("recipes", "examples"):
        (folder / name).symlink_to(ROOT / name)
    snugfit.train(folder / "tweets.csv", model=folder / ENCODERS[0], max_steps=2, out=folder / "input/tweets")
    run = snugfit.train(tiny.rows(), model=folder / ENCODERS[1], lr=1e-2, epochs=8, out=folder / "runs/small")
    shutil.copytree(run.path, folder / "runs/large")
    return folder


@pytest.mark.parametrize("path", [path for path in PAGES if commands_in(path)], ids=lambda path: path.name)
@pytest.mark.slow
def test_the_commands_of_a_page_run(path, desk, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("red\n"))
    shutil.copytree(desk, tmp_path, symlinks=True, dirs_exist_ok=True)
    commands = [words for words in commands_in(path) if not ELSEWHERE & set(words)]
    if not any(words[0] == "train" for words in commands):
        shutil.copytree("runs/small", "runs/tweets")
    for words in commands:
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
        code, out, err = cli(*words, *shortening(words))
        assert code == 0, f"{shlex.join(words)}\n{err}"
        written = [
            path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_mtime_ns != before.get(path)
        ]
        assert has_result(words, out, written), f"{shlex.join(words)}\n{out}"
