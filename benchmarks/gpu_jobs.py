"""Real architectures with random weights, on made-up rows as long and as varied as real ones. Nothing is downloaded."""

import json
import random
from functools import cache
from pathlib import Path

import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from benchmarks import jobs
from benchmarks.data.rows import write_csv
from benchmarks.jobs import Job
from tests import tiny

_T5 = {"model_type": "t5", "vocab_size": 32128, "pad_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
_LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "pad_token_id": 1, "eos_token_id": 2, "dtype": "bfloat16"}
CONFIGS = {
    "distilbert": {"model_type": "distilbert", "pad_token_id": 1},
    "deberta-v3-small": {**jobs.DEBERTA_CONFIG, "pad_token_id": 1},
    "t5-small": _T5,
    "t5-base": _T5 | {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12},
    "smollm2-135m": _LLAMA
    | {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    | {"num_attention_heads": 9, "num_key_value_heads": 3},
    "llama-1b": _LLAMA
    | {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
}
# The batch, the timed steps, and the steps before them.
LENGTHS = {
    "distilbert": (32, 154, 77),
    "deberta-v3-small": (128, 60, 20),
    "t5-small": (8, 100, 50),
    "t5-base": (64, 100, 50),
    "smollm2-135m": (8, 50, 50),
    "llama-1b": (32, 50, 50),
}


@cache
def job(folder: Path, name: str) -> Job:
    """A classifier gets rows like the tweets, and a generative model gets rows like SQuAD's."""
    config, (batch, steps, warm_steps) = CONFIGS[name], LENGTHS[name]
    make = _squad if config["model_type"] in ("t5", "llama") else _tweets
    return Job(*make(folder / name, config), batch, steps=steps, warm_steps=warm_steps)


def _tweets(folder: Path, config: dict) -> tuple[str, str]:
    histogram = json.loads((Path(__file__).parent / "lengths.json").read_text())["tweeteval-emotion"]
    generator, words = random.Random(0), [f"w{n}" for n in range(histogram["distinct_tokens"])]
    lengths = jobs.lengths_of("tweeteval-emotion")
    rows = [{"text": " ".join(generator.choices(words, k=n - 2)), "label": generator.choice("abcd")} for n in lengths]
    model = jobs.random_model(folder, config, tiny.tokenizer(tiny.VOCABULARY[:4] + words))
    return model, write_csv(folder.with_suffix(".csv"), rows)


def _squad(folder: Path, config: dict) -> tuple[str, str]:
    generator, words = random.Random(0), [f"w{n}" for n in range(config["vocab_size"] - 4)]
    lengths = zip(jobs.lengths_of("squad"), jobs.lengths_of("squad", "rows_by_target_length"), strict=True)
    texts = ([" ".join(generator.choices(words, k=max(1, n - 2))) for n in pair] for pair in lengths)
    rows = [{"prompt": source, "completion": target} for source, target in texts]
    tokenizer, is_t5 = tiny.tokenizer(tiny.VOCABULARY[:4] + words), config["model_type"] == "t5"
    tokenizer.eos_token = "[SEP]"
    if not is_t5:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="$A")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = (AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM).from_config(AutoConfig.for_model(**config))
    model.cpu().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder), write_csv(folder.with_suffix(".csv"), rows)
