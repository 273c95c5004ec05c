"""The jobs that both contenders run, and the models and data they need."""

import csv
import json
import random
from dataclasses import dataclass
from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
TWEETS = DATA / "tweeteval-emotion"
T5 = "google-t5/t5-small"
GPT2 = "distilbert/distilgpt2"
DISTILBERT = "distilbert/distilbert-base-uncased"
DEBERTA = "microsoft/deberta-v3-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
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


def read_csv(path: str | Path) -> list[dict[str, str]]:
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path: Path, rows: list[dict[str, str]]) -> str:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def tweets() -> list[dict[str, str]]:
    if not TWEETS.is_dir():
        raise SystemExit(f"This benchmark needs the TweetEval emotion files in {TWEETS}.")
    return read_csv(TWEETS / "train.csv")


def records(name: str) -> list[dict]:
    """The rows of a file in the shared data."""
    from snugfit.data.formats.readers import read_table
    from snugfit.data.table import as_given

    if not (DATA / name).is_file():
        raise SystemExit(f"This benchmark needs {DATA / name}.")
    return [{column: as_given(cell) for column, cell in row.items()} for _, row in read_table(DATA / name).scan()]


def sample(name: str, count: int) -> list[dict]:
    return random.Random(0).sample(records(name), count)


def squad_prompt(row: dict) -> str:
    return f"question: {row['question']} context: {row['context']}"


def founding_split(folder: Path) -> str:
    """Write the 75% of the tweets that the founding recipe trains on, so that both contenders get the same rows."""
    from snugfit.data.split import hold_out

    rows = tweets()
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
