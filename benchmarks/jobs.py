"""The jobs that both contenders run, and the models and data they need."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from benchmarks.data.rows import records, write_csv

TRAIN_TWEETS = "tweeteval-emotion/train.csv"
VALIDATION_TWEETS = "tweeteval-emotion/validation.csv"
TEST_TWEETS = "tweeteval-emotion/test.csv"
T5 = "google-t5/t5-small"
GPT2 = "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"
DEBERTA = "microsoft/deberta-v3-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"
SST2_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SOURCE_TOKENS, TARGET_TOKENS = 512, 16
FOUNDING_RECIPE = {"epochs": 3, "lr": 8e-5, "warmup": 0.1, "schedule": "cosine", "weight_decay": 0.01, "seed": 42}
DEBERTA_CONFIG = {
    "model_type": "deberta-v2",
    "vocab_size": 128_100,
    "hidden_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "type_vocab_size": 0,
    "layer_norm_eps": 1e-7,
}


@dataclass(frozen=True)
class Job:
    """One training job. With `steps`, only that many are run and timed, after `warm_steps`."""

    model: str
    train: str
    batch_size: int
    steps: int | None = None
    warm_steps: int = 1
    test: str | None = None


def lengths_of(data: str, kind: str = "rows_by_length") -> list[int]:
    """A real data set's lengths in tokens, shuffled. SQuAD's sources are rounded up to 8."""
    histogram = json.loads((Path(__file__).parent / "lengths.json").read_text())[data][kind]
    lengths = [int(length) for length, rows in histogram.items() for _ in range(rows)]
    random.Random(0).shuffle(lengths)
    return lengths


def squad_prompt(row: dict) -> str:
    return f"question: {row['question']} context: {row['context']}"


def founding_split(folder: Path) -> str:
    """Write the 75% of the tweets that the speed benchmarks train on, so that both contenders get the same rows."""
    from snugfit.data.split import hold_out

    rows = records(TRAIN_TWEETS)
    kept, _ = hold_out([row["label"] for row in rows], share=0.25, seed=42)
    return write_csv(folder / "tweets.csv", [rows[i] for i in kept])


def random_model(folder: Path, config: dict, tokenizer) -> str:
    """Save an architecture with random weights."""
    import torch
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def deberta(folder: Path) -> str:
    """DeBERTa-v3-small, or its architecture where the weights cannot be downloaded."""
    from transformers import AutoConfig, AutoTokenizer

    try:
        AutoConfig.from_pretrained(DEBERTA)
    except OSError:
        print(f"{DEBERTA} cannot be downloaded: using random weights and DistilBERT's tokenizer.", flush=True)
        return random_model(folder / "deberta", DEBERTA_CONFIG, AutoTokenizer.from_pretrained(DISTILBERT))
    return DEBERTA
