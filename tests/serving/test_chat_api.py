"""OpenAI's chat route, through its own client."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import snugfit
from snugfit.generation.passes import Passes
from snugfit.serving.service import Listener
from snugfit.tasks.language.chat_format import ChatFormat
from snugfit.tasks.language.chat_replies import Reply, ReplyFormat
from tests import tiny_language
from tests.generation.test_generation import restless
from tests.serving.test_serving import TALK

openai = pytest.importorskip("openai")
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture
def folder(tmp_path):
    """A model that never stops by itself."""
    restless(tmp_path / "model", "llama", suppress_tokens=[*range(9), *range(10, 100, 12)])
    return tmp_path / "model"


@pytest.fixture
def client(serve_folder, folder):
    return openai.OpenAI(base_url=serve_folder(folder) + "/v1", api_key="none", max_retries=0).chat.completions


def create(client, **options):
    return client.create(**{"model": "any", "messages": TALK, "max_tokens": 12} | options)


def said(client, **options):
    return create(client, **options).choices[0].message.content


def test_a_short_request_is_answered_while_a_long_one_streams(client, monkeypatch):
    expected, answered, lengths, hear = said(client, max_tokens=3), threading.Event(), {}, Listener.hear

    def slowly(listener, progress):
        lengths[bool(listener.send)] = progress.written
        answered.wait(0.1)
        return hear(listener, progress)

    whole = said(client, max_tokens=200)
    monkeypatch.setattr(Listener, "hear", slowly)
    stream = create(client, max_tokens=200, stream=True)
    assert said(client, max_tokens=3) == expected
    assert 0 < lengths[True] < 200
    answered.set()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == whole


def test_a_seeded_answer_is_the_same_among_other_requests(client):
    options = [{"temperature": 1 + seed / 8, "seed": seed, "max_tokens": 10 + 9 * seed} for seed in range(6)]
    alone = [said(client, **own) for own in options]
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(lambda own: said(client, **own), options)] == alone


def test_a_failing_pass_fails_its_requests_and_the_server_goes_on(client, monkeypatch):
    expected = said(client)
    with monkeypatch.context() as broken, pytest.raises(openai.InternalServerError):
        broken.setattr(Passes, "logits", lambda *_: 1 / 0)
        said(client, extra_headers={"Connection": "close"})
    assert said(client) == expected


def test_n_gives_several_samples_whole_and_streamed(client):
    options = {"n": 3, "temperature": 2, "seed": 1}
    whole, streamed = create(client, **options), ["", "", ""]
    for chunk in create(client, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [choice.message.content for choice in whole.choices] == streamed
    assert (len(set(streamed)), whole.usage.completion_tokens) == (3, 36)
    assert whole.usage.prompt_tokens == create(client).usage.prompt_tokens


@torch.no_grad()
@pytest.mark.parametrize("is_continuous", [True, False])
def test_log_probabilities_and_penalties_follow_the_stock_models_logits(client, folder, is_continuous, monkeypatch):
    for module in ("generator", "predictor"):
        monkeypatch.setattr(f"snugfit.tasks.language.{module}.is_continuous", lambda *_: is_continuous)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), tiny_language.tokenizer()
    prompt = tokenizer("User:\ngreen\nAssistant:\n")["input_ids"]
    written, expected = [], []
    for _ in range(30):
        logits = model(torch.tensor([prompt + written])).logits[0, -1]
        counts = torch.bincount(torch.tensor(written, dtype=torch.long), minlength=len(logits))
        scores = logits - 0.7 * counts - 1.5 * (counts > 0)
        scores[model.generation_config.suppress_tokens] = -torch.inf
        written.append(int(scores.argmax()))
        expected += [float(logits.log_softmax(0)[written[-1]]), *logits.log_softmax(0).topk(2).values.tolist()]
    options = {"max_tokens": 30, "frequency_penalty": 0.7, "presence_penalty": 1.5, "logprobs": True, "top_logprobs": 2}
    [choice] = create(client, **options).choices
    tokens = choice.logprobs.content
    assert choice.message.content == tokenizer.decode(written) != said(client, max_tokens=30)
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == choice.message.content
    assert [one.logprob for token in tokens for one in (token, *token.top_logprobs)] == pytest.approx(
        expected, abs=1e-4
    )
    chunks = [chunk.choices[0].logprobs for chunk in create(client, stream=True, **options)]
    assert [token for chunk in chunks if chunk for token in chunk.content] == tokens
    stock = model.generate(torch.tensor([prompt]), max_new_tokens=12, repetition_penalty=1.5)[0, len(prompt) :]
    assert said(client, extra_body={"repetition_penalty": 1.5}) == tokenizer.decode(stock)


def test_a_trained_model_reasons_and_calls_a_tool(serve_folder, tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "paint", "arguments": {"c": "red"}}]}
    result, done = {"role": "tool", "content": "ok"}, {"role": "assistant", "content": "Done"}
    rows = [
        {"messages": [*TALK, call, result, done], "tools": TOOLS},
        {"messages": [*TALK, {"role": "assistant", "content": "<think>hm</think>Yes"}], "tools": []},
    ]
    base = tiny_language.save_model(tmp_path / "base", "llama", attention_dropout=0.0, hidden_size=64)
    snugfit.train(rows, model=base, out=tmp_path / "run", epochs=120, lr=8e-3, eval_size=0, device="cpu", quiet=True)
    client = openai.OpenAI(base_url=serve_folder(tmp_path / "run") + "/v1", api_key="none").chat.completions
    options = {"model": "any", "messages": TALK, "tools": TOOLS, "max_tokens": 90}
    with client.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (streamed.choices, client.create(**options).choices):
        [made] = choice.message.tool_calls
        assert (choice.finish_reason, made.function.name) == ("tool_calls", "paint")
        assert (json.loads(made.function.arguments), choice.message.content or None) == ({"c": "red"}, None)
    history = [*TALK, choice.message, result | {"tool_call_id": made.id}]
    assert said(client, **options | {"messages": history}) == "Done"
    both = create(client, max_tokens=30).choices[0].message
    assert (both.reasoning_content, both.content) == ("hm", "<think>hm</think>Yes")
    chunks = create(client, max_tokens=30, stream=True, extra_body={"reasoning_format": "deepseek"})
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    assert ["".join(one.get(key) or "" for one in deltas) for key in ("reasoning_content", "content")] == ["hm", "Yes"]


CALL = '{"name": "paint", "arguments": {"c": "}"}}'
MADE = {"name": "paint", "arguments": {"c": "}"}}


@pytest.mark.parametrize(
    ("around", "is_opened", "text", "expected"),
    [
        (("<c>", "</c>"), False, f"<think>\na\n</think>\n\nOk.\n<c>{CALL}</c><c>{CALL}</c>", ("a", "Ok.", [MADE] * 2)),
        (("[", "]"), True, f"a {CALL}</think>[{CALL}, {CALL}]", (f"a {CALL}", "", [MADE] * 2)),
        (("", ""), False, CALL.replace("arguments", "parameters"), ("", "", [MADE])),
        (("<c>", "</c>"), False, other := f"<c>{CALL.replace('paint', 'burn')}</c>", ("", other, [])),
        (("<c>", "</c>"), False, f"<c>{CALL[:-1]}", ("", f"<c>{CALL[:-1]}", [])),
        (("<c>", "</c>"), False, "<think>cut short </th", ("cut short </th", "", [])),
        (("<c>", "</c>"), False, "<th or {x}", ("", "<th or {x}", [])),
    ],
)
def test_a_reply_is_parted_and_a_stream_never_takes_text_back(around, is_opened, text, expected):
    form = ReplyFormat(("<think>", "</think>"), is_opened, around)
    whole = form.parse(text, ["paint"], is_whole=True)
    assert whole == Reply(*expected)
    for part in (form.parse(text[:end], ["paint"], is_whole=False) for end in range(len(text) + 1)):
        assert whole.content.startswith(part.content) and whole.reasoning.startswith(part.reasoning)


@pytest.mark.parametrize(
    ("call", "around"),
    [("[{{ c.function | tojson }}]", ("[", "]")), ("<function={{ c.function.name }}></function>", None)],
)
def test_the_template_shows_how_a_call_is_written(call, around):
    calls = f"{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}"
    template = "{{ tools | tojson }}" + tiny_language.CHAT_ML.replace("{{ m.content }}", calls)
    assert ReplyFormat.of(ChatFormat(tiny_language.tokenizer(template=template), "</s>"), True).around_call == around
