import pytest

import snugfit
from tests import tiny, tiny_language
from tests.reporting.rows import HOSTILE, noisy


@pytest.fixture(scope="session")
def runs(tmp_path_factory, model, device):
    """One of each kind, with markup in its texts and its labels."""
    folder = tmp_path_factory.mktemp("runs")
    labelled = [{"text": f"{HOSTILE} {row['text']}", "label": f"<b>{row['label']}"} for row in noisy(150)[0]]
    tables = {
        "classifier": labelled,
        "multi-label": [row | {"label": [row["label"], *["x"] * (n % 2)]} for n, row in enumerate(labelled)],
        "regressor": [row | {"label": n % 3 + n / 1000} for n, row in enumerate(labelled)],
        "tagger": [{"tokens": [HOSTILE, *row["tokens"]], "tags": ["O", *row["tags"]]} for row in tiny.tagged()],
        "answerer": [row | {"question": HOSTILE} for row in tiny.questions(unanswerable=0.3)],
        "t5": [{"prompt": f"{HOSTILE} w{n}", "completion": f"w{n % 9} w2"} for n in range(24)],
    }
    tables["llama"] = tables["t5"]
    for name, rows in tables.items():
        base = tiny_language.save_model(folder / f"base-{name}", name) if name in ("t5", "llama") else model
        snugfit.train(rows, test=rows[:20], model=base, device=device, out=folder / name, epochs=2, lr=1e-4, quiet=True)
    return {name: folder / name for name in tables}
