"""The demo's data, and the demo itself with its real model."""

import json
import re
from importlib.resources import files

import pytest

import snugfit

DATA, TEST = (files("snugfit") / "examples" / name for name in ("support.csv", "support-test.csv"))


def test_the_splits_are_balanced_and_share_no_rows():
    found = snugfit.check(DATA, test=TEST)
    assert found.findings == []
    assert found.labels == dict.fromkeys(["account", "billing", "bug", "delivery"], 62)
    assert snugfit.check(TEST).labels == dict.fromkeys(found.labels, 30)


@pytest.mark.slow
def test_the_demo_is_scored_on_test_rows_and_makes_mistakes(cli, tmp_path):
    try:
        snugfit.plan(DATA, model="sentence-transformers/all-MiniLM-L6-v2", estimate=True)
    except snugfit.ModelError as error:
        pytest.skip(f"the model is not available: {error}")
    code, printed, _ = cli("demo", "--out", tmp_path / "demo")
    assert code == 0
    scores = json.loads((tmp_path / "demo" / "metrics.json").read_text())["test"]
    assert 0.6 < scores["accuracy_low"] < scores["accuracy"] < scores["accuracy_high"] < 1
    assert re.search(r"^test +95% interval", printed, re.MULTILINE)
    assert [line.split()[0] for line in printed.splitlines()[-3:]] == ["billing", "delivery", "bug"]
