import re
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest

from scripts import reference
from snugfit.cli.flags import grammar, parse
from snugfit.runs.record import FORMAT, Record
from tests.docs.pages import PAGES, ROOT, blocks_of, missing_line, name_of, same_fields

ALL = [*PAGES, ROOT / "CONTRIBUTING.md"]
# Flags of torchrun, pip, pytest and the benchmarks, and the stem of every negated flag.
FOREIGN_FLAGS = {"--all", "--index-url", "--nnodes", "--nproc-per-node", "--rdzv-endpoint", "--max-restarts", "--no-"}
FOREIGN_FLAGS |= {"--standalone", "--pty", "--help"}


def test_the_generated_pages_are_current():
    for path, text in reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run: python -m scripts.reference"


def test_the_site_builds_with_no_warning(tmp_path):
    built = subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert built.returncode == 0, built.stderr
    assert "gradient accumulation" in (tmp_path / "search" / "search_index.json").read_text()


@pytest.mark.parametrize("page", ALL, ids=name_of)
def test_links_lead_somewhere_and_every_block_is_seen(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\(([\w./-]+)(?:#.*?)?\)", text):
        assert (page.parent / target).exists(), target
    blocks = blocks_of(page)
    assert len(blocks) == len(re.findall(r"```(?:sh|bash|shell|console|py)", text))
    for line in (line for block in blocks for line in block.commands() if line.startswith("snugfit ")):
        words = shlex.split(line.partition(" > ")[0], comments=True)[1:]
        assert parse(words)["command"] == words[0]


@pytest.mark.parametrize("page", [page for page in PAGES if page.parent.name != "explanation"], ids=name_of)
def test_every_flag_that_a_page_names_exists(page):
    known = {flag for parser in grammar()[1].values() for flag in re.findall(r"--[\w-]+", parser.format_usage())}
    assert set(re.findall(r"(?<=`)--[a-z][\w-]*", page.read_text(encoding="utf-8"))) <= known | FOREIGN_FLAGS


def test_the_run_format_page_lists_the_fields_of_the_record():
    text = (ROOT / "docs/reference/run-folder.md").read_text(encoding="utf-8")
    keys = re.findall(r"(?m)^\| (`.*?) \|", text.partition("## run.json")[2].partition("\n## ")[0])
    assert set(re.findall(r"\w+", " ".join(keys))) == {field.name for field in fields(Record)}
    assert f"format {FORMAT}." in text


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        ("Time: 1m25s in 1.5 GiB\n...\nf1   0.91", None),
        ("Time: ...", None),
        ("f1 0.9\nTime: 3s in 20 MiB", "Time: 3s in 20 MiB"),
        ("accuracy 0.5", "accuracy 0.5"),
        ("f1 0.5 0.6", "f1 0.5 0.6"),
    ],
)
def test_shown_output_may_differ_only_in_its_numbers(shown, missing):
    assert missing_line(shown, "Time: 3s in 900 MiB\nother\nf1 0.5\n") == missing


def test_shown_json_needs_the_printed_keys():
    assert same_fields({"a": [{"b": 1.0}]}, {"a": [{"b": 0.5}, {"b": 0.1}]})
    assert not same_fields({"a": [{"b": 1.0}]}, {"a": [{"c": 0.5}]})
    assert not same_fields({"a": 1.0}, {"a": "1"})
