"""What differs between Python and the command: errors name keywords, and a model may be an object."""

import ast
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit.config.given import EXECUTION, GENERATION, RECIPE
from snugfit.config.keywords import with_keywords
from snugfit.errors import worded
from tests import tiny


@pytest.fixture(autouse=True)
def as_in_python(messages_as_written):
    with worded(with_keywords):
        yield


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Raise --max-length, or lower --lr than 0.1.", "Raise max_length=, or lower lr= than 0.1."),
        ("Add --resume to go on, or --no-header.", "Add resume=True to go on, or header=False."),
        ("Give --task multi-label or --keep head-tail.", 'Give task="multi-label" or keep="head-tail".'),
        ("Try --memory 1.25GiB.\n  --max-length 64: 1GiB", 'Try memory="1.25GiB".\n  max_length=64: 1GiB'),
        ("--lora --base-precision bf16: 2GiB", 'lora=True, base_precision="bf16": 2GiB'),
        ("Try --model google/mt5-small or --label topic.", 'Try model="google/mt5-small" or label="topic".'),
        ("Name them with --text and --label.", "Name them with text= and label=."),
        ("Give a smaller --model or --eval-size.", "Give a smaller model= or eval_size=."),
        ("Give --label once. Leave --text out.", "Give label= once. Leave text= out."),
        ("Give --text QUESTION --text 'the passage' --label 3.", "Give text=[QUESTION, 'the passage'], label=3."),
        ("T5's 'use --lr' isn't \"it's --lr\"; give --lr.", "T5's 'use --lr' isn't \"it's --lr\"; give lr=."),
        (r"""'a\' "b" --lr c' needs --lr""", r"""'a\' "b" --lr c' needs lr="""),
        *[
            (same, same)
            for same in (
                "Cannot read models--lr--x/--label.csv or --label.csv.",
                "Install it with: pip install --upgrade bitsandbytes.",
                "Use `snugfit train --shard tensor`.",
                "Train it first, with: snugfit train DATA --model base",
            )
        ],
    ],
)  # fmt: skip
def test_flags_become_keywords_and_the_rest_stays(written, shown):
    error = snugfit.DataError(written)
    assert str(error) == str(pickle.loads(pickle.dumps(error))) == shown


def test_python_names_keywords_and_the_command_flags(cli, data, model):
    with pytest.raises(snugfit.SettingsError, match=r"not 99\. Lower max_length=, or"):
        snugfit.check(data, model=model, max_length=99)
    assert "not 99. Lower --max-length, or" in cli("check", data, "--model", model, "--max-length", 99)[2]
    with pytest.raises(snugfit.SettingsError, match=r"^lr= cannot be 'a --seed b'\."):
        snugfit.train(data, lr="a --seed b")


def test_keywords_are_the_default():
    ended = subprocess.run([sys.executable, "-c", "import snugfit; snugfit.Recipe(max_length=1)"], capture_output=True)
    assert b"SettingsError: max_length= cannot be 1." in ended.stderr


def test_every_flag_in_a_message_becomes_a_keyword_that_exists():
    takers = [snugfit.train, snugfit.plan, snugfit.check, snugfit.sweep, snugfit.export]
    takers += [snugfit.Run.predict, snugfit.Run.embed, snugfit.Run.evaluate, snugfit.Run.push]
    known = {*RECIPE, *EXECUTION, *GENERATION, *(name for one in takers for name in inspect.signature(one).parameters)}
    paths = [path for path in Path(snugfit.__file__).parent.rglob("*.py") if path.parent.name != "cli"]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    flags = {flag for text in texts for flag in re.findall(r"(?<!\S)--[a-z][a-z0-9-]*", text)}
    # Only a command has these.
    others = {"--help", "--input", "--host", "--port", "--strict", "--upgrade", "--nproc-per-node"}
    assert {with_keywords(flag).partition("=")[0] for flag in flags - others} <= known


@pytest.mark.parametrize("call", [snugfit.train, snugfit.plan, snugfit.check, snugfit.sweep])
def test_a_loaded_model_gets_one_line(call):
    with pytest.raises(snugfit.SettingsError) as raised:
        call(tiny.rows(), model=tiny.classifier("bert"))
    assert str(raised.value) == (
        "model= takes a hub name or a folder, not a loaded BertForSequenceClassification: "
        "save it and its tokenizer with save_pretrained(folder), and give that folder."
    )
    with pytest.raises(snugfit.SettingsError, match=r"^model= .* loaded Linear: .*snugfit\.fit\(.*$"):
        call(tiny.rows(), model=torch.nn.Linear(1, 1))
