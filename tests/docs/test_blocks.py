"""Runs each page's shell and Python blocks as written. A folder under each Hub name holds a tiny model in its place."""

import io
import re
import shlex
import shutil
import string
import subprocess
import sys
import threading
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, BertTokenizer

import snugfit
from snugfit.api import serve
from snugfit.cli import main
from snugfit.models.sentence_model import SentenceModel
from tests import tiny, tiny_language, tiny_media
from tests.docs.pages import PAGES, ROOT, blocks_of, check_output, name_of

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ENCODERS = [
    MINILM,
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
DECODERS = {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_language.CHAT_ML, "distilbert/distilgpt2": None}
MEDIA_MODELS = {
    "facebook/dinov2-small": "dinov2",
    "openai/whisper-tiny": "whisper",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
}
# These start in an empty folder, and the task guides with only the example files. Other pages may use the guides' runs.
FIRST_PAGES = ("README.md", "index.md", "install.md", "quickstart.md")


class Reader:
    """Follows a page. A server runs in the background, on a free port that stands in for 8000."""

    def __init__(self, stack):
        self.stack, self.address, self.names = stack, None, {"__name__": "manual"}

    def follow(self, block):
        """Returns what the block printed."""
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
            if block.language == "python":
                exec(self.addressed(block.code), self.names)
            else:
                for line in block.commands():
                    assert self.run(self.addressed(line)) == 0, f"{line}\n{printed.getvalue()}"
        return printed.getvalue()

    def addressed(self, code):
        assert self.address or "localhost:8000" not in code, "The page has not started a server."
        return code.replace("localhost:8000", self.address or "")

    def run(self, line):
        words = shlex.split(line, comments=True)
        if words[0] == "snugfit" and not {">", "|"} & set(words):
            return main(words[1:])
        path = f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH" no_proxy=localhost'
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", f"export {path}; {line}"], capture_output=True, text=True
        )
        print(done.stderr + done.stdout)
        return done.returncode

    def serve(self, run, port=None, **options):
        server, listening = self.stack.enter_context(serve.serving(run, "127.0.0.1", 0, None, **options))
        thread = threading.Thread(target=server.run, args=[[listening]], daemon=True)
        thread.start()
        self.stack.callback(thread.join)
        self.stack.callback(setattr, server, "should_exit", True)
        self.address = f"localhost:{listening.getsockname()[1]}"


def save_encoder(folder, text):
    letters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = sorted({*re.findall(r"[a-z]+", text.lower()), *letters, *(f"##{letter}" for letter in letters)})
    vocabulary = {token: n for n, token in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *pieces])}
    torch.manual_seed(0)
    config = tiny.config("bert", vocab_size=len(vocabulary), max_position_embeddings=512)
    AutoModel.from_config(config).save_pretrained(folder)
    BertTokenizer(vocabulary).save_pretrained(folder)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """The models, files and runs that the manual takes for granted, in three folders."""
    folder = tmp_path_factory.mktemp("desk")
    assert main(["examples", "--out", str(folder / "files")]) == 0
    (folder / "models").mkdir()
    with chdir(folder / "models"):
        for name in ENCODERS:
            save_encoder(name, " ".join(path.read_text() for path in (folder / "files").glob("*.*")))
        SentenceModel(max_length=256).write(Path(MINILM), 32)
        for name, template in DECODERS.items():
            tiny_language.save_model(name, "llama", template, max_position_embeddings=512)
        tiny_language.save_model("google/flan-t5-small", "t5", max_position_embeddings=512)
        for name, kind in MEDIA_MODELS.items():
            tiny_media.save_model(name, kind)
        runs, files = folder / "trained/runs", folder / "files"
        # A tiny model is accurate enough for --min-precision only on its own training rows.
        settings = {"model": MINILM, "lr": 1e-2, "epochs": 8, "eval": files / "support.csv", "calibrate": False}
        snugfit.train(files / "support.csv", test=files / "support-test.csv", out=runs / "support", **settings)
        snugfit.train(files / "chats.jsonl", max_steps=2, out=runs / "chats")
        snugfit.train(files / "tickets.jsonl", max_steps=2, out=runs / "tickets")
    return folder


def blocks_to_run(page):
    return [block for block in blocks_of(page) if not block.reason]


@pytest.mark.parametrize("page", list(filter(blocks_to_run, PAGES)), ids=name_of)
@pytest.mark.slow
def test_the_blocks_of_a_page_run_and_print_what_it_shows(page, desk, tmp_path, monkeypatch):
    parts = 1 if name_of(page) in FIRST_PAGES else 2 if page.parent.name == "tasks" else 3
    for part in ["models", "files", "trained"][:parts]:
        shutil.copytree(desk / part, tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Where is my kettle?\n"))
    # It would close every log handler, and absl's then closes the stream that pytest captures.
    monkeypatch.setattr("uvicorn.Config.configure_logging", lambda config: None)
    with ExitStack() as stack:
        reader = Reader(stack)
        monkeypatch.setattr(serve, "serve", reader.serve)
        for block in blocks_to_run(page):
            check_output(block, reader.follow(block))
