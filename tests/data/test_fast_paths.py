"""What prepares a large file quickly gives exactly what the plain way gives."""

import json
import random
from functools import partial

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from snugfit.data.examples import Examples, Fingerprint, objects
from snugfit.data.schema import Schema
from snugfit.data.store import cache, lexicon, tokens
from snugfit.data.store.lexicon import Lexicon
from snugfit.data.store.literals import TokenRules
from tests import tiny, tiny_language

ODD = [*"\t\n\0\x85\xa0\u3000\u200b\u0301\ufffd▁ĠΣİﬁ中😀\"\\'.,1", "'s", "</s>", "NEW", "new", "], [", "x" * 60]
USUAL = [" ", *[" the", " Words", " worded", "ing", " a"] * 30]


def texts(count, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices([*ODD, "  ", *USUAL], k=generator.randint(0, 9)))[1:] for _ in range(count)]


def tokenizer_of(kind):
    special = ["<s>", "</s>", "<unk>"]
    options = {"vocab_size": 120, "special_tokens": special, "show_progress": False}
    if kind == "wordpiece":
        inner, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        inner.normalizer, inner.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    elif kind == "bytes":
        inner, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        inner, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**options, unk_token="<unk>")
        inner.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.train_from_iterator(texts(100, seed=1), trainer)
    inner.add_tokens([AddedToken("new", lstrip=True, rstrip=True), *["  "] * (kind == "bytes")])
    inner.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 1)]
    )
    names = ["input_ids", "token_type_ids"]
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names, pad_token="</s>")


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "sentencepiece"])
def test_rows_from_a_lexicon_have_the_tokenizers_tokens(kind, monkeypatch):
    monkeypatch.setattr(lexicon, "_MOST_WORDS", 300)
    monkeypatch.setattr(tokens, "_CHARACTERS_A_LOOKUP", 5000)
    tokenizer = tokenizer_of(kind)
    words, literals = Lexicon.of(tokenizer), TokenRules().literals(tokenizer)
    for columns, keep in ((1, "head"), (2, "head-tail")):
        rows = [*zip(*map(partial(texts, 600), range(columns)), strict=True)]
        most = int(np.quantile(tokens.tokenize(tokenizer, rows, 999)[0].lengths, 0.8))
        for given in (rows, literals.escape_rows(rows)):
            found, cut = tokens.tokenize_by_words(words, tokenizer, given, most, keep)
            expected, expected_cut = tokens.tokenize(tokenizer, given, most, keep)
            assert cut == expected_cut > 0
            for name, array in expected.to_arrays().items():
                np.testing.assert_array_equal(found.to_arrays()[name], array, strict=True)
            assert words.is_on
            assert (words.assemble(given, most)[2] > 0).mean() > 0.1


def test_a_tokenizer_that_looks_across_spaces_gets_no_lexicon():
    phrased, unsplit = tokenizer_of("wordpiece"), tokenizer_of("bytes")
    phrased.add_tokens(["the words"])
    unsplit.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(use_regex=False)
    assert Lexicon.of(phrased) is Lexicon.of(unsplit) is None


def test_a_lexicon_gives_up_where_no_word_repeats(monkeypatch):
    monkeypatch.setattr(lexicon, "_WORDS_ON_TRIAL", 100)
    words = Lexicon.of(tokenizer_of("wordpiece"))
    words.assemble([(f"w{number}",) for number in range(100)], 16)
    assert not words.is_on


@pytest.mark.parametrize("columns", [1, 2])
def test_a_fingerprint_is_of_each_rows_json(columns):
    rows, numbers = [*zip(*[texts(50)] * columns, strict=True)], np.random.default_rng(0).normal(size=(50, 3))
    for targets in (np.arange(50), numbers, numbers[:, :1] * 1e30, numbers > 0, objects([[*row] for row in rows])):
        found = Fingerprint(Schema("classification", ("text",), ("label",), ())).add(Examples(rows, targets))
        assert found == ([*map(json.dumps, rows)], [*map(json.dumps, targets.tolist())])


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_a_run_stores_the_same_tokens_with_a_lexicon(family, train, tmp_path, monkeypatch):
    model = (tiny_language if family == "t5" else tiny).save_model(tmp_path / "model", family, vocab_size=128)
    own = tokenizer_of("sentencepiece")
    own.eos_token, own.model_input_names = "</s>", ["input_ids", "attention_mask"]
    own.save_pretrained(model)
    targets = texts(60, seed=2) if family == "t5" else ["yes", "no"] * 30
    rows = [{"text": f"the{text}", "label": f"a{target}"} for text, target in zip(texts(60), targets, strict=True)]
    settings = {"task": "seq2seq" if family == "t5" else "classification", "text": "text", "label": "label"}
    stored, assembled, assemble = [], [], Lexicon.assemble
    monkeypatch.setattr(Lexicon, "assemble", lambda *given: assembled.append(True) or assemble(*given))
    for least in (1000, 0):
        monkeypatch.setattr("snugfit.tasks.task._ROWS_FOR_A_LEXICON", least)
        monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / str(least)))
        train(rows, f"run{least}", model=model, max_steps=1, eval_size=0, **settings)
        stored.append({path.parts[-2:]: path.read_bytes() for path in cache.folder().glob("*/*")})
        assert bool(assembled) == (not least)
    assert stored[0] == stored[1] != {}
