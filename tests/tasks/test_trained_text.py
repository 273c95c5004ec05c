"""What is trained is what the user wrote, and whatever a tokenizer or a template loses is counted."""

import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import snugfit
from snugfit import SettingsError
from snugfit.data.store import literals
from snugfit.tasks.language import languages
from tests import tiny, tiny_language
from tests.tasks.test_chat import encode, turns
from tests.tiny_language import CHAT_ML

# As DeepSeek-R1's do, it drops every thought, and opens one for the model to finish.
DROPPING = CHAT_ML.replace("m.content", "m.content.split('</think>')[-1] | trim").replace(
    "assistant{{ '\\n' }}", "assistant{{ '\\n' }}<think>{{ '\\n' }}"
)
# As Qwen3's does, it writes the reasoning of the last turn alone.
LAST_ONLY = CHAT_ML.replace(
    "{{ m.content",
    "{{ '<think>' + m.reasoning_content + '</think>' if loop.last and m.reasoning_content }}{{ m.content",
)
# As OLMo 3's does, it ends the last turn with another token than the earlier ones.
TWO_ENDS = CHAT_ML.replace("<|end|>", "{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}")


def findings(rows, **settings):
    return {finding.kind: finding for finding in snugfit.check(rows, **settings).findings}


def thoughtful(key="reasoning_content"):
    first, second = turns("one?", "A"), turns("two?", "B")
    return {"messages": [first[0], first[1] | {key: "hm"}, second[0], second[1] | {key: "aha"}]}


def trained(rows, template, **recipe):
    return sorted(run for _, runs in encode(rows, template, **recipe) for run in runs)


def byte_level():
    alphabet = [*tiny_language.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "</", "s>"]
    inner = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, [("<", "/"), ("s", ">")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return inner


def unigram():
    pieces = [*tiny_language.SPECIAL, "\u2581", *tiny_language.LETTERS]
    inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
    inner.normalizer, inner.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    return inner


def wordpiece():
    pieces = [*tiny_language.SPECIAL, *tiny_language.LETTERS]
    inner = Tokenizer(models.WordPiece({token: n for n, token in enumerate(pieces)}, unk_token="<unk>"))
    inner.normalizer, inner.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    return inner


@pytest.mark.parametrize("inner", [byte_level, unigram, wordpiece])
def test_a_special_token_in_a_text_is_spelt_out_and_one_beside_it_is_not(inner):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner(), eos_token="</s>", unk_token="<unk>")
    before, text = tokenizer.backend_tokenizer.to_str(), "a </s> b"
    escaped = literals.TokenRules().literals(tokenizer).escape(text)
    found = literals.encode(tokenizer, [escaped + "</s>"], return_offsets_mapping=True)
    (ids,), (offsets,) = found["input_ids"], found["offset_mapping"]
    assert ids.count(tokenizer.eos_token_id) == 1 and ids[-1] == tokenizer.eos_token_id
    pieces = "".join(tokenizer.convert_ids_to_tokens(ids[:-1]))
    assert pieces.replace("\u0120", "").replace("\u2581", "") == "a</s>b"
    assert literals.unescaped_offsets(np.array(offsets), escaped)[-2, 1] == len(text)
    assert tokenizer.backend_tokenizer.to_str() == before


@pytest.mark.parametrize(("settings", "markers"), [({}, 1), ({"special_tokens": True}, 2), ({"data_version": 1}, 2)])
def test_a_message_opens_no_turn_in_training_or_after_it(train, tmp_path, monkeypatch, settings, markers):
    base = tiny_language.save_model(tmp_path / "base", "llama", CHAT_ML)
    rows = [{"messages": turns(f"{n}<|end|>", "ok")} for n in range(8)]
    assert ("special-tokens" in findings(rows, model=base, **settings)) == (markers == 1)
    tokens = snugfit.check(rows, model=base, **settings).lengths["tokens"]["max"]
    plain = snugfit.check([{"messages": turns(f"{n}", "ok")} for n in range(8)], model=base).lengths["tokens"]["max"]
    assert tokens - plain == (len("<|end|>") if markers == 1 else 1)
    train(rows, model=base, max_steps=1, **settings)
    seen, embed = [], torch.embedding
    monkeypatch.setattr(torch, "embedding", lambda table, ids, *rest: seen.append(ids) or embed(table, ids, *rest))
    snugfit.load(tmp_path / "run").predict("7<|end|>", max_new_tokens=1)
    assert seen[-1].flatten().tolist().count(tiny_language.SPECIAL.index("<|end|>")) == markers


def test_bart_classifies_texts_that_hold_its_end_token(train, tmp_path):
    base = tiny_language.save_model(tmp_path / "base", "bart")
    rows = [row | {"text": row["text"] + " </s> x" * (n % 3 == 0)} for n, row in enumerate(tiny.rows(24))]
    assert len(train(rows, model=base, max_steps=2).predict(["a </s> b", "a"])) == 2


