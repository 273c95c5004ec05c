"""GGUF files, read back with the gguf library, and run by llama.cpp and Ollama where those are on the PATH."""

import io
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import Request, urlopen

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import snugfit
from snugfit import ModelError, SettingsError
from tests import tiny_language
from tests.distributed.test_processes import free_port
from tests.docs.pages import ROOT

gguf = pytest.importorskip("gguf")
LINES = (ROOT / "src/snugfit/examples/support.csv").read_text().splitlines()
TEXTS = [*LINES[1:9], "It's 12345 km,  or   67!\n\n8 more\tdays", "Grüße 你好 😀 x", "a<|end|>\nb"]
CHAT = tiny_language.CHAT_ML
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 256, "initializer_range": 0.2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 8}
MODELS = {
    "llama": ("llama", "smollm", {"attention_bias": True}),
    "llama3": ("llama", "llama-bpe", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "mistral": ("mistral", "llama", {"sliding_window": 128}),
    "qwen2": ("qwen2", "qwen2", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", "gpt-2", {}),
    "gemma": ("gemma", "gemma", {}),
    "gemma2": ("gemma2", "gemma", GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", "gemma", GEMMA | {"num_hidden_layers": 6}),
}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on the PATH")


def byte_level(kind):
    words = json.loads(transformers.Qwen2Tokenizer().backend_tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]
    words = words["pattern"]["Regex"].replace(r"|\p{N}|", r"|\p{N}{1,3}|" if kind == "llama-bpe" else r"|\p{N}|")
    steps = {"gpt-2": [], "smollm": [pre_tokenizers.Digits(True)]}.get(
        kind, [pre_tokenizers.Split(Regex(words), "isolated")]
    )
    inner = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in ("gpt-2", "smollm"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence([*steps, last]), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], initial_alphabet=last.alphabet())
    inner.train_from_iterator([*LINES, *TEXTS[-3:-2] * 50], trainer)
    if kind == "llama-bpe":
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def sentence_piece(kind, folder):
    options = {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=(raw := io.BytesIO()), **options
    )
    (folder / "tokenizer.model").write_bytes(raw.getvalue())
    loader = transformers.LlamaTokenizer if kind == "llama" else transformers.GemmaTokenizer
    return loader.from_pretrained(folder, bos_token="<s>", eos_token="</s>", unk_token="<unk>", add_bos_token=True)


def saved(folder, name, template=CHAT, **changes):
    model_type, kind, own = MODELS[name]
    folder.mkdir()
    tokenizer = sentence_piece(kind, folder) if kind in ("llama", "gemma") else byte_level(kind)
    tokenizer.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = template and "{{ bos_token }}" * (kind in ("llama", "gemma", "llama-bpe")) + template
    ids = {"vocab_size": len(tokenizer) + 5, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES | ids | own | changes)
    )
    for weight in (weight for weight in model.parameters() if weight.dim() == 1):
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def server(command, health, **variables):
    """`command` takes the port. It gives a function that posts to that server."""
    port = free_port()
    environment = os.environ | {name: value.format(port) for name, value in variables.items()}
    process = subprocess.Popen([str(word).format(port) for word in command], env=environment, stderr=subprocess.DEVNULL)

    def post(path, body=None):
        with urlopen(Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())) as response:
            return json.load(response)

    post.environment = environment
    try:
        for _ in range(600):
            assert process.poll() is None, "The server has ended."
            with suppress(OSError):
                post(health)
                break
            time.sleep(0.05)
        yield post
    finally:
        process.terminate()
        process.wait()


def llama_server(folder):
    options = ["--host", "127.0.0.1", "--port", "{}", "--threads", 1, "--ctx-size", 256, "--parallel", 1, "--offline"]
    return server(["llama-server", "--model", folder / "model.gguf", *options, "--flash-attn", "off"], "/health")


def field(folder, name):
    return gguf.GGUFReader(folder / "model.gguf").fields[name].contents()


@needs("llama-server")
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_same_tokens_and_probabilities(tmp_path, name):
    base = saved(tmp_path / "base", name)
    snugfit.export(base, tmp_path / "out", gguf=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager", use_kernels=False)
    # After a special token, llama.cpp puts the space that this tokenizer puts only at the start.
    texts = TEXTS[:-1] if name == "mistral" else TEXTS
    with llama_server(tmp_path / "out") as post:
        for text in texts:
            assert post("/tokenize", {"content": text, "add_special": True})["tokens"] == tokenizer(text)["input_ids"]
        ids = tokenizer(" ".join(LINES[1:3]))["input_ids"]
        logits = model(torch.tensor([ids])).logits[0].detach()
        # The server holds back a token that is part of a character.
        last = max(place for place, row in enumerate(logits) if tokenizer.decode(row.argmax()).isascii())
        assert last > 12
        found = post("/completion", {"prompt": ids[: last + 1], "n_predict": 1, "n_probs": 5, "temperature": 0})
    expected = logits[last].log_softmax(0)
    top = {one["id"]: one["logprob"] for one in found["completion_probabilities"][0]["top_logprobs"]}
    assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=0.03)
    assert next(iter(top)) == expected.argmax()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    settings = {"lora": True, "lr": 3e-3, "epochs": 40, "eval_size": 0, "device": "cpu", "quiet": True}
    base = saved(folder / "base", "llama3", initializer_range=0.1)
    return snugfit.train(
        [{"prompt": a, "completion": b} for a, b in tiny_language.WORDS.items()] * 2,
        model=base,
        out=folder / "run",
        **settings,
    )


