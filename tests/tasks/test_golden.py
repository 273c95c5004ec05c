"""A tiny run of each task still gives its stored results. To store new ones: python -m tests.tasks.test_golden"""

import json
import tempfile
from pathlib import Path

import pytest

import snugfit
from tests import tiny, tiny_language, tiny_media

STORED = Path(__file__).parents[1] / "fixtures" / "golden.json"
TEXTS = [{"text": row["text"]} for row in tiny.rows()]
ROWS = {
    "classification": ("bert", tiny.rows()),
    "multi-label": (
        "distilbert",
        [row | {"label": [row["label"], "long"][: 1 + n % 2]} for n, row in enumerate(tiny.rows())],
    ),
    "regression": ("deberta-v3", [row | {"score": n / 7} for n, row in enumerate(TEXTS)]),
    "tagging": ("modernbert", tiny.tagged()),
    "extractive-qa": ("roberta", tiny.questions()),
    "seq2seq": ("t5", tiny_language.pairs()),
    "chat": ("llama", tiny_language.pairs()),
    "causal-lm": ("gpt2", TEXTS),
    "masked-lm": ("distilbert", TEXTS),
    "embedding": ("mpnet", tiny.searches(negatives=1)),
    "reranking": ("bert", tiny.searches()),
    "preference": ("llama", tiny_language.preferences()),
    "reward": ("llama", tiny_language.preferences()),
    "grpo": ("llama", tiny_language.pairs()),
}
NOT_LANGUAGE = [*list(ROWS)[:5], "embedding", "reranking"]
OWN = {"grpo": {"reward": "tests.tiny_language:vowels", "max_target_length": 4, "group_size": 3}}
OWN["audio-classification"] = {"fit_head": False}
MEDIA = ["image-classification", "audio-classification", "speech-recognition by wav2vec2"]


def results(task, folder):
    settings = {
        "task": task.split()[0],
        "device": "cpu",
        "optimizer": "sgd",
        "lr": 0.1,
        "batch_size": 8,
        "max_steps": 6,
    }
    if task in MEDIA:
        rows, own = tiny_media.job(task, folder)
    else:
        family, rows = ROWS[task]
        own = {"model": (tiny if task in NOT_LANGUAGE else tiny_language).save_model(folder / "base", family)}
    settings |= own | OWN.get(task, {})
    run = snugfit.train(rows, test=rows[:8], out=folder / "run", quiet=True, **settings)
    record = tiny.record_of(run.path)
    found = {name: record[name] for name in ("schema", "data", "held_out", "steps", "speedups")}
    found["recipe"] = record["recipe"] | {"model": None}
    found["manifest"] = sorted(json.loads((run.path / "model" / "snugfit.json").read_text()))
    inputs = {"masked-lm": ["w1 <mask> w2"], "embedding": ["w1 red"]}
    predictions = run.predict(inputs.get(task, rows[:3]))
    return found | {"losses": tiny.losses_of(run.path), "metrics": run.metrics, "predictions": predictions}


def leaves(value, path=""):
    if isinstance(value, dict | list | tuple) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}/{key}").items()}
    return {path: value if isinstance(value, float) else json.dumps(value)}


@pytest.mark.parametrize("task", [*ROWS, *MEDIA])
def test_a_tiny_run_gives_its_stored_results(tmp_path, task):
    expected = leaves(json.loads(STORED.read_text())[task])
    near = {path: pytest.approx(leaf, rel=1e-3, abs=1e-5) for path, leaf in expected.items() if isinstance(leaf, float)}
    assert leaves(results(task, tmp_path)) == expected | near


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f"{json.dumps(task)}: {json.dumps(results(task, Path(scratch, task)))}" for task in [*ROWS, *MEDIA]]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
