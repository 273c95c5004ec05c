"""Every task takes the recorded path by default, and gets the CPU's result."""

from itertools import cycle

import pytest

import snugfit
from tests import tiny, tiny_language, tiny_media
from tests.speedups.test_fixed_shapes import JOBS, PLAIN, weights

TEXTS = [{"text": row["text"]} for row in tiny.rows(48)]
TOPICS = [row | {"label": [row["label"], "long"][: 1 + (len(row["text"]) > 30)]} for row in tiny.rows()]
WEIGHTED = [row | {"w": 1 + place % 4} for place, row in enumerate(tiny.rows())]
TASKS = {
    "classification": ("bert", *JOBS["bert"]),
    "classification by a decoder": ("qwen3", tiny.rows(), {"lora": True, "base_precision": "fp32"}),
    "weights and windows": ("bert", WEIGHTED, {"weight": "w", "loss": "focal", "keep": "all", "max_length": 8}),
    "multi-label": ("distilbert", TOPICS, {}),
    "regression": ("deberta-v3", *JOBS["deberta-v3"]),
    "tagging": ("modernbert", *JOBS["modernbert"]),
    "extractive-qa": ("roberta", *JOBS["roberta"]),
    "seq2seq": ("t5", *JOBS["t5"]),
    "chat": ("llama", tiny_language.pairs(), {"lora": True, "base_precision": "fp32", "label_smoothing": 0.1}),
    "causal-lm": ("gpt2", TEXTS, {"task": "causal-lm", "max_length": 24}),
    "masked-lm": ("distilbert", *JOBS["distilbert"]),
}


def in_turn(cases):
    """Each on one of the pretend cards, or with --all on both."""
    cards = cycle([(9, 0), (7, 5)])
    return [pytest.param(case, marks=pytest.mark.one_card(*next(cards), unless_all=True)) for case in cases]


def job(task, folder):
    family, rows, settings = TASKS[task]
    save = tiny_language.save_model if task in ("seq2seq", "chat", "causal-lm", "masked-lm") else tiny.save_model
    return rows, PLAIN | settings | {"model": save(folder / "base", family)}


def assert_same_run(train, run, rows, settings, tolerance):
    on_cpu = settings | {"device": "cpu", "precision": "fp32"}
    usual, start = (train(rows, f"cpu{lr}", **on_cpu | {"lr": lr}) for lr in (settings["lr"], 1e-30))
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(usual.path), rel=tolerance)
    assert tiny.distance(weights(run.path) - weights(start.path), weights(usual.path) - weights(start.path)) < tolerance
    return usual


@pytest.mark.one_card(7, 5)
@pytest.mark.parametrize("task", TASKS)
def test_replays_on_new_batches_give_the_updates_and_scores_of_the_cpu(
    train, tmp_path, task, twins, replays, fallbacks
):
    rows, settings = job(task, tmp_path)
    settings |= {"test": rows[:9], "max_steps": 6, "epochs": None}
    run = train(rows, **settings)
    assert len(replays) >= 6
    assert all(replays)
    assert not fallbacks
    for split, scores in assert_same_run(train, run, rows, settings, 2e-4).metrics.items():
        assert run.metrics[split] == pytest.approx(scores, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("task", in_turn(TASKS))
def test_half_precision_with_every_kernel_is_near(train, tmp_path, task, replays, fallbacks):
    rows, settings = job(task, tmp_path)
    targets = [row.get("label", row.get("score", place)) for place, row in enumerate(rows)]
    rows = [rows[0], rows[[target != targets[0] for target in targets].index(True)]]  # The interpreter is slow.
    settings |= {"precision": None, "max_steps": 2, "epochs": None, "eval_size": 0, "class_weights": None}
    run = train(rows, **settings)
    assert replays
    assert all(replays)
    assert not fallbacks
    assert_same_run(train, run, rows, settings, 0.06)


@pytest.mark.one_card(9, 0)
@pytest.mark.parametrize("task", ["classification", "tagging", "seq2seq", "chat"])
def test_predictions_are_those_of_the_cpu(train, tmp_path, device, task):
    rows, settings = job(task, tmp_path)
    run = train(rows, **settings | {"device": "cpu", "epochs": 3, "optimizer": "adamw", "lr": 3e-3})
    found, expected = (snugfit.load(run.path, device=where).evaluate(rows[:6]) for where in (device, "cpu"))
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.one_card(7, 5)
@pytest.mark.parametrize("changes", [{"micro_tokens": 40}, {"recompute": True}, {"offload": True}], ids=str)
@pytest.mark.parametrize("task", ["classification", "seq2seq"])
def test_any_split_gives_the_same_update(train, tmp_path, task, changes, twins, replays):
    rows, settings = job(task, tmp_path)
    settings |= {"max_steps": 3, "epochs": None, "eval_size": 0}
    run = train(rows, **settings, **changes)
    assert any(replays)
    assert_same_run(train, run, rows, settings, 2e-4)


@pytest.mark.one_card(7, 5)
@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "galore"])
def test_each_optimizer_follows_the_cpu(train, optimizer, twins, replays, fallbacks):
    settings = {"optimizer": optimizer, "precision": "fp32", "head_factor": 3, "weight_decay": 0.1, "clip_norm": 0.3}
    run, usual = train(**settings), train(out="usual", device="cpu", **settings)
    assert all(replays)
    assert not fallbacks
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(usual.path), rel=1e-3)


