"""The surface of transformers.Trainer, over snugfit's engine. docs/how-to/trainer.md lists the differences."""

from snugfit.compat.alignment.config import DPOConfig, GRPOConfig
from snugfit.compat.alignment.dpo import DPOTrainer
from snugfit.compat.alignment.grpo import GRPOTrainer
from snugfit.compat.arguments import Seq2SeqTrainingArguments, TrainingArguments
from snugfit.compat.batches import DataCollator
from snugfit.compat.seq2seq import Seq2SeqTrainer
from snugfit.compat.sft.config import SFTConfig
from snugfit.compat.sft.trainer import SFTTrainer
from snugfit.compat.trainer import Trainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DataCollator",
    "GRPOConfig",
    "GRPOTrainer",
    "SFTConfig",
    "SFTTrainer",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainingArguments",
]
