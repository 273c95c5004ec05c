"""A task is one folder and one line in the registry, and can even be defined outside the package."""

import ast
import json
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import snugfit
from snugfit.tasks import registry
from tests import tiny

SOURCE = Path(snugfit.__file__).parent
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_task.py"
# transformers' `problem_type` has a value of the same spelling.
PROBLEM_TYPES = {("models/source.py", "regression"), ("compat/paths.py", "regression")}
# So has the key of a prediction that holds a vector.
VECTOR_KEYS = {(path, "embedding") for path in ("inference/arrays.py", "inference/run.py", "serving/search_api.py")}
# And the setting `reward`, and TRL's `loss_type`.
WITH_REWARD = ["reporting/pages", "config/given", "training/validation", "api/fitting", "api/sweep", "data/load"]
SETTINGS = {(f"{path}.py", "reward") for path in WITH_REWARD}
TRLS_NAMES = {("compat/alignment/config.py", "grpo"), *(("compat/alignment/grpo.py", n) for n in ("grpo", "reward"))}


def nodes():
    for path in SOURCE.rglob("*.py"):
        yield from ((path.relative_to(SOURCE).as_posix(), node) for node in ast.walk(ast.parse(path.read_bytes())))


def test_no_code_outside_tasks_names_a_task():
    named = {(path, node.value) for path, node in nodes() if isinstance(node, ast.Constant)}
    found = {(path, name) for path, name in named if name in registry.task_names() and not path.startswith("tasks/")}
    assert found == PROBLEM_TYPES | VECTOR_KEYS | SETTINGS | TRLS_NAMES


def test_no_class_name_is_used_twice():
    counts = Counter(node.name for _, node in nodes() if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_specs_need_no_torch():
    code = "import sys; from snugfit.tasks import registry; registry.all_specs(); sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


@pytest.fixture
def counts(monkeypatch):
    monkeypatch.setattr(registry, "_TASKS", dict(registry._TASKS))
    runpy.run_path(str(EXAMPLE))
    return [{"text": row["text"], "visits": 4 * tiny.COLOURS.index(row["label"])} for row in tiny.rows(120)]


def test_a_task_from_outside_trains_resumes_evaluates_predicts_and_reports(train, counts):
    def stop(step):
        if step.step == 15:
            raise KeyError

    assert len(EXAMPLE.read_text().splitlines()) < 100
    settings = {"task": "counts", "epochs": 10, "device": "cpu"}
    with pytest.raises(KeyError):
        train(counts, callbacks=[stop], **settings)
    run, whole = train(counts, resume=True, **settings), train(counts, "whole", **settings)
    assert tiny.weights_of(run.path) == tiny.weights_of(whole.path)
    scores = run.metrics["eval"]
    assert scores["deviance"] == pytest.approx(
        min(line["eval"]["deviance"] for line in tiny.log_of(run.path) if "eval" in line)
    )
    assert scores["deviance_high"] < scores["deviance_baseline"] / 2
    assert snugfit.load(run.path).evaluate(counts)["deviance"] < scores["deviance_baseline"] / 2
    found = [prediction["counts"]["visits"] for prediction in run.predict([row["text"] for row in counts[:9]])]
    assert found == pytest.approx([row["visits"] for row in counts[:9]], abs=2.5)
    assert "deviance" in snugfit.report(run.path).read_text()


def test_a_model_of_an_unknown_task_is_refused(train):
    path = train(max_steps=1).path / "model" / "snugfit.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"schema": stored["schema"] | {"task": "ranking"}}))
    with pytest.raises(snugfit.ModelError, match="the task 'ranking'"):
        snugfit.load(path.parent)


def test_a_metric_has_one_direction(counts):
    class Other(type(registry.spec_of("counts"))):
        name, metrics = "other", dict.fromkeys(["accuracy"], registry.MINIMISE)

    assert [registry.direction_of(name) for name in ("deviance", "loss", "perplexity", "f1", "mine")] == [
        -1,
        -1,
        -1,
        1,
        1,
    ]
    with pytest.raises(ValueError, match="opposite direction"):
        registry.register(Other())


def test_a_run_whose_randomness_this_release_lacks_does_not_resume(train, monkeypatch):
    train(stop_after=1e-3)
    monkeypatch.setitem(snugfit.utils.rng.VERSIONS, "dropout", 2)
    with pytest.raises(snugfit.FolderError, match="random numbers for 'dropout'"):
        train(resume=True)