@pytest.mark.parametrize(
    "changes", [{}, {"micro_tokens": 40, "lora": True, "base_precision": "fp32"}], ids=["whole", "cut"]
)
@pytest.mark.one_card(9, 0)
@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_search_tasks_give_the_updates_and_scores_of_the_cpu(train, tmp_path, task, changes, twins, fallbacks):
    rows, model = tiny.searches(20), tiny.save_model(tmp_path / "base", "mpnet")
    settings = PLAIN | {"model": model, "task": task, "test": rows[:4], "max_steps": 2, "epochs": None, **changes}
    run = train(rows, hard_negatives=1, **settings)
    assert not fallbacks
    for split, scores in assert_same_run(train, run, rows, settings | {"hard_negatives": 1}, 2e-4).metrics.items():
        assert run.metrics[split] == pytest.approx(scores, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_search_tasks_in_half_precision_with_every_kernel_are_near(train, tmp_path, task, fallbacks):
    rows, model = tiny.searches(2, negatives=1), tiny.save_model(tmp_path / "base", "mpnet")
    settings = PLAIN | {"model": model, "task": task, "precision": None, "max_steps": 1, "epochs": None, "eval_size": 0}
    run = train(rows, **settings)
    assert not fallbacks
    assert_same_run(train, run, rows, settings, 0.1)


ALIGNMENT = {
    "dpo": {"lora": True, "base_precision": "fp32"},
    "kto": {"method": "kto", "micro_tokens": 120},
    "reward": {"task": "reward"},
    "grpo": {"task": "grpo", "reward": tiny_language.vowels, "max_target_length": 4, "group_size": 3},
}


@pytest.mark.one_card(9, 0)
@pytest.mark.parametrize("name", ALIGNMENT)
def test_alignment_gives_the_updates_and_scores_of_the_cpu(train, tmp_path, name, twins, fallbacks):
    rows, model = tiny_language.preferences(16), tiny_language.save_model(tmp_path / "base", "llama")
    settings = PLAIN | {"model": model, "test": rows[:4], "max_steps": 2, "epochs": None, "eval_size": 0}
    settings |= ALIGNMENT[name]
    run = train(rows, **settings)
    assert not fallbacks
    expected = assert_same_run(train, run, rows, settings, 1e-3).metrics["test"]
    assert run.metrics["test"] == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_preferences_in_half_precision_with_every_kernel_are_near(train, tmp_path, fallbacks):
    rows, model = tiny_language.preferences(2), tiny_language.save_model(tmp_path / "base", "llama")
    settings = PLAIN | {"model": model, "precision": None, "max_steps": 1, "epochs": None, "eval_size": 0}
    run = train(rows, **settings)
    assert not fallbacks
    assert_same_run(train, run, rows, settings, 0.1)


def test_the_stock_model_is_recorded_in_padded_shapes(train, tmp_path, twins, replays):
    rows, settings = job("classification", tmp_path)
    run = train(rows, fixed_shapes=True, speedups=False, **settings)
    assert replays
    assert all(replays)
    assert_same_run(train, run, rows, settings, 2e-4)


@pytest.mark.parametrize("storage", ["bf16", "fp16", "4bit"])
def test_graphs_give_the_eager_result_on_a_narrow_base(train, tmp_path, storage, twins, replays, fallbacks):
    if storage == "4bit":
        pytest.importorskip("bitsandbytes")
    model = tiny_language.save_model(tmp_path / "base", "llama", hidden_size=64, intermediate_size=128)
    settings = PLAIN | {"model": model, "lora": True, "base_precision": storage, "precision": "fp16", "eval_size": 0}
    run, eager = (train(tiny_language.pairs(), str(way), fixed_shapes=way, **settings) for way in (None, False))
    assert replays
    assert all(replays)
    assert not fallbacks
    assert tiny.losses_of(run.path) == pytest.approx(tiny.losses_of(eager.path), rel=5e-3)


@pytest.mark.one_card(9, 0)
@pytest.mark.parametrize("name", tiny_media.JOBS)
def test_images_and_audio_give_the_updates_and_scores_of_the_cpu(train, tmp_path, name):
    rows, settings = tiny_media.job(name, tmp_path)
    settings |= PLAIN | {"test": rows[:1], "max_steps": 2, "epochs": None, "eval_size": 0, "batch_size": 2}
    # A random Whisper gives all clips nearly the same features, so a head that is fitted on them magnifies rounding.
    settings |= {"base_precision": "fp32"} | ({"fit_head": False} if name == "audio-classification" else {})
    run = train(rows, **settings)
    assert ("packing" in tiny.record_of(run.path)["speedups"]) == (tiny_media.JOBS[name] in ("vit", "wav2vec2"))
    expected = assert_same_run(train, run, rows, settings, 1e-3).metrics["test"]
    assert run.metrics["test"] == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.one_card(7, 5)
@pytest.mark.parametrize("name", ["image-classification", "speech-recognition by wav2vec2", "image-chat"])
def test_images_and_audio_in_half_precision_are_near(train, tmp_path, name):
    rows, settings = tiny_media.job(name, tmp_path)
    settings |= PLAIN | {
        "precision": None,
        "max_steps": 1,
        "epochs": None,
        "eval_size": 0,
        "batch_size": 2,
        "fit_head": False,
    }
    settings["base_precision"] = "fp32"  # Saving in half precision would round away much of one step.
    assert_same_run(train, train(rows, **settings), rows, settings, 0.1)
