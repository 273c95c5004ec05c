"""The peers of `benchmarks.generation`: stock `generate`, and TRL's SFTTrainer."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.language_peer import chat_row

BATCH = 32


def rows_of(path: str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def generate(folder: str, questions: str) -> None:
    """The model's generation config has the stop token and the most new tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    turns = [[{"role": "user", "content": row["question"]}] for row in rows_of(questions)]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    order, answers = sorted(range(len(prompts)), key=lambda row: len(prompts[row])), {}
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        inputs = tokenizer.pad({"input_ids": [prompts[row] for row in rows]}, return_tensors="pt")
        written = model.generate(**inputs, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        for row, ids in zip(rows, written[:, inputs["input_ids"].shape[1] :], strict=True):
            reason = "stop" if tokenizer.eos_token_id in ids else "length"
            answers[row] = {"text": tokenizer.decode(ids, skip_special_tokens=True).strip(), "finish_reason": reason}
    print("\n".join(json.dumps(answers[row]) for row in sorted(answers)))


def train(run: str, rows: str, out: str) -> None:
    """With the settings of snugfit's run. A step's rows pass one at a time, which on a CPU is faster than padding."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    recipe = json.loads((Path(run) / "run.json").read_text(encoding="utf-8"))["recipe"]
    tokenizer = AutoTokenizer.from_pretrained(recipe["model"])
    tokenizer.pad_token = tokenizer.eos_token
    encoded = [chat_row(tokenizer, {"prompt": row["question"], "completion": row["answer"]}) for row in rows_of(rows)]
    rank = recipe["lora_rank"]
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder, num_train_epochs=1, per_device_train_batch_size=1, gradient_accumulation_steps=recipe["batch_size"],
            learning_rate=recipe["lr"], warmup_steps=recipe["warmup"], lr_scheduler_type=recipe["schedule"],
            weight_decay=recipe["weight_decay"], gradient_checkpointing=False, bf16=False, save_strategy="no",
            report_to="none", disable_tqdm=True,
        )  # fmt: skip
        model = AutoModelForCausalLM.from_pretrained(recipe["model"], dtype=torch.float32, use_kernels=False)
        alpha = recipe["lora_alpha"] or 2 * rank
        adapter = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear")
        trainer = SFTTrainer(
            model, config, train_dataset=Dataset.from_list(encoded), processing_class=tokenizer, peft_config=adapter
        )
        trainer.train()
        trainer.model.merge_and_unload().save_pretrained(folder)
        # The chat template, the stop token and the most new tokens are then those of snugfit's model.
        shutil.copytree(Path(run) / "model", out)
        shutil.copy(Path(folder) / "model.safetensors", out)


if __name__ == "__main__":
    {"generate": generate, "train": train}[sys.argv[1]](*sys.argv[2:])
