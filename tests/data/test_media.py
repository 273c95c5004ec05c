"""Images and audio as people store them give the same rows, and a bad file is named before training."""

import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import snugfit
from snugfit.config import Recipe
from snugfit.data.load import load_data
from snugfit.data.media import audio, images
from snugfit.data.schema.outline import Outline
from snugfit.errors import DataError
from snugfit.metrics import speech
from snugfit.training.splits import read_splits
from snugfit.training.start import RunStart
from tests import tiny, tiny_media

PICTURE = Image.fromarray(np.kron(np.array([[0, 85, 170], [255, 170, 0]], np.uint8), np.ones((16, 16), np.uint8)))


def rotated(path):
    (exif := Image.Exif())[0x0112] = 6
    PICTURE.rotate(90, expand=True).save(path, "JPEG", exif=exif, quality=100)


def transparent(path, mode):
    """Its white part is a transparent black."""
    grey = np.asarray(PICTURE)
    Image.fromarray(np.dstack([grey * (grey < 255)] * 3 + [(grey < 255) * np.uint8(255)])).convert(mode).save(
        path, "PNG"
    )


SAVINGS = {
    "grey": lambda path: PICTURE.save(path, "PNG"),
    "16-bit": lambda path: Image.fromarray(np.asarray(PICTURE).astype(np.uint16) * 257).save(path, "PNG"),
    "palette": lambda path: PICTURE.convert("P").save(path, "GIF"),
    "cmyk": lambda path: PICTURE.convert("CMYK").save(path, "JPEG", quality=100),
    "rotated": rotated,
    **{f"alpha {mode}": lambda path, mode=mode: transparent(path, mode) for mode in ("RGBA", "LA", "P")},
    **{kind: lambda path, kind=kind: PICTURE.save(path, kind, lossless=True) for kind in ("WEBP", "BMP", "TIFF")},
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_an_image_is_upright_rgb_however_it_is_saved(tmp_path, saving):
    SAVINGS[saving](path := tmp_path / "picture.jpg")
    assert np.abs(np.asarray(images.read(str(path)), int) - np.asarray(PICTURE.convert("RGB"))).max() <= 2


@pytest.mark.parametrize(
    ("kind", "rate", "channels"),
    [("wav", 8000, 1), ("flac", 44_100, 2), ("mp3", 48_000, 2), ("ogg", 22_050, 1), ("wav", 16_000, 6)],
)
def test_a_clip_is_mono_at_16_khz_however_it_is_saved(tmp_path, kind, rate, channels):
    soundfile.write(
        path := tmp_path / f"clip.{kind}", np.tile(tiny_media.tone("low", 1, rate)[:, None], channels), rate
    )
    assert audio.describe(str(path))[2:] == ("1000", str(rate))
    assert np.abs(audio.read(str(path)) - tiny_media.tone("low", 1))[800:-800].max() < 0.02


def test_a_long_clip_is_cut_in_its_pauses():
    samples = tiny_media.tone("low", 70)
    for start in (26, 50):
        samples[start * audio.RATE :][: audio.RATE // 5] = 0
    parts = [*audio.windows(samples)]
    assert np.cumsum([len(part) / audio.RATE for part in parts]) == pytest.approx([26.1, 50.1, 70], abs=0.01)
    assert np.array_equal(np.concatenate(parts), samples)


def fingerprint(data):
    found = load_data(data, None, None, Recipe(), Outline, None)
    assert not [finding for finding in found.findings if finding.level == "error"]
    return found.training.schema.task, found.training.fingerprint


def test_every_layout_of_the_same_images_gives_the_same_rows(tmp_path):
    import datasets

    rows = sorted(
        tiny_media.images(tmp_path / "a folder with many spaces in it" / "train", 9), key=lambda row: row["image"]
    )
    root = tmp_path / "a folder with many spaces in it"
    (root / "train" / ".DS_Store").write_text("litter")
    relative = [{"file_name": row["image"].removeprefix(f"{root}/"), "label": row["label"]} for row in rows]
    stored = [
        {"image": {"bytes": Path(row["image"]).read_bytes(), "path": "x.png"}, "label": row["label"]} for row in rows
    ]
    features = datasets.Features({"image": datasets.Image(), "label": datasets.Value("string")})
    (dataset := datasets.Dataset.from_list(stored, features)).to_parquet(tmp_path / "images.parquet")
    shutil.copytree(root, tmp_path / "described")
    tiny.write_lines(tmp_path / "described" / "metadata.jsonl", relative)
    windows = [row | {"file_name": row["file_name"].replace("/", "\\")} for row in relative]
    expected = fingerprint(root)
    assert expected[0] == "image-classification"
    for data in (
        root / "train",
        rows,
        tmp_path / "described",
        tmp_path / "images.parquet",
        dataset,
        tiny.write_csv(root / "table.csv", windows),
    ):
        assert fingerprint(data) == expected


def test_every_layout_of_the_same_clips_gives_the_same_rows(tmp_path):
    texts = [f'He said "number {word}" twice' for word in ("one", "two", "three", "four")]
    (tmp_path / "wavs").mkdir()
    for n in range(4):
        soundfile.write(tmp_path / "wavs" / f"LJ{n}.wav", tiny_media.tone("low", seed=n), 16_000)
    (tmp_path / "metadata.csv").write_text("".join(f'LJ{n}|"No. {n}|{text}\n' for n, text in enumerate(texts)))
    expected = fingerprint(tmp_path)
    assert expected[0] == "speech-recognition"
    nemo = [
        {"audio_filepath": f"wavs/LJ{n}.wav", "duration": 0.5 + n / 9, "text": text} for n, text in enumerate(texts)
    ]
    voice = [
        {"client_id": n % 2, "path": row["audio_filepath"], "sentence": row["text"], "up_votes": n % 2}
        for n, row in enumerate(nemo)
    ]
    for data in (tiny.write_lines(tmp_path / "manifest.json", nemo), tiny.write_csv(tmp_path / "voice.csv", voice)):
        assert fingerprint(data) == expected


def test_split_folders_are_the_splits_and_a_file_in_two_is_found(tmp_path):
    for place, split in enumerate(("train", "val", "test")):
        tiny_media.images(tmp_path / split, 15, 100 * place)
    shutil.copy(tmp_path / "train/red/0.png", tmp_path / "test/blue/copy.png")
    shutil.copy(tmp_path / "train/red/3.png", tmp_path / "train/green/copy.png")
    splits = read_splits(tmp_path, None, None, RunStart(Recipe(), snugfit.Execution()))
    assert (len(splits.train_rows), len(splits.eval_rows), splits.test_size) == (16, 15, 16)
    within, between = (one.message for one in snugfit.check(tmp_path).findings if one.kind == "conflicting-labels")
    assert "red/3.png" in within and "green/copy.png" in within
    assert "train/red/0.png" in between and "test/blue/copy.png" in between


def test_a_test_folder_with_no_labels_is_left_for_prediction(tmp_path, capsys):
    tiny_media.images(tmp_path / "train", 15)
    shutil.copytree(tmp_path / "train" / "red", tmp_path / "test")
    assert not [finding for finding in snugfit.check(tmp_path).findings if finding.level != "note"]
    assert "no class folders and no metadata file, so it is not scored" in capsys.readouterr().err


def test_whole_speakers_are_held_out(tmp_path):
    rows = [row | {"speaker": f"s{n // 4}"} for n, row in enumerate(tiny_media.clips(tmp_path, 20))]
    splits = read_splits(rows, None, None, RunStart(Recipe(), snugfit.Execution()))
    trained, held = ({rows[n]["speaker"] for n in own} for own in (splits.train_rows, splits.eval_rows))
    assert (splits.schema.task, len(held), len(trained)) == ("audio-classification", 1, 4)


def huge_png():
    """Only a header, which claims 20,000 pixels a side."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


def cut_short():
    tiny_media.image("red", size=(200, 200)).save(whole := io.BytesIO(), "JPEG")
    return whole.getvalue()[:3000]


@pytest.mark.parametrize(
    ("cell", "content", "kind"),
    [
        ("bad.png", b"<html>", "corrupt-file"),
        ("bad.jpg", cut_short(), "corrupt-file"),
        ("bad.png", huge_png(), "huge-file"),
        ("absent.png", None, "missing-file"),
        ("../outside.png", cut_short(), "outside-path"),
        ("red/../../outside.png", None, "outside-path"),
        ("https://example.com/a.png", None, "url"),
        ("bad.wav", b"RIFF1234WAVE", "corrupt-file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_can_be_skipped(tmp_path, cell, content, kind):
    rows = (tiny_media.clips if cell.endswith("wav") else tiny_media.images)(folder := tmp_path / "data", 12)
    if content:
        (folder / cell).write_bytes(content)
    table = tiny.write_csv(folder / "table.csv", [*rows, rows[0] | {next(iter(rows[0])): cell}])
    [error] = [finding for finding in snugfit.check(table).findings if finding.level == "error"]
    assert (error.kind, error.lines, cell in error.message) == (kind, [14], True)
    assert snugfit.check(table, skip_bad_rows=True).rows == 12


def test_the_task_follows_the_labels_and_a_text_with_a_label_stays_a_text_task(tmp_path):
    rows = tiny_media.images(tmp_path, 12)
    for own, task in (
        (lambda n: {"label": ["a", "b"][: 1 + n % 2]}, "image-multi-label"),
        (lambda n: {"label": n / 7}, "image-regression"),
        (lambda n: {"camera": "ab"[n % 2]}, "image-classification"),
        (lambda n: {"text": f"Photo number {n} of the set"}, "classification"),
    ):
        assert snugfit.check([row | own(n) for n, row in enumerate(rows)]).task == task
    worded = [row | {"text": "A photo of the set"} for row in rows]
    assert snugfit.check(worded, task="image-classification").text_columns == ["image"]
    with pytest.raises(DataError, match=r"No column .* holds audio"):
        snugfit.check(rows, task="speech-recognition")
    with pytest.raises(DataError, match=r"regression reads text.*'image-regression'"):
        snugfit.check(rows, task="regression")


def test_every_layout_of_a_conversation_with_images_gives_the_same_rows(tmp_path):
    rows = tiny_media.images(tmp_path, 4)

    def each(part, **columns):
        def turns(row):
            question = [part(row["image"]), {"type": "text", "text": "Colour?"}]
            return [{"role": "user", "content": question}, {"role": "assistant", "content": row["label"]}]

        return [{"messages": turns(row)} | {name: cell(row["image"]) for name, cell in columns.items()} for row in rows]

    expected = fingerprint(each(lambda path: {"type": "image", "image": path}))
    assert expected[0] == "image-chat"
    llava = [
        {
            "image": row["image"],
            "conversations": [{"from": "human", "value": "<image>\nColour?"}, {"from": "gpt", "value": row["label"]}],
        }
        for row in rows
    ]
    (tmp_path / "llava.json").write_text(json.dumps(llava))
    assert fingerprint(tmp_path / "llava.json") == expected
    assert fingerprint(each(lambda path: {"type": "image_url", "image_url": {"url": path}})) == expected
    assert fingerprint(each(lambda path: {"type": "image"}, images=lambda path: [Image.open(path)])) == expected
    [error, *_] = snugfit.check(each(lambda path: {"type": "image"})).findings
    assert "places for 1 images, and the row gives 0" in error.message


@pytest.mark.parametrize(
    ("output", "reference", "counts"),
    [
        ("Größe, Über alles!", "größe über alles", [0, 3, 0, 16]),
        ("नमस्ते दुनिया।", "नमस्ते दुनिय", [1, 2, 1, 12]),
        ("今天 天气。", "今天天器", [1, 4, 1, 4]),
        ("", "l\u2019eau froide", [2, 2, 12, 12]),
    ],
)
def test_error_rates_ignore_case_and_punctuation_in_any_script(output, reference, counts):
    assert speech.edits([output], [reference], speech.plain).tolist() == [counts]


def test_the_duplicate_in_trashnet_is_found(shared):
    [found] = [one for one in snugfit.check(shared / "trashnet").findings if one.kind == "conflicting-labels"]
    assert "glass176.jpg" in found.message and "plastic152.jpg" in found.message
