"""The server, on loopback, through the real clients."""

import http.client
import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from huggingface_hub import InferenceClient

import snugfit
from snugfit.api.serve import serving
from snugfit.serving import batcher
from snugfit.serving.service import Service
from tests import tiny, tiny_language

openai = pytest.importorskip("openai")
TALK = [{"role": "user", "content": "green"}]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("served")
    tables = {
        "classification": tiny.rows(),
        "multi-label": [row | {"label": [row["label"], *["x"] * (n % 2)]} for n, row in enumerate(tiny.rows())],
        "regression": [
            {"premise": row["text"], "hypothesis": f"w{n} w2", "score": n / 7} for n, row in enumerate(tiny.rows())
        ],
        "tagging": tiny.tagged(),
        "extractive-qa": tiny.questions(),
        "seq2seq": tiny_language.pairs(),
        "chat": tiny_language.pairs(),
        "masked-lm": [{"text": row["text"]} for row in tiny.rows()],
    }
    for task, rows in tables.items():
        family = {"seq2seq": "t5", "chat": "llama", "masked-lm": "bert"}.get(task)
        base = tiny_language.save_model(folder / f"base-{task}", family) if family else model
        settings = {"epochs": 15 if task in ("tagging", "chat") else 1, "lr": 3e-3, "batch_size": 8, "eval_size": 0}
        snugfit.train(rows, task=task, model=base, out=folder / task, device="cpu", quiet=True, **settings)
    return {task: snugfit.load(folder / task, device="cpu") for task in tables}


@pytest.fixture
def served(runs):
    """Starts the server for a task, and returns its URL."""
    with ExitStack() as stack:

        def start(task, api_key=None):
            server, listening = stack.enter_context(serving(str(runs[task].path), "127.0.0.1", 0, api_key, "cpu"))
            thread = threading.Thread(target=server.run, args=([listening],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return f"http://127.0.0.1:{listening.getsockname()[1]}"

        yield start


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
    with pytest.raises(openai.UnprocessableEntityError, match="does not support 'n'"):
        create(n=2)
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


def test_the_page_tries_the_model_and_shows_text_as_text(served):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        page.goto(served("extractive-qa", "secret"))
        page.get_by_label("API key").fill("secret")
        page.click("button")
        page.get_by_label("question").fill("w2")
        page.get_by_label("context").fill("<b>x</b>")
        page.click("button")
        playwright.expect(page.locator("pre")).to_contain_text('"answer": "<b>x</b>"')
