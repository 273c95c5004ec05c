"""A real pretrained model, with every default, on the bundled example."""

from importlib.resources import files

import numpy as np
import pytest

import snugfit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_minilm_sorts_the_support_messages(tmp_path, device):
    data = files("snugfit") / "examples" / "support.csv"
    try:
        snugfit.plan(data, model=MODEL, estimate=True)
    except snugfit.ModelError as error:
        pytest.skip(f"the model cannot be had: {error}")
    runs = [snugfit.train(data, model=MODEL, device=device, seed=seed, out=tmp_path / str(seed)) for seed in range(3)]
    scores = [run.metrics["eval"] for run in runs]
    assert np.mean([found["accuracy"] for found in scores]) >= 0.8
    assert all(found["macro_f1_low"] > 3 * found["macro_f1_baseline"] for found in scores)
    assert runs[0].predict("You took the money from my card two times")["label"] == "billing"
