"""The server, on loopback, through the real clients."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.request import urlopen

import pytest
import transformers
from huggingface_hub import InferenceClient

import snugfit
from snugfit.serving import batcher
from snugfit.serving.service import Listener, Service
from tests import tiny

openai = pytest.importorskip("openai")
TALK = [{"role": "user", "content": "green"}]


def ask(url, body=None, path="/predict", **headers):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)) as connection:
        raw = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, raw, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_hugging_faces_client_gets_what_predict_gives(served, runs):
    def client(task):
        return InferenceClient(served(task), token="unused")

    text, passage = "w1 red w2", "w4 blue w5"
    found = client("classification").text_classification(text)
    assert {one.label: one.score for one in found} == pytest.approx(
        runs["classification"].predict(text)["probabilities"]
    )
    assert found[0].label == runs["classification"].predict(text)["label"]
    chosen = {one.label for one in client("multi-label").text_classification(text) if one.chosen}
    assert chosen == set(runs["multi-label"].predict(text)["labels"])
    [entity] = client("tagging").token_classification(text)
    assert (entity.entity_group, entity.word, entity.start, entity.end) == ("red", "red", 3, 6)
    expected = runs["extractive-qa"].predict([("w2 w3", passage)])[0]["answer"]
    assert client("extractive-qa").question_answering("w2 w3", passage).answer == expected
    writer, expected = client("seq2seq"), runs["seq2seq"].predict(text, max_new_tokens=4)["text"]
    assert writer.summarization(text, generate_parameters={"max_new_tokens": 4}).summary_text == expected
    assert writer.text_generation(text, max_new_tokens=4) == expected
    masked = "red <mask> rot"
    assert (
        client("masked-lm").fill_mask(masked)[0].token_str == runs["masked-lm"].predict(masked)["masks"][0][0]["token"]
    )
    expected = runs["chat"].predict(TALK, max_new_tokens=5)["text"]
    assert client("chat").chat_completion(TALK, max_tokens=5).choices[0].message.content == expected


def test_a_pair_may_come_in_each_form(served, runs):
    url, expected = served("regression"), runs["regression"].predict([("red", "w2")])[0]["value"]
    for pair in ({"premise": "red", "hypothesis": "w2"}, {"text": "red", "text_pair": "w2"}, [["red", "w2"]]):
        assert ask(url, {"inputs": pair}) == (200, [[{"label": "score", "score": pytest.approx(expected)}]])
    assert ask(url, {"inputs": "red"})[0] == 422


def test_openais_client_chats_whole_and_streamed(served, runs):
    client = openai.OpenAI(base_url=served("chat", "secret") + "/v1", api_key="secret", max_retries=0)
    expected = runs["chat"].predict(TALK, max_new_tokens=5)["text"]

    def create(**options):
        return client.chat.completions.create(model="any", messages=TALK, max_tokens=5, **options)

    whole, chunks = create(), list(create(stream=True, stream_options={"include_usage": True}))
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks[:-1]]
    assert whole.choices[0].message.content == "".join(pieces) == expected
    assert len(pieces) > 4
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage) == ("length", whole.usage)
    assert whole.usage.completion_tokens == 5
    stop = expected[2:4]
    stopped = "".join(chunk.choices[0].delta.content or "" for chunk in create(stream=True, stop=stop))
    assert stopped == create(stop=[stop]).choices[0].message.content == expected[: expected.index(stop)]
    samples = [create(temperature=2, seed=seed).choices[0].message.content for seed in (1, 1, openai.omit, openai.omit)]
    assert len(set(samples)) == 3
    assert [model.id for model in client.models.list()] == ["chat"]
    with pytest.raises(openai.UnprocessableEntityError, match="does not support 'logit_bias'"):
        create(logit_bias={"5": 1})
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("task", ["classification", "tagging", "extractive-qa", "seq2seq", "chat", "masked-lm"])
def test_a_malformed_request_gets_a_4xx_with_its_cause(served, task):
    url = served(task)
    for body, status, cause in [
        (b"{", 400, "Invalid JSON"),
        (b"\xff", 400, "Invalid JSON"),
        (b'{"inputs": "\\ud83d"}', 400, "Invalid JSON"),
        (b'{"inputs": ' + b"[" * 90 + b"]" * 90 + b"}", 422, "nested deeper"),
        ([], 422, "The body"),
        ({"input": "a"}, 422, "inputs: Field required"),
        *(({"inputs": given}, 422, "'inputs'") for given in (None, 5, [], [[]], {"x": "a"}, ["a", 5], {"text": None})),
        ({"inputs": "a", "parameters": {"top_k": 0}}, 422, "top_k"),
        ({"inputs": "a", "parameters": {"colour": 1}}, 422, "colour"),
        ({"inputs": "a", "parameters": {"generate_parameters": 3}}, 422, "valid dictionary"),
        ({"inputs": ["a"] * 257}, 413, "up to 256"),
        ({"inputs": "a" * 2**20}, 413, "larger than the limit"),
    ]:
        found = ask(url, body)
        assert (found[0], cause in found[1]["error"]) == (status, True), found
    for messages in ([], [{}], [{"role": "boss", "content": "a"}], [{"role": "user"}], "a"):
        status, answer = ask(url, {"messages": messages, "stream": True}, "/v1/chat/completions")
        assert (status, "messages" in answer["error"]["message"]) == (422, True)
    assert ask(url, {"inputs": "a"}, Host="elsewhere.example")[0] == 403
    assert ask(url, path="/health") == (200, {"status": "ok", "task": task, "waiting": 0})
    assert "inputs" in json.dumps(ask(url, path="/openapi.json")[1]["paths"]["/predict"])


def test_waiting_requests_share_a_batch_and_a_full_queue_refuses(served, runs, monkeypatch):
    entered, release, sizes, run = threading.Event(), threading.Event(), [], Service._run

    def held(self, batch):
        sizes.append(len(batch))
        entered.set()
        assert release.wait(30)
        return run(self, batch)

    monkeypatch.setattr(Service, "_run", held)
    monkeypatch.setattr(batcher, "MOST_WAITING", 5)
    url, texts = served("classification"), [row["text"] for row in tiny.rows(6)]
    with ThreadPoolExecutor(6) as pool:
        asked = [pool.submit(ask, url, {"inputs": texts[0]})]
        assert entered.wait(30)
        asked += [pool.submit(ask, url, {"inputs": text}) for text in texts[1:]]
        assert any(ask(url, path="/health")[1]["waiting"] == 5 for _ in range(5000))
        assert ask(url, {"inputs": "red"})[0] == 429
        release.set()
    assert sizes == [1, 5]
    expected = [found["score"] for found in runs["classification"].predict(texts)]
    assert [one.result()[1][0][0]["score"] for one in asked] == pytest.approx(expected, abs=1e-5)


def test_one_failing_request_spares_its_batch():
    started = threading.Event()

    def run(batch):
        assert started.wait(30)
        return [1 / number for work in batch for number in work.inputs]

    queue, works = batcher.Batcher(run), [batcher.Work([number]) for number in (1, 2, 0, 4)]
    for work in works:
        queue.submit(work)
    started.set()
    assert [works[n].result.result(30) for n in (0, 1, 3)] == [[1], [0.5], [0.25]]
    assert isinstance(works[2].result.exception(30), ZeroDivisionError)
    queue.close()


def test_a_busy_port_is_the_users_mistake(cli, runs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = cli("serve", runs["chat"].path, "--port", taken.getsockname()[1])
    assert (code, "Choose another --port" in err) == (2, True)


@pytest.mark.parametrize("task", ["classification", "regression", "extractive-qa", "seq2seq", "masked-lm", "tagging"])
def test_a_header_counts_the_truncated_inputs_of_each_request(served, runs, task):
    def row(words):
        text = "w1 " * words + "<mask>" * (task == "masked-lm")
        return [text, "w2 red"] if task in ("regression", "extractive-qa") else text

    def truncated(*inputs):
        with urlopen(f"{url}/predict", json.dumps({"inputs": inputs}).encode()) as response:
            assert "truncated" not in response.read().decode()
            return response.headers["X-Truncated-Inputs"]

    url = served(task)
    with ThreadPoolExecutor(3) as pool:
        found = [*pool.map(lambda sizes: truncated(*map(row, sizes)), [[300, 2, 300], [2], [2, 300]])]
    assert found == ([None] * 3 if task == "tagging" else ["2", None, "1"])


def chat(url, **fields):
    return ask(url, {"messages": TALK, "max_tokens": 4} | fields, "/v1/chat/completions")


def said(answer):
    assert answer[0] == 200, answer
    return answer[1]["choices"][0]["message"]["content"]


def test_a_chat_field_is_honoured_or_refused_by_name(served):
    url = served("chat")
    greedy = said(chat(url))
    for fields in ({"top_p": 0}, {"top_k": 1}):
        assert {said(chat(url, temperature=2, seed=seed, **fields)) for seed in range(3)} == {greedy}
    for seed in (-5, 2**64 + 1):
        assert said(chat(url, temperature=2, seed=seed)) == said(chat(url, temperature=2, seed=seed, top_k=-1))
    assert said(chat(url, user="a", tool_choice="none", repetition_penalty=1, tools=[], min_p=None)) == greedy
    for name, value in {"min_p": 0.2, "tool_choice": "required", "best_of": 2, "colour": 0}.items():
        status, answer = chat(url, **{name: value})
        assert (status, repr(name) in answer["error"]["message"]) == (422, True)
    assert ask(url, path="/v1/models/chat")[1]["id"] == "chat"
    assert ask(url, path="/v1/models/other")[0] == 404
    assert (
        "'max_new_tokens'" in ask(served("tagging"), {"inputs": "a", "parameters": {"max_new_tokens": 2}})[1]["error"]
    )


def test_every_message_is_read(served, runs):
    url, tokenizer = served("chat"), transformers.AutoTokenizer.from_pretrained(runs["chat"].path / "model")
    for turns in (
        [*TALK, {"role": "assistant", "content": "red blue"}],
        [*TALK, {"role": "assistant", "content": ""}, *TALK],
    ):
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        read = chat(url, messages=turns)[1]["usage"]["prompt_tokens"]
        assert read == len(tokenizer(text, add_special_tokens=False)["input_ids"])


def test_a_conversation_is_served_whole_up_to_the_models_limit(served, runs, tmp_path):
    shutil.copytree(runs["chat"].path, tmp_path / "short")
    path = tmp_path / "short" / "model" / "snugfit.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_length": 8}))
    runs["short"] = snugfit.load(tmp_path / "short")
    url = served("short")
    assert chat(url)[1]["usage"] == chat(served("chat"))[1]["usage"]
    assert chat(url)[1]["usage"]["prompt_tokens"] > 8
    status, answer = chat(url, messages=[{"role": "user", "content": "red " * 5000}], stream=True)
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


def test_masks_and_answers_come_as_the_pipelines_give_them(served, runs):
    text = "red <mask> rot"
    found = ask(served("masked-lm"), {"inputs": text, "parameters": {"top_k": 7}})[1]
    stock = transformers.pipeline("fill-mask", str(runs["masked-lm"].path / "model"), device="cpu")(text, top_k=7)
    assert [(one["token"], one["sequence"]) for one in found] == [(one["token"], one["sequence"]) for one in stock]
    url, asked = served("extractive-qa"), {"inputs": {"question": "w2 w3", "context": "w4 blue w5 w6"}}
    best, several = ask(url, asked)[1], ask(url, asked | {"parameters": {"top_k": 3}})[1]
    assert several[0] == best
    assert len({(one["start"], one["end"]) for one in several}) == 3
    assert [one["score"] for one in several] == sorted((one["score"] for one in several), reverse=True)


def posted(url, path, body, sent=None):
    """A connection that has sent a request, or only the first bytes of its body."""
    raw, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(raw)}\r\n\r\n".encode())
    connection.sendall(raw[:sent])
    return connection


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": TALK, "max_tokens": 30}),
        ("/predict", {"inputs": "green", "parameters": {"max_new_tokens": 30}}),
        ("/predict", {"inputs": "green", "parameters": {"max_new_tokens": 30, "num_beams": 2}}),
    ],
)
def test_writing_ends_when_the_client_leaves(served, monkeypatch, path, body):
    url, began, told, hear = served("chat"), threading.Event(), [], Listener.hear

    def hear_until_gone(listener, progress):
        began.set()
        for _ in range(0 if told else 1000):
            time.sleep(0 if listener.gone else 0.01)
        told.append(hear(listener, progress))
        return told[-1]

    monkeypatch.setattr(Listener, "hear", hear_until_gone)
    with posted(url, path, body):
        assert began.wait(20)
    said(chat(url, max_tokens=1))
    assert told == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT] * 2], ids=["term", "interrupts"])
def test_a_signal_stops_it_whatever_clients_hold(runs, signals):
    endless = "from snugfit.generation.search import Request as R; import time; done = R.is_done; "
    endless += "R.is_done = lambda *given: time.sleep(2) or done(*given); from snugfit.cli import main; exit(main())"
    command = [sys.executable, "-c", endless, "serve", runs["chat"].path, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ExitStack() as stack:
        stack.callback(server.kill)
        url = next(line for line in server.stderr if "Serving" in line).split(" at ")[1].split(". ")[0]
        stack.enter_context(posted(url, "/v1/chat/completions", {"messages": TALK, "max_tokens": 100}))
        stack.enter_context(posted(url, "/predict", {"inputs": "green"}, sent=3))
        assert ask(url, path="/health")[0] == 200
        for number in signals:
            server.send_signal(number)
            time.sleep(0.5)
        assert server.wait(30) in (0, -signal.SIGTERM)
        assert "Traceback" not in server.stderr.read()
