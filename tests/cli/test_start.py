"""Mistakes are refused in a process that cannot import torch, in the words of one that can."""

from tests import tiny, without_torch


def test_mistakes_are_refused_before_torch_loads(train, model, data, cli, tmp_path):
    run, missing = train(max_steps=1).path, tmp_path / "missing.csv"
    purple = tiny.write_csv(tmp_path / "purple.csv", [*tiny.rows(8), {"text": "w1", "label": "purple"}])
    mistakes = [
        ["evaluate", run, purple],
        ["evaluate", run, missing],
        ["evaluate", run, data, "--metric", "best"],
        ["evaluate", run, data, "--generate"],
        ["predict", run, missing],
        ["predict", run, data, "--text", "body"],
        ["predict", run, "--input", "w1", "--max-new-tokens", "5"],
        ["train", data, "--model", model, "--out", run],
    ]
    for command in ("train", "plan", "sweep"):
        for wrong in ([missing], [data, "--label", "kind"], [data, "--lr", "-1"], [data, "--stride", "4"]):
            mistakes.append([command, *wrong, "--model", model])
    for line, (code, said) in zip(mistakes, without_torch.commands(*mistakes), strict=True):
        assert (code, said.splitlines()[-1]) == (2, cli(*line)[2].splitlines()[-1]), line
        assert "not installed" not in said
