"""A job of `prompt` and `completion` columns, run by transformers.Trainer or by TRL's SFTTrainer."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from benchmarks.data.rows import read_csv
from benchmarks.jobs import SOURCE_TOKENS, TARGET_TOKENS, Job
from benchmarks.peer import Clock, half_precision


def seq2seq_row(tokenizer, row: dict, padded: bool) -> dict:
    options = {"truncation": True, "padding": "max_length" if padded else False}
    target = tokenizer(row["completion"], max_length=TARGET_TOKENS, **options)["input_ids"]
    labels = [-100 if token == tokenizer.pad_token_id else token for token in target]
    return {**tokenizer(row["prompt"], max_length=SOURCE_TOKENS, **options), "labels": labels}


def chat_row(tokenizer, row: dict) -> dict:
    """The tokens of snugfit's plain chat template."""
    prompt = tokenizer(f"User:\n{row['prompt']}\nAssistant:\n")["input_ids"]
    answer = [*tokenizer(row["completion"])["input_ids"], tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def base_type() -> torch.dtype:
    """Of weights that LoRA freezes."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(next(iter(half_precision()), None), torch.float32)


def run(
    job: Job, out: str, padded=False, sampling="random", accumulation=1, trl=False, lora=False, liger=False
) -> dict:
    tokenizer, clock = AutoTokenizer.from_pretrained(job.model), Clock()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    is_seq2seq = AutoConfig.from_pretrained(job.model).is_encoder_decoder
    model = (AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM).from_pretrained(
        job.model, dtype=base_type() if lora else torch.float32, use_kernels=False
    )
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        )
    rows = [
        seq2seq_row(tokenizer, row, padded) if is_seq2seq else chat_row(tokenizer, row) for row in read_csv(job.train)
    ]
    arguments = {
        "per_device_train_batch_size": job.batch_size // accumulation,
        "gradient_accumulation_steps": accumulation,
        "train_sampling_strategy": sampling,
        **half_precision(overflows_fp16=is_seq2seq),
        "use_liger_kernel": liger,
        "max_steps": job.warm_steps + job.steps,
        "learning_rate": 1e-4,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if trl:
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        # Its default, activation checkpointing, would cost it a third more work.
        config = SFTConfig(out, gradient_checkpointing=False, **arguments)
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    else:
        trainer = Trainer(model, TrainingArguments(out, **arguments), DataCollatorForSeq2Seq(tokenizer), rows)
    trainer.add_callback(clock)
    trainer.train()
    trainer.save_model()
    return {"ticks": clock.ticks}