@needs("llama-server")
@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_k_m"])
def test_llama_cpp_chats_as_a_lora_run_does(trained, tmp_path, kind):
    snugfit.export(trained, tmp_path / "out", gguf=kind)
    with llama_server(tmp_path / "out") as post:
        for word, answer in tiny_language.WORDS.items():
            body = {"messages": [{"role": "user", "content": word}], "temperature": 0, "max_tokens": 20}
            [choice] = post("/v1/chat/completions", body)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")
            assert trained.predict(word)["text"] == answer


@needs("ollama")
def test_ollama_builds_the_same_prompts_and_answers(trained, tmp_path):
    snugfit.export(trained, tmp_path / "out", gguf=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.path / "model")
    turns = [("system", 'Say "{{ no }}"'), ("user", "blue"), ("assistant", "blau"), ("user", "red")]
    turns = [{"role": role, "content": content} for role, content in turns]
    variables = {"OLLAMA_HOST": "127.0.0.1:{}", "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    with server(["ollama", "serve"], "/api/version", **variables) as post:
        subprocess.run(["ollama", "create", "tuned"], cwd=tmp_path / "out", env=post.environment, check=True)
        for messages in (turns, turns[1:], turns[3:]):
            found = post(
                "/api/chat", {"model": "tuned", "messages": messages, "stream": False, "options": {"num_predict": 9}}
            )
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert found["prompt_eval_count"] == len(expected)
    assert (found["message"]["content"], found["done_reason"]) == ("rot", "stop")


def test_the_file_has_the_merged_weights_the_template_and_the_stops(trained, cli, tmp_path):
    code, printed, _ = cli("export", trained.path, "--out", "out", "--gguf", "q8_0", "--json")
    assert (code, json.loads(printed)["runtime"], json.loads(printed)["agreement"]) == (0, "gguf", None)
    out, model = (
        tmp_path / "out",
        transformers.AutoModelForCausalLM.from_pretrained(trained.path / "model", use_kernels=False),
    )
    [tensor] = (one for one in gguf.GGUFReader(out / "model.gguf").tensors if one.name == "blk.1.ffn_up.weight")
    expected = model.model.layers[1].mlp.up_proj.weight.detach().numpy()
    assert tensor.tensor_type.name == "Q8_0"
    assert gguf.dequantize(tensor.data, tensor.tensor_type) == pytest.approx(
        expected, abs=float(np.abs(expected).max()) / 200
    )
    assert field(out, "tokenizer.chat_template").endswith(CHAT)
    stops = [
        field(out, "tokenizer.ggml.tokens")[field(out, f"tokenizer.ggml.{name}_token_id")] for name in ("eos", "eot")
    ]
    assert stops == ["</s>", "<|end|>"]
    assert 'PARAMETER stop "<|end|>"' in (out / "Modelfile").read_text()
    assert "llama.cpp or Ollama runs" in cli("predict", "out", "--input", "red")[2]
    assert cli("export", trained.path, "--out", "out", "--overwrite", "--gguf")[0] == 0
    assert json.loads((out / "export.json").read_text())["type"] == "f16"


def test_what_a_file_cannot_hold_is_refused_by_name(trained, tmp_path, monkeypatch):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
    for folder, said in (
        (tiny_language.save_model(tmp_path / "gpt2", "gpt2"), "is a gpt2 model"),
        (tiny_language.save_model(tmp_path / "letters", "llama"), "splits text in a way"),
        (saved(tmp_path / "yarn", "qwen3", rope_parameters=yarn), "yarn rotary scaling"),
        (saved(tmp_path / "scaled", "gemma2", query_pre_attn_scalar=7), "attention scale"),
    ):
        with pytest.raises(ModelError, match=said):
            snugfit.export(folder, tmp_path / "out", gguf=True)
    monkeypatch.setenv("PATH", "")
    for options, said in (
        ({"gguf": "q4_k_m"}, "llama-quantize"),
        ({"gguf": "q2"}, "q8_0"),
        ({"gguf": True, "int8": True}, "--int8"),
    ):
        with pytest.raises(SettingsError, match=said):
            snugfit.export(trained, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