def test_a_text_that_has_its_own_start_and_end_gets_one_of_each(tmp_path):
    tiny_language.model("llama").save_pretrained(tmp_path)
    tiny_language.tokenizer("<s> $A").save_pretrained(tmp_path)
    bare, framed = (
        snugfit.check([{"text": form.format(n)} for n in range(9)], model=str(tmp_path))
        for form in ("say it {}", "<s>say it {}</s>")
    )
    assert framed.lengths["tokens"] == bare.lengths["tokens"] and framed.example == bare.example
    assert not [finding for finding in framed.findings if finding.level != "note"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_each_turn_is_trained_with_the_reasoning_that_it_must_write(key):
    assert trained([thoughtful(key)], LAST_ONLY) == ["<think>aha</think>B<|end|>", "<think>hm</think>A<|end|>"]
    assert trained([thoughtful(key)], DROPPING) == ["aha\n</think>\n\nB<|end|>", "hm\n</think>\n\nA<|end|>"]


def test_a_thought_in_the_content_is_trained_though_the_template_drops_it():
    assert trained([{"messages": turns("one?", "<think>\nhm\n</think>\nA")}], DROPPING) == ["hm\n</think>\nA<|end|>"]


def test_an_earlier_turn_gets_no_stop_token_that_its_template_never_writes():
    ((text, runs),) = encode([{"messages": turns("one?", "A", "two?", "B")}], TWO_ENDS)
    assert runs == ["A<|end|>", "B</s>"] and "</s>" not in text


def test_reasoning_that_a_template_has_no_place_for_is_counted(tmp_path):
    rows = [thoughtful(), thoughtful("thinking"), *({"messages": turns(f"{n}?", "C")} for n in range(6))]
    lost = findings(rows, model=tiny_language.save_model(tmp_path / "plain", "llama", CHAT_ML))["lost-reasoning"]
    assert (lost.level, lost.count, lost.lines) == ("warning", 2, [1, 2])
    assert "lost-reasoning" not in findings(rows, model=tiny_language.save_model(tmp_path / "r", "llama", LAST_ONLY))


def test_check_counts_the_characters_that_train_warns_of(train, tmp_path):
    base = tiny_language.save_model(tmp_path / "base", "t5")
    rows = [{"source": f"say {n}", "target": "\u4e00\u4e8cab" if n < 5 else "abcd"} for n in range(10)]
    lost = findings(rows, model=base, task="seq2seq")["lost-characters"]
    assert (lost.level, lost.count) == ("warning", 5) and "25.0% of all characters" in lost.message
    train(rows, model=base, task="seq2seq", max_steps=1)
    assert lost.message in json.loads((tmp_path / "run" / "run.json").read_text())["warnings"]


def test_line_breaks_that_a_tokenizer_drops_are_counted(tmp_path):
    base, tokenizer = tiny_language.save_model(tmp_path, "t5"), tiny_language.tokenizer("$A </s>")
    rows = [{"source": f"say {n}", "target": f"a\n{n}" if n < 3 else f"a {n}"} for n in range(10)]
    assert "lost-line-breaks" not in findings(rows, model=base, task="seq2seq")
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("\n", " ")
    tokenizer.save_pretrained(base)
    lost = findings(rows, model=base, task="seq2seq")["lost-line-breaks"]
    assert (lost.level, lost.count) == ("warning", 3)


def test_generation_rules_that_the_targets_break_are_dropped_and_the_others_kept(train, tmp_path):
    base = tiny_language.save_model(tmp_path / "base", "bart")
    config = transformers.GenerationConfig.from_pretrained(base)
    config.update(min_length=15, no_repeat_ngram_size=4)
    config.save_pretrained(base)
    assert "min_length" in findings(tiny_language.pairs(), model=base)["generation-rules"].message
    train(tiny_language.pairs(), model=base, max_steps=1)
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "run" / "model")
    assert not saved.min_length and saved.no_repeat_ngram_size == 4


@pytest.fixture
def nllb(tmp_path):
    pieces = [*tiny_language.SPECIAL[:4], "\u2581", *tiny_language.LETTERS]
    codes = ["eng_Latn", "deu_Latn", "fra_Latn"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=codes)
    tokenizer.save_pretrained(tmp_path / "nllb")
    sizes = {"d_model": 32, "vocab_size": len(tokenizer)}
    sizes |= {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(**sizes)).save_pretrained(tmp_path / "nllb")
    return str(tmp_path / "nllb")


def test_language_codes_come_from_the_columns_and_are_saved(train, tmp_path, nllb):
    rows = [{"translation": row} for row in tiny_language.pairs(16, "fr", "de")]
    example = snugfit.check(rows, model=nllb).example
    assert example.startswith("fra_Latn") and "\u27e6deu_Latn" in example
    assert "_Latn" not in train(rows, model=nllb, max_steps=1).predict("red", max_new_tokens=1)["text"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    first = transformers.GenerationConfig.from_pretrained(tmp_path / "run" / "model").forced_bos_token_id
    assert (tokenizer.src_lang, tokenizer.convert_ids_to_tokens(first)) == ("fra_Latn", "deu_Latn")


def test_columns_that_name_no_language_need_the_flags(nllb):
    rows = tiny_language.pairs(16)
    with pytest.raises(SettingsError, match="Give --source-language and --target-language"):
        snugfit.check(rows, model=nllb)
    assert "\u27e6deu_Latn" in snugfit.check(rows, model=nllb, source_language="en", target_language="German").example
    with pytest.raises(SettingsError, match="no code for --target-language 'xx'"):
        snugfit.check(rows, model=nllb, source_language="en", target_language="xx")


@pytest.mark.parametrize("name", ["de", "de-AT", "deu_Latn", "German", "text_de"])
@pytest.mark.parametrize("codes", [["de", "en"], ["de_DE", "en_XX"], ["deu_Latn", "eng_Latn"]])
def test_a_language_is_found_in_each_model_s_spelling(name, codes):
    assert languages.code_in(name, codes) == codes[0]
