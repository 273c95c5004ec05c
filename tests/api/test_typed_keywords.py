"""What an editor and a type checker see of the public interface."""

import ast
import inspect
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

import snugfit
from snugfit.api import fitting
from snugfit.config.given import GENERATION

FIELDS = {one.name: one for kind in (snugfit.Recipe, snugfit.Execution) for one in fields(kind) if one.metadata["help"]}
# fit accepts these, but they have no effect on a module.
IDLE_IN_FIT = {"skip_bad_rows", "source_language", "target_language", "special_tokens"}
METHODS = [snugfit.Run.predict, snugfit.Run.predict_rows, snugfit.Run.evaluate]
SCRIPT = """
from pathlib import Path

import snugfit

run = snugfit.train("a.csv", model=Path("m"), epochs=2, memory="2GiB", text=["a", "b"], optimizer="sgd", lr=None)
snugfit.train("a.csv", epoch=2)  # call-arg
snugfit.train("a.csv", lora="yes")  # arg-type
snugfit.plan("a.csv", schedule="cosin")  # arg-type
snugfit.check("a.csv", lable="topic")  # call-arg
snugfit.sweep("a.csv", time="1h", trails=2)  # call-arg
snugfit.load(run).predict("a", max_new_tokens=4, beam=2)  # call-arg
snugfit.trian("a.csv")  # attr-defined
"""


def keywords_of(function):
    *_, rest = inspect.signature(function).parameters.values()
    return get_type_hints(get_args(rest.annotation)[0])


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (snugfit.train, {*FIELDS}),
        (snugfit.plan, {*FIELDS, "out"}),
        (snugfit.check, {*FIELDS, "out"}),
        (snugfit.sweep, {*FIELDS} - {"time"}),
        (snugfit.fit, {*FIELDS} & {*fitting._SETTINGS} - IDLE_IN_FIT),
        *((method, {*GENERATION}) for method in METHODS),
    ],
)
def test_the_keywords_are_the_settings_that_exist(function, names):
    assert keywords_of(function).keys() == names


def test_the_choices_are_those_that_are_accepted():
    for name, hint in keywords_of(snugfit.train).items():
        if get_origin(first := get_args(hint)[0]) is Literal:
            with pytest.raises(ValueError, match=f"^one of {', '.join(get_args(first))}$"):
                FIELDS[name].metadata["parse"]("?")


def test_every_public_name_is_imported_where_static_tools_look():
    nodes = ast.walk(ast.parse(Path(snugfit.__file__).read_bytes()))
    imported = {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert {*snugfit.__all__} <= imported & {*dir(snugfit)}


@pytest.mark.parametrize(
    "function",
    [*filter(inspect.isfunction, (getattr(snugfit, name) for name in snugfit.__all__)), *METHODS, snugfit.Run.push],
)
def test_a_docstring_gives_each_argument_the_result_and_an_example(function):
    arguments, _, rest = inspect.getdoc(function).partition("\nArgs:\n")[2].partition("\nReturns:\n")
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    assert re.findall(r"(?m)^    \**(\w+): ", arguments) == names
    assert "\nExample:\n" in rest


@pytest.mark.slow
def test_mypy_flags_wrong_keywords_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--follow-imports", "silent", script]
    said = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    lines = enumerate(SCRIPT.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert re.findall(r"(?m)script\.py:(\d+): error: .*\[(\S+)\]$", said) == expected, said
