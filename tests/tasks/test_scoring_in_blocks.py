"""Scoring keeps a few numbers for each row, however many labels there are."""

import json

import numpy as np
import pytest

from snugfit.metrics import calibration
from snugfit.tasks.labels import validation
from snugfit.tasks.labels.classification import Classification
from snugfit.tasks.labels.multi_label import MultiLabel
from snugfit.tasks.spans import decoder
from tests import tiny

TABLES = {
    "classification": tiny.rows(450),
    "multi-label": [row | {"label": [row["label"], *["x"] * (n % 2)]} for n, row in enumerate(tiny.rows(450))],
    "regression": [{"text": f"w{n % 9} red w{n // 9}", "score": n / 7} for n in range(81)],
    "tagging": tiny.tagged(),
}


@pytest.mark.parametrize("task", TABLES)
def test_the_size_of_a_block_changes_no_score(train, monkeypatch, task):
    monkeypatch.setattr(calibration, "_MOST_LOGITS", 10)
    rows = TABLES[task]
    settings = {"task": task, "eval": rows, "test": rows, "max_steps": 4}
    whole = train(rows, out="whole", **settings)
    monkeypatch.setattr(validation, "_LOGITS_A_BLOCK", 50)
    monkeypatch.setattr(decoder, "_LOGIT_BYTES", 2000)
    parted = train(rows, **settings)
    for split, scores in whole.metrics.items():
        assert parted.metrics[split] == pytest.approx(scores, abs=1e-4)
    worst = [json.loads((run.path / "details.json").read_text())["eval"]["cases"][:3] for run in (whole, parted)]
    assert [case["texts"] for case in worst[0]] == [case["texts"] for case in worst[1]]


@pytest.mark.parametrize("kind", [Classification, MultiLabel])
def test_a_reduced_row_does_not_grow_with_the_labels(kind):
    truth = np.eye(8, 5000, dtype=bool)
    logits = np.where(truth, 5, -5).astype(np.float32)
    reduced = kind([*map(str, range(5000))]).reduce(logits, truth if kind is MultiLabel else np.arange(8))
    assert sum(len(repr(part.tolist())) for part in reduced) < 8 * 100
