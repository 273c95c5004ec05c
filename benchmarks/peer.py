"""A job run by transformers.Trainer."""

import time

import torch
from sklearn.metrics import accuracy_score, f1_score
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from benchmarks.data.rows import read_csv
from benchmarks.jobs import FOUNDING_RECIPE, Job


class Clock(TrainerCallback):
    def __init__(self):
        self.ticks = []

    def on_step_end(self, args, state, control, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())


def half_precision(overflows_fp16: bool = False) -> dict:
    """Trainer's fastest on this card. Its default optimizer is the fused AdamW."""
    if not torch.cuda.is_available():
        return {}
    return {"bf16": True} if torch.cuda.get_device_capability()[0] >= 8 else {"fp16": not overflows_fp16}


def run(
    job: Job, out: str, sampling: str = "random", accumulation: int = 1, compiled: bool = False,
    trainer: type = Trainer, **more,
) -> dict:  # fmt: skip
    set_seed(FOUNDING_RECIPE["seed"])
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    labels = sorted({row["label"] for row in read_csv(job.train)})

    def encode(path):
        return [
            {**tokenizer(row["text"], truncation=True, max_length=512), "label": labels.index(row["label"])}
            for row in read_csv(path)
        ]

    arguments = TrainingArguments(
        out,
        per_device_train_batch_size=job.batch_size // accumulation,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy=sampling,
        torch_compile=compiled,
        **half_precision(),
        num_train_epochs=FOUNDING_RECIPE["epochs"],
        max_steps=job.warm_steps + job.steps if job.steps else -1,
        learning_rate=FOUNDING_RECIPE["lr"],
        warmup_steps=FOUNDING_RECIPE["warmup"],
        lr_scheduler_type=FOUNDING_RECIPE["schedule"],
        weight_decay=FOUNDING_RECIPE["weight_decay"],
        seed=FOUNDING_RECIPE["seed"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **more,
    )
    model = AutoModelForSequenceClassification.from_pretrained(
        job.model, num_labels=len(labels), dtype=torch.float32, use_kernels=False
    )
    clock = Clock()
    trainer = trainer(model, arguments, DataCollatorWithPadding(tokenizer), encode(job.train), callbacks=[clock])
    trainer.train()
    trainer.save_model()
    result = {"ticks": clock.ticks}
    if job.test:
        output = trainer.predict(encode(job.test))
        truth, predicted = output.label_ids, output.predictions.argmax(-1)
        result["test"] = {
            "macro_f1": f1_score(truth, predicted, average="macro"),
            "accuracy": accuracy_score(truth, predicted),
        }
    return result
