"""The served page in a browser. Where a test needs a given answer or delay, it replaces the model's predictions."""

import json
import os
import re
import shutil
import subprocess
import threading

import pytest

from snugfit.serving.service import Service
from snugfit.tasks.labels.spec import ClassificationSpec
from snugfit.tasks.language.generator import Partial
from snugfit.tasks.language.predictor import LanguagePredictor
from snugfit.tasks.spec import TaskSpec
from tests import tiny, tiny_language
from tests.browser import fits_its_width

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=20_000)
pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)> it's <b>"


def send(tab, *texts):
    for place, text in enumerate(texts):
        tab.locator("textarea").nth(place).fill(text)
    tab.click("#send")


@pytest.fixture
def answering(monkeypatch):
    """Takes a function from an input to its prediction."""

    def use(answer):
        monkeypatch.setattr(Service, "_run", lambda _, batch: [answer(one) for work in batch for one in work.inputs])

    return use


@pytest.fixture
def slow_chat(monkeypatch):
    """A model that says "Hello", and " there" once `go` is set. It lists the conversations that it has `read`."""

    class Model:
        def __init__(self):
            self.go, self.read, self.reason, self.left = threading.Event(), [], "stop", threading.Event()

        def run(self, batch):
            [messages], [listener] = batch[0].inputs, batch[0].extra[2]
            self.read.append([(turn["role"], turn["content"]) for turn in messages])
            while not listener.hear(Partial("Hello", 1, 1)) and not self.go.wait(0.02):
                pass
            if listener.gone:
                self.left.set()
            else:
                listener.flush("Hello there")
            return [{"text": "Hello there", "finish_reason": self.reason}]

    model = Model()
    monkeypatch.setattr(Service, "_run", lambda _, batch: model.run(batch))
    monkeypatch.setattr(LanguagePredictor, "is_continuous", lambda *_: False)
    yield model
    model.go.set()


@pytest.mark.parametrize(
    ("task", "shown"),
    [
        ("classification", ".bar.chosen"),
        ("multi-label", ".bar"),
        ("regression", ".headline"),
        ("tagging", ".marked"),
        ("extractive-qa", "mark"),
        ("seq2seq", "#result .notice, #result .text"),
        ("chat", ".turn.assistant"),
        ("masked-lm", ".bar.chosen"),
    ],
)
def test_an_example_gets_its_tasks_view_offline(tab, served, runs, task, shown):
    tab.goto(url := served(task))
    expect(tab.locator("#examples button")).to_have_count(3)
    assert not {*" ".join(tab.locator("#examples button").all_inner_texts()).split()} & {*tiny.FILLER, *tiny.COLOURS}
    tab.locator("#examples button").first.click()
    expect(tab.locator("#raw")).to_be_visible()
    expect(tab.locator(shown).first).to_be_visible()
    expect(tab.locator("#json")).to_be_hidden()
    tab.click("summary")
    assert json.loads(tab.inner_text("#json"))
    assert fits_its_width(tab)
    assert all(asked.startswith(url) for asked in tab.requested)


def test_a_reward_model_shows_its_score_for_a_prompt_and_an_answer(tab, served, train):
    run = train(tiny_language.preferences(), task="reward", max_steps=1)
    tab.goto(served(run.path))
    send(tab, "w1 w2", "red")
    expect(tab.locator(".headline")).to_contain_text("score: ")
    [expected] = run.predict([("w1 w2", "red")])
    assert float(tab.inner_text(".headline").split()[1]) == pytest.approx(expected["score"], rel=1e-3)


