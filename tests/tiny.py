"""Tiny models of every family, a tokenizer and data for them. Nothing here needs a download."""

import csv
import json
import random

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from snugfit.data.examples import stream_examples
from snugfit.data.store.tokens import Tokens

COLOURS = ["red", "green", "blue"]
FILLER = [f"w{n}" for n in range(40)]
VOCABULARY = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *COLOURS, *FILLER, *(f"unused{n}" for n in range(80))]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_DEBERTA = {**_SIZES, "model_type": "deberta-v2", "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
_MODERN = {**_SIZES, "model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 8}
_MODERN |= dict.fromkeys(["attention_dropout", "mlp_dropout", "embedding_dropout", "classifier_dropout"], 0.1)
_MODERN |= {"cls_token_id": 0, "bos_token_id": 0, "sep_token_id": 2, "eos_token_id": 2}
_ENDS = {"bos_token_id": 0, "eos_token_id": 2}
_LLAMA = {**_SIZES, **_ENDS, "num_key_value_heads": 2, "attention_dropout": 0.1}
TUNED = {
    "bert": {**_SIZES, "model_type": "bert"},
    "distilbert": {"model_type": "distilbert", "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "roberta": {**_SIZES, "model_type": "roberta"},
    "xlm-roberta": {**_SIZES, "model_type": "xlm-roberta"},
    "mpnet": {**_SIZES, "model_type": "mpnet"},
    "modernbert": {**_MODERN, "classifier_pooling": "cls"},
    "modernbert-mean": {**_MODERN, "classifier_pooling": "mean"},
    "deberta-v3": {
        **_DEBERTA,
        "position_buckets": 16,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "pooler_dropout": 0.1,
    },
    "deberta-v2": {**_DEBERTA, "max_relative_positions": 10, "type_vocab_size": 2},
    "gpt2": {**_ENDS, "model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": {**_LLAMA, "model_type": "llama", "tie_word_embeddings": True},
    "mistral": {**_LLAMA, "model_type": "mistral", "sliding_window": 6},
    "qwen2": {**_LLAMA, "model_type": "qwen2", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {**_LLAMA, "model_type": "qwen3", "head_dim": 16},
}
PADDED = {
    "electra": {**_SIZES, "model_type": "electra", "embedding_size": 16},
    "deberta-conv": {**_DEBERTA, "conv_kernel_size": 3},
    "neox": {**_SIZES, **_ENDS, "model_type": "gpt_neox", "hidden_dropout": 0.1},
}
_T5 = {"model_type": "t5", "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 4, "eos_token_id": 2}
_T5 |= {"decoder_start_token_id": 1, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
_BART = {"model_type": "bart", "d_model": 32, "decoder_start_token_id": 2, "attention_dropout": 0.1, **_ENDS}
for side in ("encoder", "decoder"):
    _BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
SEQ2SEQ = {
    "t5": _T5,
    "flan-t5": {
        **_T5,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "num_layers": 3,
        "num_decoder_layers": 2,
    },
    "mt5": {**_T5, "model_type": "mt5"},
    "bart": {**_BART, "init_std": 0.1},
}
DECODERS = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "neox"]


def config(family, **changes):
    common = {"vocab_size": len(VOCABULARY), "pad_token_id": 1, "max_position_embeddings": 66, "initializer_range": 0.1}
    return AutoConfig.for_model(**{**common, **(TUNED | PADDED | SEQ2SEQ)[family], **changes})


def classifier(family, **changes):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config(family, num_labels=3, **changes))


def tokenizer(words=VOCABULARY, segments=False):
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    special = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    inputs = ["input_ids", *["token_type_ids"] * segments, "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=inputs, **special)


def save_model(folder, family="bert", **changes):
    torch.manual_seed(0)
    AutoModel.from_config(config(family, **changes)).save_pretrained(folder)
    tokenizer(segments=family == "bert").save_pretrained(folder)
    return str(folder)


def save_embedder(folder, family="bert"):
    """As sentence-transformers saves a model with mean pooling."""
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return save_model(folder, family)


def tokens(lengths, pairs=False):
    lengths = np.array(lengths)
    generator = np.random.default_rng(0)
    ids = generator.integers(2, 47, lengths.sum()).astype(np.int32)
    return Tokens(ids, generator.integers(0, 1 + pairs, len(ids)).astype(np.int8), lengths)


def sentence(generator, *words):
    parts = [*words, *generator.choices(FILLER, k=generator.randint(0, 9))]
    generator.shuffle(parts)
    return " ".join(parts)


def rows(count=48, seed=0):
    """The label is the colour that the text names."""
    generator = random.Random(seed)
    return [{"text": sentence(generator, colour), "label": colour} for colour in (COLOURS * count)[:count]]


def examples(table, schema):
    """Every row's texts, and every row's target."""
    parts = list(stream_examples(table, schema))
    return [row for part in parts for row in part.texts], [row for part in parts for row in part.targets.tolist()]


def tagged(count=48, seed=0, words=9):
    """A colour is an entity of its own type. A w0 may follow green, as part of it."""
    generator, table = random.Random(seed), []
    for _ in range(count):
        pairs = [[(word, "O")] for word in generator.choices(FILLER[1:], k=generator.randint(1, words))]
        for colour in generator.choices(COLOURS, k=generator.randint(0, 1 + words // 6)):
            pairs.append(
                [(colour, f"B-{colour}"), ("w0", f"I-{colour}")][: generator.randint(1, 1 + (colour == "green"))]
            )
        generator.shuffle(pairs)
        tokens, tags = zip(*(pair for part in pairs for pair in part), strict=True)
        table.append({"tokens": list(tokens), "tags": list(tags)})
    return table


def questions(count=48, seed=0, words=9, unanswerable=0.0):
    """The answer is the colour in the passage."""
    generator, table = random.Random(seed), []
    for _ in range(count):
        before, after = (" ".join(generator.choices(FILLER, k=generator.randint(1, words))) for _ in range(2))
        colour = "w1" if generator.random() < unanswerable else generator.choice(COLOURS)
        answers = [] if colour == "w1" else [{"text": colour, "answer_start": len(before) + 1}]
        table.append({"question": "w2 w3", "context": f"{before} {colour} {after}", "answers": answers})
    return table


def searches(count=36, negatives=0, seed=0):
    """A query and its positive share a word that no other row has."""
    generator = random.Random(seed)
    table = [
        {"query": sentence(generator, f"unused{n}", "red"), "positive": sentence(generator, f"unused{n}", "blue")}
        for n in range(count)
    ]
    for row in table if negatives else ():
        row |= {
            f"negative_{n}": sentence(generator, "green", *generator.choices(FILLER, k=4)) for n in range(negatives)
        }
    return table


def scored_pairs(count=36):
    """The score is higher where the two name the same colour."""
    pairs = zip(rows(count), rows(count + 9, seed=1)[9:][::-1], strict=True)
    return [
        {
            "sentence1": a["text"] + " w1",
            "sentence2": b["text"] + " w2",
            "score": 4 * (a["label"] == b["label"]) + n % 2 / 2,
        }
        for n, (a, b) in enumerate(pairs)
    ]


def write_lines(path, table):
    path.write_text("".join(json.dumps(row) + "\n" for row in table))
    return path


def write_csv(path, table):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)
    return path


def gradient(module):
    return torch.cat([(p.grad if p.grad is not None else 0 * p).detach().flatten() for p in module.parameters()])


def distance(found, expected):
    """In the norm of the whole, since some parts of a gradient are truly zero."""
    return float((found - expected).detach().norm() / expected.detach().norm())


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def losses_of(folder):
    return [line["loss"] for line in log_of(folder)]


def record_of(folder):
    return json.loads((folder / "run.json").read_text())


def weights_of(folder):
    return (folder / "model" / "model.safetensors").read_bytes()
