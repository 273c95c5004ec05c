"""One contender of `benchmarks.media`, in a process of its own. It prints its rows a CPU second, after one step.

Trainer is set up as in transformers' example scripts: batches padded to their longest row, and wav2vec2's feature
encoder frozen. Its audio is decoded and its features are computed before the clock starts. It keeps LayerDrop, which
spares it a tenth of wav2vec2's layers. snugfit's time includes decoding.
"""

import csv
import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

STEPS = 5


def ours(name: str, model: str, rows: Path, batch: int, out: str) -> float:
    import snugfit
    from snugfit.tasks.media import text_task

    if name == "image-chat-speed":
        # The trial passes before step 1 would leave the features of some timed rows in the cache. Now none fits.
        text_task._MOST_FEATURES_ON_A_CPU = 1
    ticks = []
    settings = {"batch_size": batch, "max_steps": STEPS, "eval_size": 0, "precision": "fp32", "fit_head": False}
    settings["preset"] = "best"  # Every layer trains, as in Trainer.
    settings["callbacks"] = [lambda step: ticks.append((time.process_time(), step.rows))]
    snugfit.train(rows, model=model, out=out, **settings)
    return sum(count for _, count in ticks[1:]) / (ticks[-1][0] - ticks[0][0])


def images(name: str, rows: Path):
    import torch
    import transformers
    from PIL import Image

    processor, classes = transformers.AutoImageProcessor.from_pretrained(name), sorted(rows.iterdir())
    table = [{"path": path, "label": place} for place, kind in enumerate(classes) for path in sorted(kind.iterdir())]

    def collate(batch):
        pixels = processor([Image.open(row["path"]).convert("RGB") for row in batch], return_tensors="pt")
        return {**pixels, "labels": torch.tensor([row["label"] for row in batch])}

    head = {"num_labels": len(classes), "ignore_mismatched_sizes": True}
    return transformers.AutoModelForImageClassification.from_pretrained(name, **head), table, collate


def chats(name: str, rows: Path):
    """With snugfit's adapters and its one tile for a small image. The loss is on the answers."""
    import peft
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": 512})
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    table = [json.loads(line) for line in rows.read_text(encoding="utf-8").splitlines()]
    for answer in (row["messages"][1] for row in table):
        answer["content"] = [{"type": "text", "text": answer["content"]}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
    prompt = processor.apply_chat_template(table[0]["messages"][:1], add_generation_prompt=True, **options)

    def collate(batch):
        inputs = processor.apply_chat_template([row["messages"] for row in batch], **options)
        is_answer = (inputs["attention_mask"].cumsum(1) > prompt["input_ids"].shape[1]) & inputs[
            "attention_mask"
        ].bool()
        return {**inputs, "labels": inputs["input_ids"].masked_fill(~is_answer, -100)}

    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    return peft.get_peft_model(model, adapters), table, collate


def clips(job: str, name: str, rows: Path):
    import torch
    import transformers

    from snugfit.data.media import audio

    processor, table = transformers.AutoProcessor.from_pretrained(name), []
    extractor, key = processor.feature_extractor, processor.feature_extractor.model_input_names[0]
    for row in csv.DictReader(rows.read_text(encoding="utf-8").splitlines()):
        features = extractor(audio.read(str(rows.parent / row["file_name"])), sampling_rate=audio.RATE)[key][0]
        text = row.get("transcription", "")
        ids = processor.tokenizer(text.upper() if job == "ctc-speed" else text)["input_ids"]
        table.append({key: features, "label": [int(row["label"])] if job == "audio-speed" else ids})

    def collate(batch):
        inputs = extractor.pad(
            [{key: row[key]} for row in batch], return_attention_mask=job == "audio-speed", return_tensors="pt"
        )
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["label"]) for row in batch], True, -100)
        return {**inputs, "labels": labels[:, 0] if job == "audio-speed" else labels}

    if job == "whisper-speed":
        return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), table, collate
    kind = transformers.AutoModelForCTC if job == "ctc-speed" else transformers.AutoModelForAudioClassification
    # This checkpoint has no weights for SpecAugment's mask.
    model = kind.from_pretrained(name, mask_time_prob=0.0, **({"num_labels": 10} if job == "audio-speed" else {}))
    model.freeze_feature_encoder()
    return model, table, collate


def peer(name: str, model: str, rows: Path, batch: int, out: str) -> float:
    import transformers

    ticks = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            ticks.append(time.process_time())

    load = chats if name.startswith("image-chat") else images if rows.is_dir() else partial(clips, name)
    module, table, collate = load(model, rows)
    usual = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(out, per_device_train_batch_size=batch, max_steps=STEPS, **usual)
    transformers.Trainer(module, arguments, collate, table, callbacks=[Clock()]).train()
    return batch * (STEPS - 1) / np.ptp(ticks)


if __name__ == "__main__":
    contender, job, model, rows, batch, out = sys.argv[1:]
    print(json.dumps((ours if contender == "snugfit" else peer)(job, model, Path(rows), int(batch), out)))