def test_labels_have_bars_with_the_models_percentages_and_a_curl_line_that_works(tab, served, runs):
    tab.goto(served("classification", "secret"))
    tab.get_by_label("API key").fill("secret")
    tab.get_by_label("API key").press("Enter")
    send(tab, text := f"red {MARKUP} $HOME `id`")
    chances = runs["classification"].predict(text)["probabilities"]
    ranked = sorted(chances, key=chances.get, reverse=True)
    expect(tab.locator(".bar")).to_have_text([f"{label}{chances[label]:.1%}" for label in ranked])
    fill, track = (tab.locator(part).first.bounding_box()["width"] for part in (".fill", ".track"))
    assert fill / track == pytest.approx(chances[ranked[0]], abs=0.01)
    expect(tab.locator("#result .notice")).to_have_count(0)

    tab.click("summary")
    line = tab.inner_text("#curl")
    assert "secret" not in line
    if shutil.which("curl"):
        environment = os.environ | {"SNUGFIT_API_KEY": "secret", "no_proxy": "127.0.0.1"}
        printed = subprocess.run(line, shell=True, capture_output=True, env=environment, check=True).stdout
        assert json.loads(printed) == json.loads(tab.inner_text("#json"))

    send(tab, "w1 " * 200)
    expect(tab.locator("#result .notice")).to_contain_text("truncated")


def test_of_many_labels_the_top_ones_show_as_text_and_no_chosen_one_is_hidden(tab, served, answering):
    chances = {f"{MARKUP}{'x' * 60}{n}": 0.9 - n / 100 for n in range(77)}
    answering(lambda text: {"probabilities": chances, "labels": [*chances][6:7] * (text == "seventh")})
    tab.goto(served("classification"))
    send(tab, "a")
    expect(tab.locator(".bar .name")).to_have_text([*chances][:5])
    expect(tab.locator("#result")).to_contain_text("The top 5 of 77 labels.")
    assert fits_its_width(tab)

    tab.goto(served("multi-label"))
    send(tab, "a")
    expect(tab.locator(".headline")).to_have_text("No label applies.")
    send(tab, "seventh")
    expect(tab.locator(".bar.chosen .name")).to_have_text([*chances][6:7])


def test_entities_are_marked_in_the_sentence_after_an_emoji(tab, served):
    tab.goto(served("tagging"))
    send(tab, text := "\U0001f600\U0001f600 w3 red w4 blue w5")
    expect(tab.locator("mark[data-label=red]")).to_have_text("red")
    expect(tab.locator("mark[data-label=blue]")).to_have_text("blue")
    assert tab.text_content(".marked") == text
    send(tab, "w3 w4 w5")
    expect(tab.locator(".headline")).to_have_text("None found.")


def test_an_answer_is_marked_in_its_passage(tab, served, answering):
    found = {"answer": "<b>", "start": len(MARKUP) - 3, "end": len(MARKUP), "score": 0.5}
    none = {"answer": "", "start": None, "end": None, "score": 0.5}
    answering(lambda texts: dict(found if texts[0] == "which" else none))
    tab.goto(served("extractive-qa"))
    send(tab, "which", "")
    expect(tab.get_by_role("alert")).to_have_text("Type both a question and a passage.")
    send(tab, "which", MARKUP)
    expect(tab.locator("mark")).to_have_text("<b>")
    expect(tab.locator(".marked")).to_have_text(MARKUP)
    send(tab, "other")
    expect(tab.locator(".headline")).to_have_text("No answer found in the passage.")


def test_a_blank_box_sends_nothing_and_ctrl_enter_sends_a_text(tab, served):
    tab.goto(served("masked-lm"))
    send(tab, " \n")
    expect(tab.get_by_role("alert")).to_have_text("Type some text first.")
    send(tab, "red")
    expect(tab.get_by_role("alert")).to_contain_text("Put <mask> in the text")
    assert not any(asked.endswith("/predict") for asked in tab.requested)
    tab.fill("textarea", "<mask> and <mask>")
    tab.press("textarea", "Control+Enter")
    expect(tab.locator(".headline")).to_have_text(["Mask 1", "Mask 2"])
    expect(tab.get_by_role("alert")).to_be_hidden()


def test_a_late_answer_never_shows_under_a_newer_question(tab, served):
    tab.goto(served("classification"))
    held = []
    tab.route("**/predict", lambda route: held.append(route))
    for text in ("first", "second"):
        with tab.expect_request("**/predict"):
            send(tab, text)
    while len(held) < 2:
        tab.wait_for_timeout(10)
    for route in reversed(held):
        route.fulfill(json=[[{"label": route.request.post_data_json["inputs"][0], "score": 1}]])
        tab.wait_for_timeout(100)
    expect(tab.locator(".bar .name")).to_have_text(["second"])
    expect(tab.get_by_role("alert")).to_be_hidden()


