"""Images and audio: the defaults' scores, and speed beside the settings of transformers' own example scripts.

All run in fp32 on one thread, timed by the CPU. `data` cannot download these sets, so give --data a folder with:
trashnet/{train,test}/CLASS/*.jpg; fsdd/{train,test}.csv, with file_name, label and speaker; and
librispeech/metadata.csv, with file_name, transcription and speaker.
"""

import argparse
import json
import resource
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import data as public
from benchmarks import markdown, side_by_side
from benchmarks.data.rows import write_jsonl
from benchmarks.harness import GIB, run_python, run_snugfit

SEEDS, VLM_MEMORY, ROUNDS = (1, 2), 2.5, 2
SCORED = {
    "trashnet-fast": ("TrashNet, `--preset fast`", 0.88),
    "trashnet": ("TrashNet", 0.90),
    "fsdd": ("Spoken digits", 0.97),
}
TIMED = {
    "image-speed": ("Images, dinov2-small", "facebook/dinov2-small", "trashnet/train", 16),
    "vit-speed": ("Images, ViT-base", "google/vit-base-patch16-224", "trashnet/train", 8),
    "resnet-speed": ("Images, ResNet-50", "microsoft/resnet-50", "trashnet/train", 16),
    "audio-speed": ("Spoken digits, wav2vec2-base", "facebook/wav2vec2-base-960h", "fsdd/train.csv", 32),
    "ctc-speed": ("LibriSpeech, wav2vec2-base", "facebook/wav2vec2-base-960h", "librispeech/metadata.csv", 8),
    "whisper-speed": ("LibriSpeech, whisper-tiny", "openai/whisper-tiny", "librispeech/metadata.csv", 8),
    "image-chat-speed": (
        "Image chat, SmolVLM-256M, first epoch",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "trashnet/train",
        3,
    ),
    "image-chat-later": ("The same, after the first epoch", "HuggingFaceTB/SmolVLM-256M-Instruct", "trashnet/train", 6),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=public.SHARED, metavar="DIR", help="Default: ../shared/data.")


def trained(folder: Path, *arguments) -> dict:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    outcome = run_snugfit("train", *arguments, "--precision", "fp32", "--out", folder / "run", "--json")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    scores = {
        split: {n: v for n, v in own.items() if "/" not in n} for split, own in json.loads(outcome.stdout).items()
    }
    return scores | {"cpu_minutes": seconds / 60, "peak_gib": outcome.peak_bytes / GIB}


def scored(name: str, seed: int, folder: Path, data: Path) -> dict:
    files = [data / "fsdd/train.csv", "--test", data / "fsdd/test.csv"] if name == "fsdd" else [data / "trashnet"]
    figures = trained(folder, *files, "--seed", seed, *["--preset", "fast"] * name.endswith("fast"))
    return figures | {"passed": figures["test"]["accuracy"] >= SCORED[name][1]}


def speech(folder: Path, data: Path) -> dict:
    """The untuned model on all the clips, and a run that holds out whole speakers."""
    clips = data / "librispeech"
    options = ["--json", "--memory", "2GiB"]
    untuned = json.loads(run_snugfit("evaluate", "openai/whisper-tiny", clips, *options).stdout)
    return {"untuned": untuned} | trained(folder, clips)


def conversations(photos: Path, each: int, path: Path) -> Path:
    """They ask for the material in so many TrashNet photos of each class."""
    question = {"type": "text", "text": "Which bin?"}
    rows = [
        [
            {"role": "user", "content": [{"type": "image", "image": str(photo)}, question]},
            {"role": "assistant", "content": f"The {kind.name} bin."},
        ]
        for kind in sorted(photos.absolute().iterdir())
        for photo in sorted(kind.iterdir())[:each]
    ]
    return write_jsonl(path, [{"messages": turns} for turns in rows])


def image_chat(folder: Path, data: Path) -> dict:
    train, test = (
        conversations(data / "trashnet" / split, each, folder / f"{split}.jsonl")
        for split, each in (("train", 6), ("test", 2))
    )
    options = ["--epochs", 1, "--batch-size", 3, "--memory", f"{VLM_MEMORY}GiB"]
    figures = trained(folder, train, "--eval", test, *options)
    has_fallen = figures["eval"]["loss"] < figures["eval"]["loss_before"]
    return figures | {"passed": has_fallen and figures["peak_gib"] <= VLM_MEMORY}


def timed(name: str, folder: Path, data: Path) -> dict:
    """The two take turns, and each one's fastest round counts."""
    _, model, rows, batch = TIMED[name]
    each = {"image-chat-speed": 6, "image-chat-later": 1}.get(name)
    rows = conversations(data / rows, each, folder / "rows.jsonl") if each else data / rows
    runs = {"snugfit": [], "Trainer": []}
    for number, label in product(range(ROUNDS), runs):
        outcome = run_python(
            "-m", "benchmarks.media_jobs", label, name, model, rows, batch, folder / f"{label}{number}"
        )
        runs[label].append({"speed": json.loads(outcome.stdout.splitlines()[-1]), "peak_bytes": outcome.peak_bytes})
    fastest = {label: max(own, key=lambda run: run["speed"]) for label, own in runs.items()}
    rounds = {label: [run["speed"] for run in own] for label, own in runs.items()}
    return {"contenders": side_by_side.figures(fastest), "rounds": rounds}


def scores_table(figures: dict) -> str:
    rows = []
    for name, (title, _) in SCORED.items():
        runs = [figures[f"{name}-{seed}"] for seed in SEEDS if f"{name}-{seed}" in figures]
        scores = ", ".join(f"{100 * run['test']['accuracy']:.1f}" for run in runs)
        most = (max(run[figure] for run in runs) for figure in ("cpu_minutes", "peak_gib"))
        rows.append([title, scores, *(f"{figure:.1f}" for figure in most)])
    return markdown.table(["Job", "Test accuracy by seed, %", "CPU minutes", "Peak memory, GiB"], rows)


def written_table(figures: dict) -> str:
    heard, seen = figures["speech"], figures["image-chat"]
    rows = [
        ["whisper-tiny, WER on all 40 clips, %", f"{100 * heard['untuned']['wer']:.1f}", "", ""],
        [
            "whisper-tiny, WER on held-out speakers, %",
            *(f"{100 * heard['eval'][n]:.1f}" for n in ("wer_before", "wer")),
            f"{heard['peak_gib']:.2f}",
        ],
        [
            f"SmolVLM-256M in {VLM_MEMORY} GiB, held-out loss",
            *(f"{seen['eval'][n]:.2f}" for n in ("loss_before", "loss")),
            f"{seen['peak_gib']:.2f}",
        ],
    ]
    return markdown.table(["Model and score", "Before training", "After", "Peak memory, GiB"], rows)


def speed_table(figures: dict) -> str:
    stored = [name for name in TIMED if name in figures]
    rows = [[TIMED[name][0], *row] for name in stored for row in side_by_side.rows(figures[name]["contenders"], 2)]
    return markdown.table(side_by_side.HEADER, rows)


PARTS = {f"{name}-{seed}": partial(scored, name, seed) for name in SCORED for seed in SEEDS}
PARTS |= {"speech": speech, "image-chat": image_chat} | {name: partial(timed, name) for name in TIMED}
BLOCKS = {"scores": scores_table, "written": written_table, "speed": speed_table}
