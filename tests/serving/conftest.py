import threading
from contextlib import ExitStack

import pytest

import snugfit
from snugfit.api.serve import serving
from tests import tiny, tiny_language


@pytest.fixture(scope="session")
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
        "embedding": tiny.searches(),
        "reranking": tiny.searches(),
    }
    for task, rows in tables.items():
        family = {"seq2seq": "t5", "chat": "llama", "masked-lm": "bert"}.get(task)
        base = tiny_language.save_model(folder / f"base-{task}", family) if family else model
        settings = {"epochs": 15 if task in ("tagging", "chat") else 1, "lr": 3e-3, "batch_size": 8, "eval_size": 0}
        snugfit.train(rows, task=task, model=base, out=folder / task, device="cpu", quiet=True, **settings)
    return {task: snugfit.load(folder / task, device="cpu") for task in tables}


@pytest.fixture
def serve_folder():
    """Starts a server, and returns its URL. `serve_folder.stop()` stops them all."""
    with ExitStack() as stack:

        def start(path, api_key=None):
            server, listening = stack.enter_context(serving(str(path), "127.0.0.1", 0, api_key, "cpu"))
            thread = threading.Thread(target=server.run, args=([listening],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return f"http://127.0.0.1:{listening.getsockname()[1]}"

        start.stop = stack.close
        yield start


@pytest.fixture
def served(runs, serve_folder):
    """The same for a task's run, or a folder."""

    def start(task, api_key=None):
        return serve_folder(runs[task].path if task in runs else task, api_key)

    start.stop = serve_folder.stop
    return start
