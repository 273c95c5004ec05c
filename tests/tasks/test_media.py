"""The tasks on images and audio, from a table to a model that stock transformers runs."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import snugfit
from snugfit.data.media import audio
from snugfit.errors import BudgetError, ModelError, SettingsError
from snugfit.tasks.media.inputs import DecodedRows, ImageDecoder
from tests import tiny, tiny_media
from tests.tiny_media import JOBS

SGD = {"optimizer": "sgd", "lr": 0.05, "max_steps": 4, "batch_size": 4, "eval_size": 0.25, "quiet": True}


def weights(run):
    return torch.cat([weight.flatten() for weight in load_file(run.path / "model" / "model.safetensors").values()])


class Interrupted(Exception):
    pass


def stop_at_two(step):
    if step.step == 2:
        raise Interrupted


def samples(row):
    return soundfile.read(row["audio"], dtype="float32")[0]


def assert_as_stock(name, run, rows):
    folder, found = str(run.path / "model"), run.predict(rows)
    if name == "image-chat":
        stock = transformers.pipeline("image-text-to-text", folder)
        most = json.loads((run.path / "model" / "snugfit.json").read_text())["max_new_tokens"]
        for row, own in zip(rows[:1], found, strict=False):
            [answer] = stock(text=row["messages"][:1], return_full_text=False, max_new_tokens=most)
            assert answer["generated_text"].strip() == own["text"].strip()
    elif name.startswith("speech"):
        stock = transformers.pipeline("automatic-speech-recognition", folder)
        options = {} if name.endswith("wav2vec2") else {"max_new_tokens": 36}
        assert [stock(samples(row), **options)["text"].strip() for row in rows] == [one["text"] for one in found]
    else:
        stock = transformers.pipeline(f"{name[:5]}-classification", folder, top_k=None)
        for row, own in zip(rows, found, strict=True):
            options = {"function_to_apply": "none"} if name == "image-regression" else {}
            answer = stock(row["image"] if "image" in row else samples(row), **options)
            expected = own.get("probabilities") or {"label": own["value"]}
            assert {one["label"]: one["score"] for one in answer} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", JOBS)
def test_a_run_is_the_same_under_any_split_and_resume_and_stock_pipelines_agree(train, tmp_path, name):
    rows, settings = tiny_media.job(name, tmp_path)
    settings |= SGD | ({"augment": "crop-flip"} if "label" in rows[0] and "image" in rows[0] else {})
    whole = train(rows, "whole", test=rows[:3], micro_tokens=10**4, **settings)
    assert whole.task == name.split()[0]
    assert tiny.record_of(whole.path)["level"] == "identical"
    assert ("packing" in tiny.record_of(whole.path)["speedups"]) == (JOBS[name] in ("vit", "wav2vec2"))
    assert whole.evaluate(rows[:3]) == pytest.approx(
        {k: v for k, v in whole.metrics["test"].items() if "before" not in k}
    )
    assert_as_stock(name, whole, rows[:3])

    split = train(rows, "split", micro_tokens=1, recompute=True, speedups=False, **settings)
    assert tiny.losses_of(split.path) == pytest.approx(tiny.losses_of(whole.path), rel=1e-4)
    assert tiny.distance(weights(split), weights(whole)) < 1e-5

    with pytest.raises(Interrupted):
        train(rows, "resumed", micro_tokens=10**4, callbacks=[stop_at_two], **settings)
    resumed = train(rows, "resumed", resume=True, **settings)
    assert torch.equal(weights(resumed), weights(whole))
    assert (
        str(tmp_path / "files")
        not in (whole.path / "report.html").read_text() + (whole.path / "details.json").read_text()
    )


@pytest.mark.parametrize("name", JOBS)
def test_check_and_plan(tmp_path, name):
    rows, settings = tiny_media.job(name, tmp_path)
    found = snugfit.check(rows, **settings)
    assert (found.task, found.rows, "⟦" in found.example) == (name.split()[0], len(rows), True)
    assert snugfit.plan(rows, estimate=True, quiet=True, **settings).fits
    with pytest.raises(BudgetError, match="The least that works is --memory"):
        snugfit.plan(rows, memory="50MiB", quiet=True, **settings)


@pytest.mark.parametrize("kind", ["resnet", "convnext", "swin"])
def test_models_in_stages_learn_with_keyed_randomness_and_frozen_statistics(train, tmp_path, kind, capsys):
    rows, model = tiny_media.images(tmp_path / "images"), tiny_media.save_model(tmp_path / "base", kind)
    run = train(tmp_path / "images", test=rows, model=model, lr=1e-4, max_steps=2)
    assert run.metrics["test"]["accuracy"] == 1
    assert tiny.record_of(run.path)["level"] == "identical"
    assert tiny.record_of(run.path)["speedups"] == ["in-place gradients", "channels last"]
    assert ("batch-norm statistics are frozen" in capsys.readouterr().err) == (kind == "resnet")
    saved = load_file(run.path / "model" / "model.safetensors")
    assert not any(value.any() for name, value in saved.items() if "running_mean" in name)


def test_fast_fits_the_head_on_features_that_are_computed_once(tmp_path, monkeypatch):
    rows, settings = tiny_media.job("image-classification", tmp_path)
    read, decode = [], ImageDecoder.decode
    monkeypatch.setattr(
        ImageDecoder, "decode", lambda own, entry, draws: read.append(entry[0][0]) or decode(own, entry, draws)
    )
    run = snugfit.train(rows, preset="fast", out=tmp_path / "run", quiet=True, **settings)
    assert run.metrics["eval"]["accuracy"] == 1
    # The start-up trials read four rows again.
    assert sorted(map(read.count, {*read}))[:-4] == [1] * (len(rows) - 4)
    base, saved = (load_file(Path(folder) / "model.safetensors") for folder in (settings["model"], run.path / "model"))
    assert all(torch.equal(saved[f"dinov2.{name}"], weight) for name, weight in base.items())


def test_cached_features_give_the_updates_of_the_whole_model(train, tmp_path):
    rows, settings = tiny_media.job("image-regression", tmp_path)
    settings = SGD | {"model": tiny_media.save_model(tmp_path / "plain", "dinov2", drop_path_rate=0.0), "freeze": 2}
    cached, plain = (train(rows, str(on), speedups=on, **settings) for on in (True, False))
    assert [tiny.record_of(run.path)["speedups"] for run in (cached, plain)] == [["packing", "cached features"], []]
    assert tiny.losses_of(cached.path) == pytest.approx(tiny.losses_of(plain.path), rel=1e-5)
    assert tiny.distance(weights(cached), weights(plain)) < 1e-6


def test_the_next_steps_images_are_decoded_before_it_starts(train, tmp_path, monkeypatch):
    rows, settings = tiny_media.job("image-regression", tmp_path)
    started, start, seen = [], DecodedRows._start, []
    monkeypatch.setattr(
        DecodedRows, "_start", lambda own, rows, key: started.append(key and key.step) or start(own, rows, key)
    )
    train(rows, callbacks=[lambda step: seen.append(max(filter(None, started)))], **settings | SGD)
    assert seen == [1, 2, 3, 3]


@pytest.mark.parametrize(
    "name", ["image-classification", "audio-classification", "speech-recognition", "speech-recognition by wav2vec2"]
)
def test_lora_saves_a_merged_model_that_scores_as_in_training(train, tmp_path, name):
    rows, settings = tiny_media.job(name, tmp_path)
    run = train(rows, eval=rows[:4], lora=True, lora_rank=2, **settings | SGD | {"eval_size": None})
    assert run.evaluate(rows[:4])["loss" if "speech" in name else "accuracy"] == pytest.approx(
        run.metrics["eval"]["loss" if "speech" in name else "accuracy"], rel=1e-4
    )
    plan = tiny.record_of(run.path)["plan"]
    assert plan["trainable_parameters"] < 0.6 * plan["parameters"]


@pytest.mark.parametrize("name", ["image-classification", "audio-classification", "audio-classification by wav2vec2"])
def test_a_classifier_exports_to_onnx(train, tmp_path, name):
    rows, settings = tiny_media.job(name, tmp_path)
    run = train(rows, **settings | SGD)
    exported = snugfit.export(run, tmp_path / "export", quiet=True)
    assert (exported.agreement, exported.rows > 0) == (1, True)
    for own, other in zip(run.predict(rows[:3]), snugfit.load(exported).predict(rows[:3]), strict=True):
        assert other["probabilities"] == pytest.approx(own["probabilities"], abs=1e-4)


def test_an_image_is_predicted_in_any_form_and_the_report_shows_the_worst(train, tmp_path, cli):
    rows, settings = tiny_media.job("image-classification", tmp_path)
    run = train(rows, test=[rows[0] | {"label": "blue"}, rows[1]], **settings | SGD)
    path = Path(rows[0]["image"])
    expected = run.predict(str(path))
    for given in (path, path.read_bytes(), Image.open(path), {"image": Image.open(path)}):
        assert run.predict(given) == run.predict([given])[0] == expected
    assert json.loads(cli("predict", run.path, path)[1])["score"] == expected["score"]
    assert len(cli("predict", run.path, tmp_path / "files")[1].splitlines()) == len(rows)
    assert '<img src="data:image/jpeg;base64,' in (run.path / "report.html").read_text()
    (run.path / "model" / "snugfit.json").unlink()
    assert snugfit.load(run.path / "model").predict(path) == expected


def test_whispers_window_holds_the_longest_clip_and_a_longer_one_is_reported(train, tmp_path, capsys):
    rows, settings = tiny_media.job("audio-classification", tmp_path)
    run = train(rows, **settings | SGD)
    assert transformers.AutoFeatureExtractor.from_pretrained(run.path / "model").chunk_length == 2
    run.predict({"array": tiny_media.tone("low", 3), "sampling_rate": 16_000})
    assert "1 clip is longer than 2 s" in capsys.readouterr().err


def test_whispers_language_is_saved_and_its_loss_is_the_stock_models(train, tmp_path):
    rows, settings = tiny_media.job("speech-recognition", tmp_path)
    rows = [row | {"text": "Das ist ein sehr hoher Ton"} for row in rows]
    run = train(rows, model=settings["model"], **SGD)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(run.path / "model")
    assert (model.generation_config.language, model.generation_config.task) == ("de", "transcribe")
    processor = transformers.AutoProcessor.from_pretrained(run.path / "model")
    prefix = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    ids = torch.tensor([[*prefix, *processor.tokenizer.encode(" " + rows[0]["text"], add_special_tokens=False), 256]])
    labels = ids[:, 1:].clone()
    labels[:, :3] = -100
    features = processor(samples(rows[0]), sampling_rate=16_000, return_tensors="pt")
    expected = model(**features, decoder_input_ids=ids[:, :-1], labels=labels).loss.item()
    assert run.evaluate(rows[:1])["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(SettingsError, match="does not know the language 'fr'"):
        train(rows, "french", model=settings["model"], source_language="fr")


def test_ctc_keeps_its_letters_adds_new_ones_and_reads_a_long_clip_whole(train, tmp_path, capsys):
    rows, settings = tiny_media.job("speech-recognition by wav2vec2", tmp_path)
    model = tiny_media.save_model(tmp_path / "letters", "wav2vec2", letters="EALOW")
    soundfile.write(long := tmp_path / "long.flac", tiny_media.tone("low", 70), 16_000)
    run = train(
        [*rows, {"audio": str(long), "text": "A low."}], **settings | SGD | {"model": model, "lr": 1e-9, "eval_size": 0}
    )
    assert "clips longer than 30 seconds, which are not trained on: 1" in capsys.readouterr().err
    assert len(rows) not in {row for step in tiny.log_of(run.path) for row in step.get("row_ids", ())}
    vocabulary = json.loads((run.path / "model" / "vocab.json").read_text())
    assert "".join(sorted(vocabulary, key=vocabulary.get)[5:]) == "EALOWGHI"
    old, new = (
        load_file(Path(folder) / "model.safetensors")["lm_head.weight"] for folder in (model, run.path / "model")
    )
    assert torch.allclose(new[:10], old, atol=1e-6)
    parts = [{"array": part, "sampling_rate": 16_000} for part in audio.windows(audio.read(str(long)))]
    assert len(parts) > 2
    assert run.predict(long)["text"] == " ".join(filter(None, (one["text"] for one in run.predict(parts))))


def test_image_chat_learns_the_answers_alone_with_the_stock_loss(train, tmp_path):
    rows, settings = tiny_media.job("image-chat", tmp_path)
    turns = rows[0]["messages"] + rows[1]["messages"]
    turns[2] = turns[2] | {"content": [*turns[2]["content"], {"type": "text", "text": "<image><end_of_utterance>"}]}
    example = snugfit.check([{"messages": turns}] * 2, **settings).example
    assert [part.partition("⟧")[0] for part in example.split("⟦")[1:]] == [
        "red<end_of_utterance>",
        "green<end_of_utterance>",
    ]
    run = train(rows, eval=rows[:3], max_steps=6, lr=1e-2, **settings)
    assert run.metrics["eval"]["loss"] < 0.9 * run.metrics["eval"]["loss_before"]
    assert all("text_model" in name for name in load_file(run.path / "adapter" / "adapter_model.safetensors"))

    processor = transformers.AutoProcessor.from_pretrained(run.path / "model")
    given = [rows[0]["messages"][0], {"role": "assistant", "content": [{"type": "text", "text": "red"}]}]
    inputs = processor.apply_chat_template(given, tokenize=True, return_dict=True, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[:, -5:-1] = inputs["input_ids"][:, -5:-1]
    model = transformers.AutoModelForImageTextToText.from_pretrained(run.path / "model")
    assert run.evaluate(rows[:1])["loss"] == pytest.approx(model(**inputs, labels=labels).loss.item(), rel=1e-5)
    assert np.isfinite(run.evaluate(rows[:1], max_new_tokens=3)["f1"])


@pytest.mark.parametrize("name", ["image-classification", "audio-classification", "speech-recognition by wav2vec2"])
def test_a_finished_run_trains_further_and_starts_another(train, tmp_path, name):
    rows, settings = tiny_media.job(name, tmp_path)
    first = train(rows, **settings | SGD)
    second = train(rows, "second", **settings | SGD | {"model": first.path, "lr": 1e-9})
    score, expected = "loss" if "speech" in name else "accuracy", first.predict(rows[0])
    assert second.metrics["eval"][score] == pytest.approx(first.metrics["eval"][score], rel=1e-4)
    assert second.predict(rows[0]).get("probabilities", {}) == pytest.approx(
        expected.get("probabilities", {}), rel=1e-3
    )
    assert tiny.record_of(train(rows, resume=True, **settings | SGD | {"max_steps": 6}).path)["steps"] == 6


@pytest.mark.parametrize(("name", "lr"), [("image-regression", 3e-5), ("speech-recognition by wav2vec2", 1e-4)])
def test_galore_has_four_times_the_usual_rate(tmp_path, name, lr):
    rows, settings = tiny_media.job(name, tmp_path)
    run = snugfit.train(rows, optimizer="galore", max_steps=1, out=tmp_path / "run", quiet=True, **settings)
    assert tiny.record_of(run.path)["recipe"]["lr"] == pytest.approx(4 * lr)


def test_a_frozen_vision_tower_reads_each_image_once_while_there_is_room(train, tmp_path, monkeypatch):
    rows, settings = tiny_media.job("image-chat", tmp_path)
    tower, read = transformers.Idefics3VisionTransformer, []
    monkeypatch.setattr(tower, "forward", lambda *a, stock=tower.forward, **k: read.append(1) or stock(*a, **k))
    settings |= SGD | {"max_steps": 3, "eval_size": 0}
    cached, counts = train(rows[:4], "cached", **settings), [len(read)]
    monkeypatch.setattr("snugfit.tasks.media.text_task._MOST_FEATURES_ON_A_CPU", 1)
    assert torch.equal(weights(train(rows[:4], "full", **settings)), weights(cached))
    assert counts[0] == 4 < 12 <= len(read) - counts[0]


def test_no_saving_is_planned_from_gradient_checkpointing_that_a_model_lacks(tmp_path):
    rows, settings = tiny_media.job("image-multi-label", tmp_path)
    settings |= {"estimate": True, "quiet": True, "device": "cuda", "memory": "8GiB"}
    plain, recomputed = (snugfit.plan(rows, recompute=on, **settings).activations_bytes for on in (False, True))
    assert recomputed == plain


def test_what_does_not_suit_is_refused_by_name(train, tmp_path, model):
    rows, settings = tiny_media.job("image-classification", tmp_path)
    for given, error, message in (
        ({"model": model}, ModelError, "does not suit image-classification.*facebook/dinov2-small"),
        ({"max_length": 64}, SettingsError, "takes no --max-length"),
        ({"fixed_shapes": True}, SettingsError, "cannot train in fixed shapes"),
        ({"freeze": 3}, SettingsError, "Give 2 or fewer"),
    ):
        with pytest.raises(error, match=message):
            train(rows, **settings | given)
    with pytest.raises(ModelError, match=r"needs a text model.*reads images"):
        train(**settings)
    with pytest.raises(SettingsError, match="--augment needs a task with labels for images"):
        train(augment="crop")
