"""Tiny language models, a tokenizer that spells, and rows for them."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from snugfit.models.source import Head
from tests import tiny

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|start|>", "<|end|>"]
LETTERS = ["\n", *map(chr, range(32, 127))]
CHAT_ML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
ENCODERS = ["bert", "distilbert", "roberta", "modernbert", "deberta-v3", "electra"]
FAMILIES = [*tiny.SEQ2SEQ, *tiny.DECODERS, *ENCODERS]
WORDS = {"red": "rot", "green": "gruen", "blue": "blau", "white": "weiss"}


def head_of(family):
    return Head.SEQ2SEQ if family in tiny.SEQ2SEQ else Head.CAUSAL if family in tiny.DECODERS else Head.MASKED


def tokenizer(frame="$A", template=None):
    """A token a character. It has no padding token of its own unless the frame has an end."""
    inner = Tokenizer(models.BPE({token: n for n, token in enumerate(SPECIAL + LETTERS)}, [], unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split("\0", "removed"), decoders.Fuse()
    inner.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", 0), ("</s>", 2)])
    inner.add_special_tokens(SPECIAL)
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
    special |= {"pad_token": "<pad>"} if "</s>" in frame else {}
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names, chat_template=template, **special)


def model(family, **changes):
    torch.manual_seed(0)
    built = head_of(family).loader.from_config(tiny.config(family, **{"vocab_size": len(SPECIAL + LETTERS), **changes}))
    if family == "flan-t5":
        built.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(built.lm_head.weight))
    return built


def save_model(folder, family, template=None, **changes):
    model(family, **{"max_position_embeddings": 256, **changes}).save_pretrained(folder)
    frame = "$A" if family in tiny.DECODERS else "$A </s>" if "t5" in family else "<s> $A </s>"
    tokenizer(frame, template).save_pretrained(folder)
    return str(folder)


def pairs(count=32, source="prompt", target="completion"):
    generator = random.Random(0)
    words = generator.choices(list(WORDS), k=count)
    return [{source: word + "." * generator.randint(0, 12), target: WORDS[word]} for word in words]


def preferences(count=24):
    """The translation is chosen, and an echo rejected."""
    rows = enumerate(pairs(count))
    return [{"prompt": f"{n} {r['prompt']}", "chosen": r["completion"], "rejected": r["prompt"][:9]} for n, r in rows]


def vowels(completions, **columns):
    """A reward that a random model's samples differ in."""
    texts = (one if isinstance(one, str) else one[0]["content"] for one in completions)
    return [sum(map(text.lower().count, "aeiou")) / 4 for text in texts]


def rows_for(family, count=32):
    """The rows and the settings of the task that suits a family."""
    if head_of(family) is Head.MASKED:
        return [{"text": " is ".join(row.values())} for row in pairs(count)], {"task": "masked-lm"}
    return pairs(count), {}
