"""Images and audio reach the server as uploads, and never as paths or URLs."""

import base64
from pathlib import Path

import httpx
import openai
import pytest

import snugfit
from snugfit.serving import uploads
from tests import tiny_media

pytestmark = pytest.mark.xdist_group("uploads")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By task: the run, and one of its files."""
    found = {}
    for task in ("image-classification", "speech-recognition", "image-chat"):
        rows, settings = tiny_media.job(task, folder := tmp_path_factory.mktemp(task))
        run = snugfit.train(rows, out=folder / "run", max_steps=1, eval_size=0, quiet=True, device="cpu", **settings)
        found[task] = run, next((folder / "files").glob("*/*"))
    return found


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def question(url):
    return [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Colour?"}],
        }
    ]


def test_an_image_is_the_body_or_in_base64_and_no_path_is_opened(trained, serve_folder, monkeypatch):
    run, path = trained["image-classification"]
    monkeypatch.setattr(uploads, "MOST_BYTES", 50_000)
    with httpx.Client(base_url=serve_folder(run.path), trust_env=False) as client:
        [answer] = client.post("/predict", content=path.read_bytes()).json()
        assert {one["label"]: one["score"] for one in answer} == pytest.approx(run.predict(path)["probabilities"])
        both = client.post("/predict", json={"inputs": [encoded(path), f"data:image/png;base64,{encoded(path)}"]})
        assert [own[0]["score"] for own in both.json()] == pytest.approx([answer[0]["score"]] * 2)
        bare = Path(path.parent.parent, "nosuffix")
        bare.write_bytes(path.read_bytes())
        for given in (str(path), str(bare), path.as_uri(), {"image": str(path)}, "AAAA"):
            assert client.post("/predict", json={"inputs": given}).status_code == 422
        assert client.post("/predict", content=bytes(50_001)).status_code == 413


def test_openais_client_gets_a_transcript(trained, serve_folder):
    run, path = trained["speech-recognition"]
    with openai.OpenAI(
        base_url=f"{serve_folder(run.path)}/v1", api_key="none", http_client=httpx.Client(trust_env=False)
    ) as client:
        create = client.audio.transcriptions.create
        assert create(model="run", file=path, language="en").text == run.predict(path)["text"]
        with pytest.raises(openai.UnprocessableEntityError, match="language"):
            create(model="run", file=path, language="de")
        with pytest.raises(openai.UnprocessableEntityError, match="cannot be read as audio"):
            create(model="run", file=b"no sound")


def test_openais_client_asks_about_an_image(trained, serve_folder):
    run, path = trained["image-chat"]
    expected = run.predict(question(str(path)), max_new_tokens=5)["text"]
    with openai.OpenAI(
        base_url=f"{serve_folder(run.path)}/v1", api_key="none", http_client=httpx.Client(trust_env=False)
    ) as client:
        create, messages = client.chat.completions.create, question(f"data:image/png;base64,{encoded(path)}")
        assert create(model="run", messages=messages, max_tokens=5).choices[0].message.content == expected
        chunks = create(model="run", messages=messages, max_tokens=5, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        with pytest.raises(openai.UnprocessableEntityError, match="opens no path or URL"):
            create(model="run", messages=question(str(path)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "shown"), [("image-classification", ".bar"), ("speech-recognition", "audio"), ("image-chat", "img")]
)
def test_the_page_sends_a_chosen_file(trained, serve_folder, tab, task, shown):
    expect = pytest.importorskip("playwright.sync_api").expect
    run, path = trained[task]
    tab.goto(serve_folder(run.path))
    tab.click("#send")
    expect(tab.locator("#error")).to_have_text("Choose a file first.")
    tab.set_input_files("input[type=file]", path)
    tab.click("#send")
    expect(tab.locator(f"#result {shown}").first).to_be_visible(timeout=30_000)