def test_a_double_click_on_the_key_gives_one_form(tab, served):
    tab.goto(served("classification", "secret"))
    expect(tab.get_by_role("alert")).to_have_text("This server needs its API key.")
    tab.get_by_label("API key").fill("wrong")
    tab.click("text=Connect")
    expect(tab.get_by_role("alert")).to_have_text("The API key is wrong.")
    tab.get_by_label("API key").fill("secret")
    tab.locator("text=Connect").evaluate("button => { button.click(); button.click(); }")
    send(tab, "red")
    expect(tab.locator(".bar")).to_have_count(3)
    expect(tab.locator("textarea")).to_have_count(1)


@pytest.mark.parametrize("task", ["classification", "chat"])
def test_a_stopped_server_is_named_and_the_text_is_kept(tab, served, task):
    tab.goto(served(task))
    tab.fill("textarea", "red")
    served.stop()
    tab.click("#send")
    expect(tab.get_by_role("alert")).to_contain_text("Check that snugfit serve is still running")
    expect(tab.locator("textarea")).to_have_value("red")
    expect(tab.locator(".turn, #result p")).to_have_count(0)


def test_a_chat_streams_and_remembers_until_a_new_one(tab, served, slow_chat):
    tab.goto(served("chat"))
    send(tab, MARKUP)
    expect(tab.locator(".turn")).to_have_text([MARKUP, "Hello"])
    expect(tab.locator("#send")).to_be_disabled()
    slow_chat.go.set()
    expect(tab.locator(".turn")).to_have_text([MARKUP, "Hello there"])
    send(tab, "and?")
    expect(tab.locator(".turn")).to_have_text([MARKUP, "Hello there", "and?", "Hello there"])
    assert slow_chat.read[1] == [("user", MARKUP), ("assistant", "Hello there"), ("user", "and?")]
    expect(tab.locator(".turn").last).to_be_in_viewport()
    tab.click("text=New chat")
    send(tab, "anew")
    expect(tab.locator(".turn")).to_have_text(["anew", "Hello there"])
    assert slow_chat.read[2] == [("user", "anew")]


@pytest.mark.parametrize("button", ["#stop", "#reset"])
def test_stop_and_new_chat_end_the_models_work(tab, served, slow_chat, button):
    tab.goto(served("chat"))
    send(tab, "one")
    expect(tab.locator(".turn")).to_have_text(["one", "Hello"])
    tab.click(button)
    expect(tab.locator(".turn")).to_have_text(["one", "HelloStopped."] if button == "#stop" else [])
    assert slow_chat.left.wait(20)
    slow_chat.go.set()
    send(tab, "two")
    expect(tab.locator(".turn").last).to_have_text("Hello there")
    assert slow_chat.read[1] == [("user", "one"), ("assistant", "Hello")] * (button == "#stop") + [("user", "two")]


def test_an_answer_that_was_cut_is_marked_and_a_refused_message_is_kept(tab, served):
    tab.goto(served("chat"))
    tab.get_by_label("Max new tokens").fill("1")
    send(tab, "green")
    expect(tab.locator(".turn .notice")).to_contain_text("Cut off at the token limit")
    send(tab, long := "green " * 100)
    expect(tab.get_by_role("alert")).to_contain_text("this model's context")
    expect(tab.locator("textarea")).to_have_value(long)
    expect(tab.locator(".turn")).to_have_count(2)


def test_a_stream_that_breaks_is_marked(tab, served):
    tab.goto(served("chat"))
    event = {"choices": [{"delta": {"content": "Hel"}, "finish_reason": None}]}
    tab.route("**/completions", lambda route: route.fulfill(body=f"data: {json.dumps(event)}\n\n"))
    send(tab, "one")
    expect(tab.locator(".turn")).to_have_text(["one", "HelCut off: the connection was lost."])


def test_a_task_with_no_view_of_its_own_shows_its_json(tab, served, monkeypatch):
    monkeypatch.setattr(ClassificationSpec, "view", TaskSpec.view)
    tab.goto(served("classification"))
    send(tab, "red")
    expect(tab.locator("#result pre")).to_have_text(re.compile(r'"label": "red"'))
