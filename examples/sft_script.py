"""Supervised fine-tuning with LoRA: sft_script.py MODEL ROWS.jsonl [--ARGUMENT VALUE ...]. Rows have `messages`."""

from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser

from snugfit.compat import SFTConfig, SFTTrainer  # was: from trl import ...

args, (name, path) = HfArgumentParser(SFTConfig).parse_args_into_dataclasses(return_remaining_strings=True)
rows = Dataset.from_json(path).train_test_split(0.2, seed=args.seed)
adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
trainer = SFTTrainer(name, args, train_dataset=rows["train"], eval_dataset=rows["test"], peft_config=adapter)
trainer.train()
print(trainer.evaluate())
trainer.save_model()
